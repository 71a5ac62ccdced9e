"""Seeing inside one real run of a model: shapes, values, the paths taken and the first NaN."""

from kerasutils.inspection._recorder import watch
from kerasutils.inspection._report import Call, Choice, RunReport, Summary
from kerasutils.inspection._run import inspect_run

__all__ = ["Call", "Choice", "RunReport", "Summary", "inspect_run", "watch"]
