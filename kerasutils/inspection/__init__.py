"""Seeing inside one real run of a model: shapes, values, the paths taken and the first NaN."""

from kerasutils.inspection._records import Call, Choice, Summary
from kerasutils.inspection._report import RunReport
from kerasutils.inspection._run import inspect_run
from kerasutils.inspection._watch import watch

__all__ = ["Call", "Choice", "RunReport", "Summary", "inspect_run", "watch"]
