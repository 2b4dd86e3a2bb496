"""Lazy tensors: the public face of `_compute`'s expressions."""
