"""The layer under test, with its examples, apart from the state of the process."""

import contextlib
import inspect
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import global_state_restored
from kerasutils._compat.upstream import ignoring_warnings
from kerasutils._core.arguments import as_int, as_non_negative, summarize
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays, tolerance_for
from kerasutils.backends import owner_of
from kerasutils.backends.trace import Purpose, tracing
from kerasutils.testing._example import Example
from kerasutils.testing.portable import harness

# All threads share the generators and JAX's settings, so checks take turns.
_GLOBAL_STATE_LOCK = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, and put all global state back afterwards."""
    seed %= 2**32
    with _GLOBAL_STATE_LOCK:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with global_state_restored(), harness().seeded(seed):
                random.seed(seed)
                np.random.seed(seed)
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Like `seeded`, and keep the caller's warning filters from deciding the outcome."""
    with (
        seeded(seed),
        harness().checking(),
        ignoring_warnings(),
        tracing(purpose=Purpose.CHECK),
    ):
        yield


class Case:
    def __init__(
        self,
        make_layer: Callable[[], keras.Layer],
        example: Any,
        more_examples: Sequence[Any] = (),
        dynamic_axes: Any = None,
        seed: int = 0,
        tolerance: float | None = None,
        masked_input: int | str | None = None,
    ) -> None:
        if isinstance(make_layer, keras.Layer) or not callable(make_layer):
            raise TypeError(
                "`make_layer` must be a class or a function, since each check needs a fresh layer. "
                f"Received: {summarize(make_layer)}. Write `lambda: MyLayer(...)`."
            )
        if not isinstance(more_examples, list | tuple):
            raise TypeError(
                f"`more_examples` must be a list. Received: {summarize(more_examples)}."
            )
        self._make_layer = make_layer
        self.seed = as_int(seed, "seed", minimum=0)
        self._tolerance = None if tolerance is None else as_non_negative(tolerance, "tolerance")
        self.original: keras.Layer | None = None  # In a model, the layer that these are copies of.
        with self.seeded():
            first, second = make_layer(), make_layer()
        if not isinstance(first, keras.Layer):
            raise TypeError(f"`make_layer` must return a Keras layer. It gave: {summarize(first)}.")
        if first is second:
            raise ValueError("`make_layer` gave the same layer twice. It must make a new one.")
        # Keras knows a recurrent cell by this attribute.
        self.is_in_rnn = hasattr(first, "state_size") and not isinstance(first, keras.layers.RNN)
        self.untested: list[str] = []  # What the running check could not try. It then cannot pass.
        self.notes: list[str] = []  # What the layer itself ruled out, for a pass to mention.
        self.name, self.kind = type(first).__name__, type(first)
        parameters = list(inspect.signature(first.call).parameters)
        self.examples = [Example(x, dynamic_axes, parameters) for x in (example, *more_examples)]
        self.example = self.examples[0]
        self.masked_input = None if masked_input is None else self._position_of(masked_input)

    def _position_of(self, name: int | str) -> int:
        batch = self.example.batch
        for position, own in enumerate(batch.names):
            if name in (
                position,
                position - len(batch.names),
                own,
                self.example.parameter_of(position),
            ):
                return position
        raise ValueError(
            f"`masked_input` is {name!r}. It must name a parameter of `call` or a key of the "
            f"example, or be a position among its {len(batch.names)} arrays."
        )

    def tolerance(self, layer: keras.Layer, at_least: float = 0) -> float:
        """Give the relative error that two correct runs may have."""
        return max(tolerance_for(layer), at_least) if self._tolerance is None else self._tolerance

    def seeded(self, offset: int = 0) -> contextlib.AbstractContextManager:
        return seeded(self.seed + offset)

    def new_layer(self, offset: int = 0) -> keras.Layer:
        with self.seeded(offset):
            return self._make_layer()

    def built_layer(
        self, example: Example | None = None, batch: Batch | None = None
    ) -> keras.Layer:
        """Make a layer and build it by an eager call. Each is the same, to the last bit."""
        with self.seeded():
            layer = self._make_layer()
            (example or self.example).run(layer, batch=batch)
        return layer

    def perturbed_layer(self, example: Example | None = None) -> keras.Layer:
        """Like `built_layer`, with other weights than the first: a zero would hide its branch."""
        layer = self.built_layer()
        if example is not None and example is not self.example:
            with self.seeded():
                example.run(layer)
        perturb(layer, np.random.default_rng(self.seed))
        return layer

    def example_groups(self) -> list[list[Example]]:
        """Group the examples, so that one functional model takes all those of a group."""
        groups: list[list[Example]] = []
        for example in self.examples:
            if (group := next((g for g in groups if g[0].takes(example)), None)) is None:
                groups.append(group := [])
            group.append(example)
        return groups


def is_float(x: Any) -> bool:
    description = owner_of(x).describe(x)
    return description is not None and "float" in description.dtype


def perturb(layer: keras.Layer, rng: np.random.Generator) -> None:
    """Move the weights off their initial values, whose zeros and ones hide faults."""
    for weight in filter(is_float, layer.trainable_weights):
        noise = rng.uniform(0.02, 0.2, tuple(weight.shape)) * rng.choice(
            [-1, 1], tuple(weight.shape)
        )
        value = flat_arrays(weight)[0]
        # The noise keeps each sign, since a weight may have to stay positive.
        is_tiny = (value == 0) | (np.abs(value).max(initial=0) < 0.02)  # As `LayerScale` starts.
        fresh = np.where(value < 0, -1, 1) * np.abs(noise)
        weight.assign(np.where(is_tiny, fresh, value * (1 + noise)).astype(value.dtype))
