"""The modules that every architecture is built from."""
