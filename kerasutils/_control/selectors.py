"""These are in `cond`."""

from kerasutils._control.cond import read_predicate, read_selector

__all__ = ["read_predicate", "read_selector"]
