"""The steps that many public calls share: opening a source, choosing tensors, running a save."""
