"""Parses a JSON schema or a pydantic model, and resolves its keywords into the `Shape`s of the values to write."""
