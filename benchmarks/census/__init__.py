"""Tries `models.from_transformers` on every causal model of the installed transformers."""
