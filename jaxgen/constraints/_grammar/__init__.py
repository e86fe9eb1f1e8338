"""Context-free grammars. llguidance parses them and computes their masks, on the host."""
