"""The outputs of every layer call in one run, to find the first layer at which two runs differ."""

import collections
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._core.arguments import path_text
from kerasutils._core.structures import by_path
from kerasutils._probing.comparing import difference
from kerasutils._trace.listening import CallListener, observing_calls, really_runs
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import current_trace
from kerasutils.backends.types import Tensor


class Output(NamedTuple):
    """One output of one call. It is the same in an eager run and in a trace of the model."""

    calls: tuple[tuple[str, int], ...]  # Outermost first: a name, and how often it came before.
    key: tuple  # Where the tensor is in the call's result.

    def __str__(self) -> str:
        path = "/".join(name for name, _ in self.calls)
        again = [f"call {count + 1} of `{name}`" for name, count in self.calls if count]
        notes = [*again, f"output{path_text(self.key)}"] if self.key else again
        return f"`{path}`" + (f" ({', '.join(notes)})" if notes else "")


class _Collector(CallListener):
    def __init__(self) -> None:
        self.found: dict[Output, Tensor] = {}
        self._program = backend.checks.current_program()
        self._open: tuple[tuple[str, int], ...] = ()
        self._counts: collections.Counter[tuple] = collections.Counter()
        self._uncounted: set[tuple] = set()

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        outer = self._open
        place = outer, layer.name
        # No value can leave a traced branch or loop. Nor is it known how often that will call the
        # layer, so its later calls could not be paired with the eager ones.
        if not really_runs() or backend.checks.current_program() != self._program:
            self._uncounted.add(place)
        is_known = place not in self._uncounted and not (outer and outer[-1][1] < 0)
        self._open = calls = (*outer, (layer.name, self._counts[place] if is_known else -1))
        self._counts[place] += 1
        try:
            result = run(*args, **kwargs)
        finally:
            self._open = outer
        for key, y in by_path(result).items() if is_known else ():
            form = owner_of(y).describe(y)
            if form is not None and not (form.sparse or form.ragged or form.dtype == "string"):
                # On torch, a later `+=` would change the tensor itself.
                self.found[Output(calls, key)] = keras.ops.copy(y)
        return result


def layer_outputs(model: keras.Layer, run: Callable[[], Any]) -> dict[Output, Tensor]:
    """Give the outputs of the layer calls that `run()` makes, in the order that the calls end.

    `run` calls `model`, eagerly or while it is being traced. A trace leaves out the calls inside
    its branches and loops, so there the layer that holds the branch answers for them.
    """
    with observing_calls(collector := _Collector(), model, current_trace().purpose):
        run()
    return collector.found


def first_layer_that_differs(
    actual: Mapping[Output, np.ndarray], expected: Mapping[Output, np.ndarray], tolerance: float
) -> str:
    """Give a sentence that names it, or an empty string if all that both runs have is alike."""
    for output, array in actual.items():
        if output in expected and (how := difference([array], [expected[output]], tolerance)):
            how = how.replace("output 0", "its output", 1)
            return f"The first layer that differs is {output}: {how}."
    return ""


class EveryOutput(keras.Model):
    """Calls `model`, and gives the outputs of its layer calls as one flat list, for an exporter.

    The first call decides what stands at each position, so make it eagerly, on the batch in
    question. A later call puts the model's last output in place of any that it cannot reach.
    """

    def __init__(self, model: keras.Layer) -> None:
        super().__init__(name=f"every_output_of_{model.name}", autocast=False)
        self.model, self.built = model, True
        self._positions = SimpleNamespace(all=[], traced=None)  # Keras would track a bare list.

    def call(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        found = layer_outputs(self.model, lambda: self.model(*args, **kwargs))
        if not self._positions.all:
            self._positions.all = list(found)
        elif backend.loops.is_tracing():
            self._positions.traced = set(found)
        *_, last = found.values()
        return [found[o] if o in found else keras.ops.copy(last) for o in self._positions.all]

    def named(self, arrays: Sequence[np.ndarray]) -> dict[Output, np.ndarray]:
        """Pair a result with its names, leaving out whatever the last trace could not reach."""
        reached = self._positions.traced or self._positions.all
        pairs = zip(self._positions.all, arrays, strict=True)
        return {output: array for output, array in pairs if output in reached}
