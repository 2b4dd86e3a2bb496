"""Fills a model in place, and ports checkpoints between conventions."""
