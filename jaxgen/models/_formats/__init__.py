"""What can stand in for a weight array: its location in a checkpoint, or its quantised form."""
