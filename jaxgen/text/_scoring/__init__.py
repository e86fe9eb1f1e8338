"""Scores given text."""
