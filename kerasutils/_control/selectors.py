"""Reading a predicate or a branch index, now if possible."""

from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import dtype_of, summarize
from kerasutils._trace.checks import has_failed
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.types import Description, Tensor, Unknown


def read_predicate(pred: Any, name: str) -> bool | Tensor:
    """Give a bool if `pred` is known now, and otherwise a rank-0 bool backend tensor."""
    value = 0 if pred is None else read_selector(pred, name)
    return bool(value) if isinstance(value, int) else backend_for(value).ops.cast(value, "bool")


def read_selector(x: Any, name: str) -> int | Tensor:
    """Give an int if `x` is known now, and otherwise a rank-0 bool or integer backend tensor."""
    if isinstance(x, int | np.integer | np.bool_):
        return int(x)
    if isinstance(x, keras.KerasTensor):
        raise TypeError(
            f"`{name}` is a `KerasTensor`, and a functional model can only branch through a layer. "
            "Write `kerasutils.layers.Cond(true_layer, false_layer)(inputs, pred=pred)`, or move "
            "the conditional into a custom layer's `call`."
        )
    owner = owner_of(x)
    if owner.is_symbolic_size(x):
        return backend.ops.to_scalar(x)
    check_selector(x, name)
    value = owner.value_of(x)
    if isinstance(value, Unknown):
        return backend_for(x).ops.to_scalar(x)
    _check_size(Description(value.shape, value.dtype.name), name)
    return int(value.item())


def check_selector(x: Any, name: str) -> None:
    """Refuse a tensor that cannot be one bool or integer, and anything that is no tensor."""
    owner = owner_of(x)
    description = owner.describe(x) if owner.is_tensor(x) else None
    if (
        description is None
        or description.sparse
        or description.ragged
        or not description.dtype.startswith(("bool", "int", "uint"))
    ):
        if callable(x) and description is None:
            fix = "Pass its result, not the function."
        else:
            fix = "Say what you mean with a comparison, such as `x > 0`."
        raise TypeError(
            f"`{name}` must be a bool or an int, or a dense tensor or variable that holds one. "
            f"Received: {summarize(x)}. {fix}"
        )
    _check_size(description, name)


def _check_size(description: Description, name: str) -> None:
    if any(size not in (1, None) for size in description.shape or ()):
        raise ValueError(
            f"`{name}` must have exactly one element. Received: {description}. Reduce it with "
            "`keras.ops.any` or `keras.ops.all`. To choose for each row, use "
            "`kerasutils.smart_route`, and for each element `keras.ops.where`."
        )


def check_row_index(index: Any) -> None:
    description = owner_of(index).describe(index)
    if description is None or not description.dtype.startswith(("bool", "int", "uint")):
        raise TypeError(
            f"`index` must be an integer or bool tensor, with an entry for each row. Received: "
            f"{summarize(index)}. Use a comparison or `keras.ops.argmax`."
        )


def read_row_index(index: Any, branches: int) -> tuple[Tensor, Tensor | None]:
    """Give an index for each row as int32, in range, and whether it has failed to be so."""
    if isinstance(index, list | tuple | int):
        index = np.array(index, "int32" if index in ([], ()) else None)
    check_row_index(index)
    known = owner_of(index).value_of(index)
    if not isinstance(known, Unknown) and not in_shape_inference():
        for value in known[(known < 0) | (known >= branches)][:1]:
            raise ValueError(out_of_range(f"`index` holds {int(value)}, which is", branches))
    index = read_tensor(index, "index")
    is_sure = not isinstance(known, Unknown) or (dtype_of(index) == "bool" and branches > 1)
    if not dtype_of(index).endswith(("32", "64")):
        index = keras.ops.cast(index, "int32")
    if is_sure:
        return keras.ops.cast(index, "int32"), None
    is_wrong = (index < 0) | (index >= branches)
    failed = has_failed(is_wrong, out_of_range("`index` holds a number that is", branches))
    return keras.ops.cast(index, "int32") * keras.ops.cast(~is_wrong, "int32"), failed


def out_of_range(subject: str, branches: int) -> str:
    return (
        f"{subject} out of range for {branches} branches. It must be from 0 to {branches - 1}. To "
        "take the nearest branch instead, pass it through `keras.ops.clip`."
    )
