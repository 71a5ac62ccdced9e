"""Indexed updates, from NumPy's kinds of index down to one scatter along the leading axes."""
