"""Callbacks for `fit`."""

from kerasutils.callbacks._explain_nan import ExplainNaN

__all__ = ["ExplainNaN"]
