"""Scores given sequences by teacher forcing."""
