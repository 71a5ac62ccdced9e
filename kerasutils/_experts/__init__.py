"""Internal: the grouped product of stacked experts, and its tiling."""
