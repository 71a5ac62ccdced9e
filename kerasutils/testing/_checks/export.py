"""Whether the layer exports, in each of the formats that serve most ops."""

import tempfile
from pathlib import Path

import keras

from kerasutils._probing.batches import Batch
from kerasutils.export import export_model
from kerasutils.export.formats import available_formats
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Failure, Needs, check, step
from kerasutils.testing._checks.saving import used_model
from kerasutils.testing._checks.size_tests import check_size_tests
from kerasutils.testing._example import Example, unwrapped


@check(
    Needs.CALL | Needs.STEADY | Needs.WEIGHTS | Needs.INFERENCE | Needs.COMPILING | Needs.OPEN_SIZES
)
def export(case: Case) -> None:
    for family in case.families():
        check_size_tests(case, family[0])
        model, _ = used_model(case, family)
        for format in (format.name for format in available_formats() if format.is_checked):
            with step(f"when it was exported as {format!r}"):
                _export(case, model, family, format)


def _export(case: Case, model: keras.Model, family: list[Example], format: str) -> None:
    batch = family[0].batch
    try:
        with tempfile.TemporaryDirectory() as folder:
            report = export_model(
                model,
                Path(folder, "model"),
                unwrapped(batch.arrays),
                format=format,
                dynamic_axes=unwrapped([_axes(batch, i) for i in range(len(batch.arrays))]),
                more_examples=[unwrapped(other.batch.arrays) for other in family[1:]],
            )
    except ImportError as error:
        raise Failure(f"The check was asked for, but cannot try {format!r}. {error}") from error
    case.gaps += report.warnings
    case.notes += report.left_out


def _axes(batch: Batch, position: int) -> dict[int, str | None]:
    """Name the dynamic axes of one input, and fix its first if that is not among them."""
    fixed: dict[int, str | None] = {0: None} if batch.arrays[position].ndim else {}
    return fixed | {
        axis: f"{group.name}{number}"
        for number, group in enumerate(batch.axes)
        for i, axis in group.members
        if i == position
    }
