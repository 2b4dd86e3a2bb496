"""Dtypes, shapes, and plain descriptions of tensors."""
