"""Between text and token ids: tokenizers, detokenising and stop strings."""
