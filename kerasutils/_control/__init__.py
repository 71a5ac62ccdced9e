"""Internal: run-time control flow, and the writes, masks and losses that it carries."""
