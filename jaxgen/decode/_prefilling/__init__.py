"""Feeds prompts to a model, to fill its cache."""
