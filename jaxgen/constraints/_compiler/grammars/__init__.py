"""Turns a schema's shapes into a grammar of JSON texts, and the grammar into a pushdown automaton."""
