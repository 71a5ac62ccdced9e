"""A branch that is given some rows of a batch, and the rules that it must keep."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._control.state import may_be_equal, read_tensor
from kerasutils._core.arguments import path_text, summarize
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.effect import Region, sketching
from kerasutils._trace.listening import Visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.keras_internals import get_mask, set_mask
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Description, Effect, Size, Tensor


class Key(NamedTuple):
    """Names one tensor of a nested structure, or its mask."""

    path: tuple
    is_mask: bool = False


Rows = dict[Key, Tensor]  # Tensors with one row each for the same examples or tokens.


def unpack(structure: Any, name: str) -> Rows:
    leaves = by_path(structure)
    rows = {Key(path): read_tensor(x, name + path_text(path)) for path, x in leaves.items()}
    for path, x in leaves.items():
        if (mask := get_mask(x)) is not None:
            rows[Key(path, is_mask=True)] = ops.cast(mask, "bool")
    return rows


def pack(layout: Layout, rows: Rows) -> Any:
    for path in layout.paths:
        set_mask(rows[Key(path)], rows.get(Key(path, is_mask=True)))
    return layout.pack([rows[Key(path)] for path in layout.paths])


def count_of(rows: Rows) -> Size:
    return backend.sizes.of(next(iter(rows.values())))[0]


def zero_rows(rows: Rows, count: Size) -> Rows:
    sizes = backend.sizes
    return {key: sizes.zeros([count, *sizes.of(x)[1:]], x) for key, x in rows.items()}


class RowBranch:
    """A user's function, from rows to rows. Each run notes the form of its result."""

    def __init__(
        self, label: str, function: Callable[[Any], Any] | None, inputs: Layout, visit: Visit
    ) -> None:
        self.label, self.function, self._inputs = label, function, inputs
        self.layout = inputs
        self.form: dict[Key, Description] = {}  # Of one row.
        self.weights: list[keras.Variable] = []  # The trainable ones that it has read.
        self._visit = visit

    def __call__(self, rows: Rows, is_real: bool = False) -> Rows:
        """`is_real` says that these are values that chose this branch, and no stand-ins."""
        if (function := self.function) is not None:
            region, count = Region(not is_real, routed_as=self.label), count_of(rows)
            inputs, is_traced = pack(self._inputs, rows), backend.loops.is_tracing()

            def run() -> Any:
                with self._visit.part(self.label, is_traced=not is_real):
                    result = function(inputs)
                self.layout = Layout(result)
                return result

            with contextlib.nullcontext() if is_real or is_traced else sketching():
                outcome = recording.record(run, region=region)
            result = recording.apply(outcome)
            self.weights = [v for v in region.read.values() if v.trainable and "float" in v.dtype]
            rows = unpack(result, "the result")
            self._check(rows, count)
        self.form = {key: _one_row(x) for key, x in rows.items()}
        return rows

    def sketch(self, rows: Rows) -> list[Effect]:
        """Trace the branch only to note its form, and give the seed generators' writes."""
        found: list[Effect] = []

        def look(values: Flat) -> None:
            def run() -> None:
                self(dict(zip(rows, values, strict=True)))

            found.extend(recording.record(run, carried={}).effects)

        with sketching():
            backend.loops.sketch(look, list(rows.values()))
        recording.initialize_variables()
        return found

    def _check(self, results: Rows, count: Size) -> None:
        if not results:
            raise ValueError(f"{self.label} returns no tensor. It must return a row for each row.")
        for key, y in results.items():
            size = y.shape[0] if len(y.shape) else -1
            if type(size) is int and (size != count if type(count) is int else size < 2):
                raise ValueError(
                    f"{self.label} must return one row for each row that it is given, but "
                    f"output{path_text(key.path)} is {summarize(y)}. Keep axis 0 as it is."
                )


def _one_row(x: Tensor) -> Description:
    description: Any = owner_of(x).describe(x)
    return Description(description.shape[1:], description.dtype)


def common_form(branches: Iterable[RowBranch]) -> dict[Key, Description]:
    """Give the form of a row of the result, with every mask that some branch gives, or raise."""
    first, *others = branches
    form = dict(first.form)
    for other in others:
        for key in first.form | other.form:
            if key.is_mask and key in other.form:
                form.setdefault(key, other.form[key])
            a, b = form.get(key), other.form.get(key)
            if key.is_mask and b is None:
                continue
            if a is None or b is None or a.dtype != b.dtype or not may_be_equal(a.shape, b.shape):
                what = f"{'the mask of ' * key.is_mask}output{path_text(key.path)}"
                raise ValueError(
                    f"The branches differ: one row of {what} is {a or 'missing'} from "
                    f"{first.label} and {b or 'missing'} from {other.label}. Routed branches must "
                    "agree in structure, shapes and dtypes. Pad, project or cast one of them."
                )
    return form
