"""Exports that keep every branch and every dynamic axis, and are checked before they are kept."""

from kerasutils.export._export import export_model
from kerasutils.export._report import ExportReport

__all__ = ["ExportReport", "export_model"]
