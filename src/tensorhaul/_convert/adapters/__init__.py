"""Low-rank adapters: a reader for each library, and the merge that serves them all."""
