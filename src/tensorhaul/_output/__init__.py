"""From a caller's tensors to committed files."""
