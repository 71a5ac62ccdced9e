"""Exports that keep every branch and every dynamic axis, and are checked before they are kept."""

from kerasutils.export._export import ExportReport, export_model
from kerasutils.export._serving import ServedModel, StatePart, load_export

__all__ = ["ExportReport", "ServedModel", "StatePart", "export_model", "load_export"]
