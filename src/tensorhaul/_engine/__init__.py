"""The one planner and the one writer, and what runs them."""
