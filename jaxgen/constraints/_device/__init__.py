"""What runs in the decoding loop: the transform, which looks its mask up in a compiled table."""
