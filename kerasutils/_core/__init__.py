"""Internal: reading arguments, dtypes and sizes, and the base of our Keras operations."""
