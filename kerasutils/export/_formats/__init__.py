"""Writing and loading each format."""
