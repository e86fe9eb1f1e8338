"""Tokenizers, and the models, pipelines and servers that go with them."""
