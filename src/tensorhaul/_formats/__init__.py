"""Formats turn bytes into a table of tensors and back. They never open a file."""
