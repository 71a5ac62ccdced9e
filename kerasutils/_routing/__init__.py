"""Internal: sending each row of a batch through the branch that it chose."""
