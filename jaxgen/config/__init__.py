"""Reads generation configs and turns them into a strategy and a chain. It has no public names."""
