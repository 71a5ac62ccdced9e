"""Operators of our own, which pass through a converter untouched.

Where the converters lack an op or get it wrong, the trace holds one of these in its place.
`export/_onnx/repairs.py` then lowers it to standard ONNX, alike for all three backends.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Size, Tensor

DOMAIN = "kerasutils"
Result: TypeAlias = tuple[Sequence[Size], str]  # The sizes and the dtype of one output.
Recorder: TypeAlias = Callable[[str, list[Tensor], list[Result], dict[str, Any]], Sequence[Tensor]]

_recorder = Slot[Recorder | None](None)


def recorded_by(recorder: Recorder) -> contextlib.AbstractContextManager:
    """Make a context in which `record` puts its operators into the converter's trace."""
    return _recorder.holding(recorder)


def can_record() -> bool:
    return _recorder.get() is not None


def record(
    name: str, inputs: Sequence[Tensor], results: Sequence[Result], **options: Any
) -> list[Tensor]:
    """Trace the operator `name`. Its constants get the first input's dtype."""
    recorder = _recorder.get()
    assert recorder is not None, "Only an export to ONNX can record an operator."
    # No converter has attributes of type bool.
    options = {key: int(x) if isinstance(x, bool) else x for key, x in options.items()}
    options["dtype"] = keras.backend.standardize_dtype(inputs[0].dtype)
    return list(recorder(name, list(inputs), list(results), options))


def record_like(name: str, x: Tensor, *others: Tensor, **options: int | str) -> Tensor:
    """Trace an operator whose one output has the shape and dtype of `x`."""
    like = tuple(x.shape), keras.backend.standardize_dtype(x.dtype)
    return record(name, [x, *others], [like], **options)[0]
