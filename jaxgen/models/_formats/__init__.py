"""The forms that a weight takes: a place in a checkpoint, or quantised."""
