"""Image encoders. Each cuts images into patches, runs blocks over those, and makes the decoder's vectors of them."""
