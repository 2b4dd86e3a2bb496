"""The parts of putting a training state back into its objects."""
