"""Errors, the wording of messages, and patterns for names."""
