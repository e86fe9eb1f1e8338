"""The engine: requests of any length and any settings share the passes of one model."""
