"""Finding out whether a custom layer is right."""

from kerasutils.testing._case import Arguments
from kerasutils.testing._checker import check_layer, layer_report, parametrize_with_checks
from kerasutils.testing._compare import allclose, array_equal
from kerasutils.testing._report import Report, Result

__all__ = [
    "Arguments",
    "Report",
    "Result",
    "allclose",
    "array_equal",
    "check_layer",
    "layer_report",
    "parametrize_with_checks",
]
