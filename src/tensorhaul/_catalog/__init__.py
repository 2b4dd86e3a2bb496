"""From whatever names a checkpoint to a catalog of its stored tensors."""
