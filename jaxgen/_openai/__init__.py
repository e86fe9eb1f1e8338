"""Reads requests in OpenAI's format, for the server and for batch files. Checking one needs no JAX."""
