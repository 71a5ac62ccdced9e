"""What a call changes in a model's Python objects, which a trace does once and for all."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers, own_attributes
from kerasutils._core import contents, heap
from kerasutils._core.contents import Change, contents_of


@contextlib.contextmanager
def attributes_restored(model: keras.Layer) -> Iterator[None]:
    """Drop what layers keep on themselves, such as a cached table that now holds no data.

    A layer that gets built meanwhile stays so.
    """
    layers = [(x, x.built, dict(vars(x)), _held_by(x)) for x in flatten_layers(model)]
    try:
        yield
    finally:
        for layer, _, attributes, held in (x for x in layers if x[0].built == x[1]):
            for key in vars(layer).keys() - attributes.keys():
                del vars(layer)[key]
            vars(layer).update(attributes)
            for change in filter(Change.changed_keys, held):
                contents.undo(change)


def _held_by(layer: keras.Layer) -> list[Change]:
    """Copy the contents of the layer's containers and objects, but for its sublayers and arrays."""

    def is_copied(x: Any) -> bool:
        is_apart = isinstance(x, keras.Layer | keras.Variable | np.ndarray)
        return not (is_apart or contents.is_opaque(x) or contents.is_for_logging(x))

    tables = {name: x for name, x in vars(layer).items() if isinstance(x, dict)}
    roots = ((f"{layer.name}.{key}", x) for key, x in (tables | own_attributes(layer)).items())
    found = heap.walk(roots, lambda name, x: heap.held_by_objects(name, x) if is_copied(x) else [])
    changes = (Change(name, x, contents_of(x)) for name, x in found if is_copied(x))
    return [each for each in changes if each.before is not None]


class _Unreadable:
    """Stands for a number that may be counted on and printed, and used in no other way."""

    def _counted(self, other: Any) -> Any:
        return self if isinstance(other, numbers.Real) else NotImplemented

    def _read(self, *_: Any) -> NoReturn:
        raise TypeError

    def __format__(self, _: str) -> str:
        return "?"

    __add__ = __radd__ = __sub__ = __mul__ = _counted
    __bool__ = __eq__ = __array__ = _read


@contextlib.contextmanager
def refusing_counters(model: keras.Layer, call: Callable[[], Any]) -> Iterator[None]:
    """Enclose one `call`, and raise if each call reads a Python number that it also changes."""

    def counted_since(changes: list[Change]) -> list[tuple[Change, Any]]:
        keys = ((x, key) for x in changes for key in x.changed_keys())
        return [
            (x, k) for x, k in keys if isinstance(contents.as_dict(x.before).get(k), numbers.Real)
        ]

    def now() -> list[Change]:
        layers = flatten_layers(model)
        return [y for x in layers for y in (Change(x.name, x, contents_of(x)), *_held_by(x))]

    changes = now()
    yield
    if not counted_since(changes):
        return
    changes = now()  # The size of a cache, say, changes only once.
    call()
    for change, key in counted_since(changes):
        with attributes_restored(model):
            (marked := contents_of(change.target))[key] = _Unreadable()
            contents.undo(change._replace(before=marked))
            try:
                call()
            except Exception:  # Each framework has its own for a value that it cannot take.
                is_item = isinstance(change.target, list | dict)
                raise ValueError(
                    f"Each call reads and changes the Python number `{change.name}"
                    f"{f'[{key!r}]' if is_item else f'.{key}'}`, which an export would freeze. "
                    "Keep it in a `keras.Variable`, which becomes the file's state."
                ) from None
