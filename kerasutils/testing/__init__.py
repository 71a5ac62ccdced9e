"""Finding out whether a custom layer, or a model of them, is right."""

from kerasutils.testing._checker import (
    check_layer,
    check_model,
    layer_report,
    model_report,
    parametrize_with_checks,
)
from kerasutils.testing._compare import allclose, array_equal
from kerasutils.testing._example import Arguments
from kerasutils.testing._report import ModelReport, Report, Result

__all__ = [
    "Arguments",
    "ModelReport",
    "Report",
    "Result",
    "allclose",
    "array_equal",
    "check_layer",
    "check_model",
    "layer_report",
    "model_report",
    "parametrize_with_checks",
]
