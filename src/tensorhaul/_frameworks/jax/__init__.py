"""JAX, and so Flax."""
