"""Internal: example batches, resizing them and comparing results, for exports and checks."""
