"""Search methods, one per file. Their public names are in `jaxgen.decode`."""
