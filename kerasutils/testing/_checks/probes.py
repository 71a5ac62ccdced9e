"""Calling the layer on values that the checker made up, which it may refuse or never finish."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils._probing.errors import reason_of
from kerasutils._probing.python_paths import following
from kerasutils._trace.calls import CallListener, hearing_calls
from kerasutils.backends import owner_of
from kerasutils.backends.trace import Purpose
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import Skip, first_not_finite
from kerasutils.testing._example import Example
from kerasutils.testing._introspection import calls_to, is_profiler_active
from kerasutils.testing.portable import FlatFunction, harness

# The mean size of large input: far past where `exp` overflows, and far short of where squares do.
_LARGE, _LARGE_IN_FLOAT16 = 1000, 10
# A probe may make this many times the example's Python calls, and this many more.
_CALLS_FACTOR, _SPARE_CALLS = 20, 100_000


class Refused(Skip):
    """The layer raised an error on made-up values, as it rightly may."""


def as_python(case: Case, example: Example) -> Callable[[FlatFunction], FlatFunction]:
    """Give a wrapper under which nothing is traced. That is slow, so it acts only where needed."""
    calls = []
    if harness().always_traced:
        layer = case.built_layer(example)
        with calls_to(harness().always_traced) as calls:
            for training in (False, True):
                example.run(layer, training)
    return harness().uncompiled if calls or is_profiler_active() else lambda function: function


class Prober:
    """Calls a layer eagerly, and gives up on a loop that takes far longer than on the example."""

    def __init__(self, case: Case, example: Example, layer: keras.Layer, training: bool) -> None:
        self._max_calls, self._example = math.inf, example
        self._wrap, self._training = as_python(case, example), training
        self.on_example = self.run(layer, example.batch, "the example")
        self._max_calls = _CALLS_FACTOR * self._calls + _SPARE_CALLS

    def run(self, layer: keras.Layer, batch: Batch, what: str) -> "Values":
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


class Values(NamedTuple):
    outputs: list[np.ndarray]
    losses: list[np.ndarray]

    def first_nan(self) -> str | None:
        named = {f"Output {position}": y for position, y in enumerate(self.outputs)}
        named |= {f"Loss {position} of the layer": y for position, y in enumerate(self.losses)}
        return next((name for name, y in named.items() if (y != y).any()), None)

    def count_nonfinite(self) -> int:
        floats = filter(is_float, self.outputs + self.losses)
        return sum(np.count_nonzero(~np.isfinite(y.astype("float64"))) for y in floats)


class Extreme(NamedTuple):
    """The example with other values in its floats, and what a layer gives on them."""

    what: str
    is_zero: bool
    batch: Batch
    layer: keras.Layer
    values: Values
    overflows: bool  # Whether more values are not finite than on the example.


def run_at_extremes(case: Case, example: Example, training: bool) -> Iterator[Extreme]:
    """Call the layer on zeros and on large values. It is not blamed for what the example holds."""
    arrays = example.batch.arrays
    if not any(map(is_float, arrays)) or first_not_finite(arrays) is not None:
        return
    # Zeros pass through the initial biases unchanged, but a kernel of zeros would stop the others.
    fresh, perturbed = case.built_layer(example), case.perturbed_layer(example)
    dtypes = {x.compute_dtype for x in flatten_layers(fresh)} | {x.dtype.name for x in arrays}
    size = _LARGE_IN_FLOAT16 if "float16" in dtypes else _LARGE
    try:
        prober = Prober(case, example, perturbed, training)
    except Refused:  # A loss has leaked from a trace, which "compiled" reports.
        case.untested.append('its losses cannot be read; see "compiled"')
        return
    if prober.on_example.first_nan():
        return
    for what, layer, change in (
        ("an input of zeros", fresh, np.zeros_like),
        (f"the example scaled to a size of {size:,}", perturbed, functools.partial(_scaled, size)),
    ):
        batch = example.batch._replace(arrays=[change(x) if is_float(x) else x for x in arrays])
        try:
            values = prober.run(layer, batch, what)
        except Skip as skip:
            (case.notes if isinstance(skip, Refused) else case.untested).append(str(skip))
        else:
            overflows = values.count_nonfinite() > prober.on_example.count_nonfinite()
            yield Extreme(what, layer is fresh, batch, layer, values, overflows)


def _scaled(size: float, x: np.ndarray) -> np.ndarray:
    """Keep each sign, since an input may have to be positive."""
    wide = x.astype("float64") if x.any() else np.ones(x.shape)
    return (wide * max(size / np.abs(wide).mean(), 1) if x.size else x).astype(x.dtype)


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
    return hearing_calls(_PreprocessingApart(), layer, Purpose.CHECK)
