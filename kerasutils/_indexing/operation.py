"""An indexed update as a step of a functional model."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils.backends import owner_of


def update(x: Any, index: Any, values: Any, mode: str, is_plain: bool = False) -> Any:
    """Update now, or add the step to a functional model."""
    from kerasutils._indexing.entries import read_entries  # Keeps the import light.
    from kerasutils._indexing.updating import updated

    entries = index if isinstance(index, tuple) else (index,)
    bounds = [b for e in entries if isinstance(e, slice) for b in (e.start, e.stop, e.step)]
    if not is_keras_tensor(x, values, *entries, *bounds):
        return updated(x, index, values, mode, is_plain)
    read_entries(index, len(x.shape))
    tensors: list[Any] = []
    parts = [_saved(part, tensors) for part in (x, values, *entries)]
    result = IndexedUpdate(parts=parts, mode=mode, is_plain=is_plain)(tensors)
    if (mask := get_mask(x)) is not None:
        set_mask(result, mask)
    return result


def _saved(part: Any, tensors: list[Any]) -> Any:
    """Give `part` in a form that JSON holds. A `KerasTensor` goes to `tensors` instead."""
    if is_keras_tensor(part):
        tensors.append(part)
        return "tensor"
    if isinstance(part, slice):
        return {"slice": [_saved(x, tensors) for x in (part.start, part.stop, part.step)]}
    if part is None or part is ... or type(part) in (bool, int):
        return "..." if part is ... else part
    if owner_of(part).is_variable(part):
        raise TypeError("In a functional model, `at` cannot read a variable. Do it in a layer.")
    array = owner_of(part).to_numpy(part)
    dtype = "int32" if isinstance(part, list | tuple) and not part else array.dtype.name
    return {"items": array.ravel().tolist(), "shape": list(array.shape), "dtype": dtype}


def _restored(part: Any, tensors: Iterator[Any]) -> Any:
    if not isinstance(part, dict):
        return next(tensors) if part == "tensor" else ... if part == "..." else part
    if "slice" in part:
        return slice(*[_restored(x, tensors) for x in part["slice"]])
    return np.array(part["items"], part["dtype"]).reshape(part["shape"])


@register
class IndexedUpdate(Operation):
    def _arguments(self, tensors: list[Any]) -> list[Any]:
        remaining = iter(tensors)
        return [_restored(part, remaining) for part in self.options["parts"]]

    def call(self, tensors: list[Any]) -> Any:
        x, values, *index = self._arguments(tensors)
        return update(x, tuple(index), values, self.options["mode"], self.options["is_plain"])

    def compute_output_spec(self, tensors: list[Any]) -> keras.KerasTensor:
        x = self._arguments(tensors)[0]
        is_default_float = isinstance(x, np.ndarray) and x.dtype == np.float64
        return keras.KerasTensor(x.shape, keras.config.floatx() if is_default_float else x.dtype)
