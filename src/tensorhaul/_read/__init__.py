"""From requests for tensors to byte ranges, and from those to tensors."""
