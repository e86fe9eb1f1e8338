"""What decoding asks of a model and its cache. The public names are in `jaxgen.decode`."""
