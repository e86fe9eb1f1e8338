"""From the files of a checkpoint to weights on their devices."""
