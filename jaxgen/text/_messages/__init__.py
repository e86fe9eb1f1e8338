"""Answers as messages: their thoughts and tool calls, parsed on the host and constrained on the device."""
