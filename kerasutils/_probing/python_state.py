"""What a call changes in a model's Python objects, which a trace does once and for all."""

import contextlib
import inspect
import io
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasutils._compat.keras_internals import flatten_layers, own_attributes
from kerasutils._core import contents, heap
from kerasutils._core.contents import Change, contents_of
from kerasutils._probing.comparing import difference, tolerance_for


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
    """Copy the contents of the layer's class, containers and objects, but for its sublayers."""

    def is_copied(x: Any) -> bool:
        # What a function closes over belongs to its caller, and not to the model.
        is_apart = isinstance(x, keras.Layer | keras.Variable) or inspect.isroutine(x)
        return not (is_apart or contents.is_for_logging(x))

    tables = {name: x for name, x in vars(layer).items() if isinstance(x, dict)}
    roots = [(f"{layer.name}.{key}", x) for key, x in (tables | own_attributes(layer)).items()]
    roots += [(kind.__name__, kind) for kind in type(layer).__mro__ if heap.has_attributes(kind)]
    found = heap.walk(roots, lambda name, x: heap.held_by_objects(name, x) if is_copied(x) else [])
    changes = (Change(name, x, contents_of(x)) for name, x in found if is_copied(x))
    return [each for each in changes if each.before is not None]


class _Unknown:
    """Stands for any value. All that is computed from it is unknown too, and no op takes that.

    The first few tests of it give `truth`. Later ones are false, so that a loop on it ends.
    """

    __array_ufunc__ = None  # NumPy then leaves an operator to us.

    def __init__(self, truth: bool) -> None:
        self._truths = iter([truth] * 8)

    def __bool__(self) -> bool:
        return next(self._truths, False)

    def __len__(self) -> int:
        return 10**9 if self else 1

    def __iter__(self) -> Iterator[Any]:
        return iter([self])

    def __format__(self, _: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dtype", "shape"):  # Frameworks look for these.
            raise AttributeError(name)
        return self


_UNARY = "call getitem setitem next neg abs round eq ne lt le gt ge"
_BINARY = "add sub mul truediv floordiv mod pow"
for _name in [*_UNARY.split(), *(side + x for x in _BINARY.split() for side in ("", "r"))]:
    setattr(_Unknown, f"__{_name}__", lambda self, *_, **__: self)


def settle(model: keras.Layer, run: Callable[[], list], answer: Callable[[], list]) -> None:
    """Call `run` until the model's caches are full. Raise if `answer` reads what still changes."""
    answers = []
    for _ in range(2):
        layers = flatten_layers(model)
        copies = [y for x in layers for y in (Change(x.name, x, contents_of(x)), *_held_by(x))]
        answers.append(run())
        if not (changed := {id(x.target): keys for x in copies if (keys := x.changed_keys())}):
            break
    # The items of a list or an array come and go, so the whole of it is taken for unknown.
    whole = {id(x.target) for x in copies if not isinstance(x.before, dict)} & changed.keys()
    places = [
        (holder, key)
        for holder in copies
        if isinstance(holder.before, dict)
        for key, x in contents_of(holder.target).items()
        if id(x) in whole or (key in holder.before and key in changed.get(id(holder.target), ()))
    ]
    if places and _are_read(model, places, answer):
        (name, x, _), key = next((x for x in places if _are_read(model, [x], answer)), places[0])
        name += f"[{key!r}]" if isinstance(x, dict) else f".{key}"
        raise ValueError(
            f"Each call reads and changes `{name}`, which an export would freeze. Keep it in a "
            "`keras.Variable`, or draw with a `SeedGenerator`. Those become the file's state."
        )
    if not changed and answers[1:] and difference(answers[1], answers[0], tolerance_for(model)):
        raise ValueError(
            "The model's first call changes its attributes, and the second answers otherwise. A "
            "file cannot do both. Call the model once before you export it, and give each draw a "
            "`SeedGenerator`."
        )


def _are_read(model: keras.Layer, places: list[tuple[Change, Any]], answer: Callable) -> bool:
    answers = []
    for truth in (False, True):
        with attributes_restored(model), contextlib.redirect_stdout(io.StringIO()):
            for holder, key in places:
                marked = contents_of(holder.target) | {key: _Unknown(truth)}
                contents.undo(holder._replace(before=marked))
            try:
                answers.append(answer())
            except Exception:  # Each framework has its own for a value that it cannot take.
                return True
    return bool(difference(answers[0], answers[1], tolerance_for(model)))
