"""Reads checkpoints to judge them: whether one is sound, and whether two are equal."""
