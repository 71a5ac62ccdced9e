"""Internal: other packages' private names, temporary patches, and walks of the stack and heap."""
