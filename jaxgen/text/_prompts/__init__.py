"""Checks prompts and chats, and encodes them."""
