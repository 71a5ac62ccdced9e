"""Exports that keep every branch and every dynamic axis, and are checked before they are kept."""

from kerasutils.export._export import export_model

__all__ = ["export_model"]
