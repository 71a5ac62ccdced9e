"""Internal: patterns, sizes that are not known yet, and `apply_op`."""
