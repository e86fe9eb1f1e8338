"""Automata that know nothing of patterns or schemas: finite ones over characters, and a pushdown one over bytes."""
