"""Expressions over tensors, and their evaluation block by block."""
