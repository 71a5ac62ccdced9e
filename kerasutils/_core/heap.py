"""Finding the objects that a function can reach."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor

_MAX_ITEMS = 1000  # A longer container holds data, not a layer's inputs.


def reachable_tensors(function: Callable[..., Any]) -> Iterator[Tensor]:
    pending: list[Any] = [function]
    seen: dict[int, Any] = {}
    while pending:
        x = pending.pop()
        if id(x) in seen or isinstance(x, keras.Variable):
            continue
        seen[id(x)] = x
        if owner_of(x).is_tensor(x):
            yield x
        else:
            pending += _held_by(x)


def _held_by(x: Any) -> list[Any]:
    if isinstance(x, list | tuple | dict):
        return [] if len(x) > _MAX_ITEMS else list(x.values() if isinstance(x, dict) else x)
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if dataclasses.is_dataclass(x):
        return [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    if isinstance(x, types.FunctionType):
        return [x.__closure__, x.__defaults__, x.__kwdefaults__]
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            return [x.cell_contents]
    return []
