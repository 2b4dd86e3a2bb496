"""Files on a mounted file system."""
