"""What converted code calls. Each operator is Python's own until it meets a traced value."""
