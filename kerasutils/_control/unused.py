"""This is in `cond`."""

from kerasutils._control.cond import with_every_gradient

__all__ = ["with_every_gradient"]
