"""Calling the layer on values that the checker made up, which it may refuse or never finish."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.frames import is_hidden_by_profiler
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils._probing.errors import reason_of
from kerasutils._trace.listening import CallListener, observing_calls
from kerasutils._trace.python_paths import following
from kerasutils.backends import owner_of
from kerasutils.backends.trace import Purpose
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import Skip, continuing_after_skip
from kerasutils.testing._example import Example
from kerasutils.testing._introspection import calls_to
from kerasutils.testing.portable import FlatFunction, harness

# The mean size of large input, far past where `exp` overflows and far short of where squares do.
# Then the size of a result that is on its way to overflow: the root of the dtype's largest.
_SIZES, _FLOAT16_SIZES = (1000, 2.0**64), (10, 2.0**8)
_BISECTIONS = 6
# A probe may make this many times the example's Python calls, and this many more.
_CALLS_FACTOR, _SPARE_CALLS = 20, 100_000


class Refused(Skip):
    """The layer raised an error on made-up values, as it rightly may."""


@contextlib.contextmanager
def noting_refusals(case: Case) -> Iterator[None]:
    """Go on after a probe that the layer refuses. One that it never finishes leaves a doubt."""
    with continuing_after_skip(case):
        try:
            yield
        except Refused as refusal:
            case.notes.append(str(refusal))


def as_python(case: Case, example: Example) -> Callable[[FlatFunction], FlatFunction]:
    """Give a wrapper under which nothing is traced. That is slow, so it acts only where needed."""
    calls = []
    if harness().always_traced:
        layer = case.built_layer(example)
        with calls_to(harness().always_traced) as calls:
            for training in (False, True):
                example.run(layer, training)
    return harness().uncompiled if calls or is_hidden_by_profiler() else lambda function: function


class Values(NamedTuple):
    outputs: list[np.ndarray]
    losses: list[np.ndarray]

    def first_nan(self) -> str | None:
        named = {f"Output {position}": y for position, y in enumerate(self.outputs)}
        named |= {f"Loss {position} of the layer": y for position, y in enumerate(self.losses)}
        return next((name for name, y in named.items() if (y != y).any()), None)

    def only(self, position: int) -> "Values":
        return Values([(self.outputs + self.losses)[position]], [])

    def count_nonfinite(self) -> int:
        return int(np.count_nonzero(~np.isfinite(self._sizes())))

    def largest(self) -> float:
        return self._sizes().max(initial=0, where=np.isfinite(self._sizes()))

    def _sizes(self) -> np.ndarray:
        floats = (y.astype("float64").ravel() for y in self.outputs + self.losses if is_float(y))
        return np.abs(np.concatenate([[], *floats]))


class Prober:
    """Calls a layer eagerly, and gives up on a loop that takes far longer than on the example."""

    def __init__(self, case: Case, example: Example, layer: keras.Layer, training: bool) -> None:
        self._max_calls, self._example = math.inf, example
        self._wrap, self._training = as_python(case, example), training
        self.on_example = self.run(layer, example.batch, "the example")
        self._max_calls = _CALLS_FACTOR * self._calls + _SPARE_CALLS

    def run(self, layer: keras.Layer, batch: Batch, what: str) -> Values:
        def call(inputs: list) -> Any:
            outputs = self._example.call(layer, inputs, training=self._training)
            return Values(flat_arrays(outputs), flat_arrays(layer.losses))

        inputs = self._example.tensors(batch)
        try:
            with following(self._max_calls) as path:
                values: Any = self._wrap(call)(inputs)
        except Exception as error:
            if path.calls > self._max_calls:
                raise Skip(f"the layer did not finish on {what}, so a loop may never end") from None
            raise Refused(f"the layer refuses {what} ({reason_of(error)})") from error
        self._calls = path.calls
        return values


class Extreme(NamedTuple):
    """The example with other values in its floats, and what a layer gives on them."""

    what: str
    batch: Batch
    layer: keras.Layer
    values: Values
    is_zero: bool
    # The positions of the outputs, and then losses, that have a gradient. NaN has none, and
    # neither has a pole, such as that of `log` at zero.
    differentiable: list[int]


def run_at_extremes(case: Case, example: Example, training: bool) -> Iterator[Extreme]:
    """Call the layer on zeros, and on large values unless its result is then out of range."""
    batch = example.batch
    if not _quantities(batch):
        return
    # Zeros pass through the initial biases unchanged, but a kernel of zeros would stop the others.
    fresh, perturbed = case.built_layer(example), case.perturbed_layer(example)
    try:
        prober = Prober(case, example, perturbed, training)
    except Refused:  # A loss has leaked from a trace.
        case.untested.append('its losses cannot be read; see "compiled"')
        return
    if (usual := prober.on_example).first_nan():  # That is reported on the example itself.
        return

    def as_finite(values: Values) -> list[int]:
        count = min(len(x.outputs + x.losses) for x in (values, usual))
        return [
            i
            for i in range(count)
            if values.only(i).count_nonfinite() <= usual.only(i).count_nonfinite()
        ]

    with noting_refusals(case):
        what, zeros = "an input of zeros", _with_floats(batch, np.zeros_like)
        values = prober.run(fresh, zeros, what)
        yield Extreme(what, zeros, fresh, values, True, as_finite(values))

    dtypes = {x.compute_dtype for x in flatten_layers(fresh)} | {x.dtype.name for x in batch.arrays}
    size, huge = _FLOAT16_SIZES if "float16" in dtypes else _SIZES
    what = f"the example scaled to a size of {size:,}"

    def scaled(power: float) -> Batch:
        return _with_floats(batch, functools.partial(_scaled, size, power))

    with noting_refusals(case):
        values = prober.run(perturbed, scaled(1), what)
        if values.first_nan() and _takes_only_shares(
            batch, functools.partial(prober.run, perturbed)
        ):
            raise Refused("the layer gives NaN above 1, so its input was taken for probabilities")
        run = functools.cache(lambda power: prober.run(perturbed, scaled(power), what))

        def is_in_range(part: Callable[[Values], Values]) -> bool:
            largest = _largest_before_overflow(lambda p: part(run(p)), part(usual), part(values))
            return largest <= max(huge, part(usual).largest())

        if is_in_range(lambda x: x):
            every = [] if values.first_nan() else list(range(len(values.outputs + values.losses)))
            yield Extreme(what, scaled(1), perturbed, values, False, every)
            return
        # One that overflows may be the cause of a NaN in another, or may only hide its fault.
        for i in (i for i, y in enumerate(values.outputs) if (y != y).any()):
            if is_in_range(operator.methodcaller("only", i)):
                raise Skip(
                    f"output {i} holds NaN on {what}, where another result overflows; check the "
                    "two apart"
                )
        if kept := [i for i in as_finite(values) if is_in_range(operator.methodcaller("only", i))]:
            yield Extreme(what, scaled(1), perturbed, Values([], []), False, kept)


def _takes_only_shares(batch: Batch, run: Callable[[Batch, str], Values]) -> bool:
    """Whether the inputs that lie within 0 and 1 give NaN just above, far short of any overflow."""

    def beyond(x: np.ndarray) -> np.ndarray:
        return 1.1 * x / x.max() if x.min() >= 0 and 0 < x.max() <= 1 else x

    return bool(run(_with_floats(batch, beyond), "values just above 1").first_nan())


def _largest_before_overflow(run: Callable[[float], Values], start: Values, end: Values) -> float:
    """Bisect between `run(0)` and `run(1)`, for the last result that is as finite as the first.

    That of an `exp` is huge by then. That of a softmax written by hand is still ordinary.
    """
    if end.count_nonfinite() <= start.count_nonfinite():
        return end.largest()
    low, high, last = 0.0, 1.0, start
    for _ in range(_BISECTIONS):
        values = run(middle := (low + high) / 2)
        if values.count_nonfinite() <= start.count_nonfinite():
            low, last = middle, values
        else:
            high = middle
    return last.largest()


def _quantities(batch: Batch) -> list[int]:
    """Find the floats and the images. Beside others, zeros and ones are a mask or labels."""
    found = [i for i, x in enumerate(batch.arrays) if is_float(x) or x.dtype == np.uint8]
    return [i for i in found if {*np.unique(batch.arrays[i]).tolist()} != {0, 1}] or found


def _with_floats(batch: Batch, change: Callable[[np.ndarray], np.ndarray]) -> Batch:
    """Change the finite floats. An infinity in the example may be a mask."""
    arrays = [x.copy() for x in batch.arrays]
    for x in (arrays[i] for i in _quantities(batch)):
        if (is_finite := np.isfinite(x)).any():
            new = change(x[is_finite].astype("float64"))
            x[is_finite] = new if is_float(x) else np.minimum(new, 255)
    return batch._replace(arrays=arrays)


def _scaled(size: float, power: float, x: np.ndarray) -> np.ndarray:
    """Scale `x` to a mean `size`, at a `power` of 1. Each sign stays, since it may have to."""
    x = x if x.any() else np.ones_like(x)
    return x * max(size / np.abs(x).mean(), 1) ** power


class _PreprocessingApart(CallListener):
    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        if not type(layer).call.__module__.startswith("keras.src.layers.preprocessing."):
            return run(*args, **kwargs)

        def on_tensors(function: Callable, values: Any) -> Any:
            return keras.tree.map_structure(
                lambda x: function(x) if owner_of(x).is_tensor(x) else x, values
            )

        return on_tensors(keras.ops.stop_gradient, run(*on_tensors(keras.ops.copy, args), **kwargs))


def preprocessing_apart(layer: keras.Layer) -> contextlib.AbstractContextManager:
    """Give Keras's own preprocessing layers copies of their inputs, and no gradient.

    They are written for data. `MelSpectrogram` and `AutoContrast` have a NaN gradient at zeros, and
    in Keras 3.12 `RandomBrightness` and its like write to their inputs on torch.
    """
    return observing_calls(_PreprocessingApart(), layer, Purpose.CHECK)
