"""From a caller's tensors to a plan of files, and from that to a destination."""
