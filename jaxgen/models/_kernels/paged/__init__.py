"""Attention over the engine's pool of shared pages: the interface, the layouts, and a form for each device."""
