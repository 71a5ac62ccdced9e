"""Finding the sizes at which the user's Python goes another way. A trace keeps only one of them.

The code is followed at sizes far from the example's, on tensors that hold no data. Where its path
differs, bisection finds the size at which it turns. So it does not matter where a limit is kept.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.errors import Place
from kerasutils._probing.python_paths import PythonPath, Step, following
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor

Sizes = Mapping[Axis, int]  # Those that differ from the example's.

_FAR, _LARGEST = 2**24, 2**31 - 1
_LARGEST_WITH_DATA = 2**13  # NumPy really fills an array of that size, or of its square.
_MODEST = 1024
_MAX_FORKS = 16
_CALL_BUDGET = 5  # How many times as many calls a run may make as one at the example's sizes.


class Fork(NamedTuple):
    """The size nearest to the example's at which the Python goes another way."""

    axis: Axis
    sizes: Sizes  # They may include another axis, whose own fork leads to this one.
    place: Place
    # Whether it is the user's own `if` or loop, and does more than warn. If not, a trace may well
    # keep both ways, as it does for `smart_cond`.
    is_frozen: bool

    def beyond(self, example: Batch) -> list[Sizes]:
        """Give this size and the next, since both ways often agree at the limit itself."""
        size, allowed = self.sizes[self.axis], self.axis.sizes or range(1, _LARGEST)
        start = allowed.index(size)
        count = 2 if size > example.size(self.axis) else 1
        return [{**self.sizes, self.axis: n} for n in allowed[start : start + count]]


class _Run(NamedTuple):
    path: PythonPath
    error: Exception | None  # Other than that it was cut short.


class SizeForks:
    """Searches one layer, which `call` calls on a flat list of tensors like those of `example`."""

    def __init__(
        self,
        layer: keras.Layer,
        call: Callable[[list[Tensor]], Any],
        example: Batch,
        dtypes: Sequence[str],
    ) -> None:
        self._layer, self._call, self._example, self._dtypes = layer, call, example, dtypes
        self._runs: dict[frozenset, _Run] = {}
        self._known: set[Step] = set()
        self._max_calls = math.inf
        self.usual, self.error = self._follow({})
        self._max_calls = _CALL_BUDGET * self.usual.calls + _MODEST
        self.limits: dict[Axis, str] = {}  # Why the search stopped short on an axis.

    def search(self, near: bool = False) -> Iterator[Fork]:
        """Give each fork once. With `near`, also try 1 and the size after the example's."""
        starts: list[Sizes] = [{}]
        for start in starts:  # Code that only one way of a fork runs may fork again.
            for axis in self._example.axes:
                for size in self._candidates(start, axis, near):
                    while fork := self._fork_towards(start, axis, size):
                        starts.append(fork.sizes)
                        yield fork
                        if len(starts) > _MAX_FORKS:
                            own = self._example.size(axis)
                            self.limits[axis] = self._limit(axis, own, "it has too many forks")
                            return

    def _candidates(self, start: Sizes, axis: Axis, near: bool) -> Iterator[int]:
        path, own = self._follow(start).path, start.get(axis, self._example.size(axis))
        largest = _LARGEST_WITH_DATA if path.allocates else _LARGEST
        allowed = axis.sizes or range(1, largest + 1)
        sizes = path.exact_operands | ({1, own + 1} if near else set())
        yield from sorted(n for n in sizes if n in allowed and n <= largest)
        far = min(max(_FAR, max(path.operands, default=0) + 1), largest)
        lengths = allowed[bisect.bisect_left(allowed, own) : bisect.bisect_right(allowed, far)]
        if not lengths:
            return
        # A loop over the axis must show at a modest size. At the far one it might never end.
        position = bisect.bisect_left(lengths, own * (_MODEST // own + 2))
        modest = lengths[min(position, len(lengths) - 1)]
        trial = self._follow({**start, axis: modest}).path
        loops = trial.is_cut_short or trial.calls - path.calls > (modest - own) / 2
        reach = modest if loops else self._reach(start, axis, lengths)
        if self._follow({**start, axis: reach}).path.is_cut_short:
            self.limits[axis] = self._limit(axis, own, "it loops over that axis")
        elif loops and reach < allowed[-1]:
            self.limits[axis] = self._limit(axis, reach, "it does more work at that size")
        elif reach < lengths[-1] - own:
            self.limits[axis] = self._limit(axis, reach, "the model fails at more")
        elif path.allocates and (not axis.sizes or reach < axis.sizes[-1]):
            self.limits[axis] = self._limit(axis, reach, "it calls NumPy or torch directly")
        else:
            self.limits.pop(axis, None)
        yield reach

    def _limit(self, axis: Axis, size: int, reason: str) -> str:
        where = self._example.describe(axis)
        return f"The Python was not followed past size {size} of {where}, since {reason}."

    def _reach(self, start: Sizes, axis: Axis, sizes: Sequence[int]) -> int:
        """Give the largest of `sizes` that the model takes. It may hold a table of positions."""

        def fails(size: int) -> bool:
            return self._follow({**start, axis: size}).error is not None

        if fails(sizes[-1]) and not axis.sizes and fails(sizes[0] + 1):
            sizes = sizes[:: sizes[0]]  # It may take only multiples, as a U-Net does.
        if not fails(sizes[-1]):
            return sizes[-1]
        sizes = sizes[: bisect.bisect_right(sizes, max(_LARGEST_WITH_DATA, sizes[0]))]
        return sizes[bisect.bisect_left(sizes, True, 1, key=fails) - 1]

    def _fork_towards(self, start: Sizes, axis: Axis, size: int) -> Fork | None:
        """Find the first size on the way to `size` at which the path has a fork not yet known."""
        before, own = self._follow(start).path, start.get(axis, self._example.size(axis))

        def new_forks(size: int) -> dict[Step, Place]:
            path, error = self._follow({**start, axis: size})
            forks = {} if error else path.forks_from(before) | path.other_callees(before)
            return {step: place for step, place in forks.items() if step not in self._known}

        if not new_forks(size):
            return None
        allowed = axis.sizes or range(size + 1)
        between = allowed[bisect.bisect_right(allowed, own) : bisect.bisect_right(allowed, size)]
        if size > own:
            # Most limits are near, and a path that is far away may be slow to follow.
            ends = (2**power for power in range(4, 32, 4) if 2**power < len(between))
            end = next((end for end in ends if new_forks(between[end])), len(between) - 1)
            first = bisect.bisect_left(between, True, hi=end, key=lambda n: bool(new_forks(n)))
            size = between[first]
        forks, path = new_forks(size), self._follow({**start, axis: size}).path
        self._known |= forks.keys()
        jumps = [place for step, place in path.forks_from(before).items() if step in forks]
        is_frozen = bool(jumps) and not path.only_warns(before)
        return Fork(axis, {**start, axis: size}, [*jumps, *forks.values()][0], is_frozen)

    def _follow(self, sizes: Sizes) -> _Run:
        sizes = {axis: n for axis, n in sizes.items() if n != self._example.size(axis)}
        if (key := frozenset(sizes.items())) in self._runs:
            return self._runs[key]
        shapes, paths = [list(x.shape) for x in self._example.arrays], []
        for axis, size in sizes.items():
            for position, own in axis.members:
                shapes[position][own] = size

        def call(inputs: list[Tensor]) -> None:
            with backend.runtime.without_data(), following(self._max_calls) as path:
                paths.append(path)
                self._call(inputs)

        with _attributes_restored(self._layer), _one_step_each(self._layer):
            error = abstract_eval(call, list(map(keras.KerasTensor, shapes, self._dtypes)))
        self._runs[key] = _Run(paths[0], None if paths[0].is_cut_short else error)
        return self._runs[key]


def abstract_eval(
    function: Callable[[list[Tensor]], Any], specs: list[keras.KerasTensor]
) -> Exception | None:
    """Call `function` on tensors that have shapes but no data. Give its error, if it raises."""
    errors = []

    class AbstractCall(keras.Operation):
        def call(self, inputs: list[Tensor]) -> list[Tensor]:
            try:  # On torch, Keras would answer an error by trying again with real data.
                function(inputs)
            except Exception as error:
                errors.append(error)
            return inputs

    AbstractCall()(specs)
    return next(iter(errors), None)


@contextlib.contextmanager
def _attributes_restored(model: keras.Layer) -> Iterator[None]:
    """A layer may cache a table for the longest input so far, and this one would hold no data."""
    own = [vars(layer) for layer in flatten_layers(model)]
    dicts = [*own, *(x for attributes in own for x in attributes.values() if isinstance(x, dict))]
    copies = list(map(dict, dicts))
    try:
        yield
    finally:
        for original, copy in zip(dicts, copies, strict=True):
            for key in original.keys() - copy.keys():
                del original[key]
            original.update({k: x for k, x in copy.items() if original.get(k, copy) is not x})


def _one_step_each(model: keras.Layer) -> contextlib.AbstractContextManager:
    """Keras's layers over time may loop in Python. Without data, one step shows all of them."""
    stock = (keras.layers.RNN, keras.layers.TimeDistributed)
    return wrapped(
        Wrapping(layer, "call", functools.partial(_first_step_only, layer))
        for layer in flatten_layers(model)
        if isinstance(layer, stock) and type(layer).call.__module__.startswith("keras.")
    )


def _first_step_only(layer: keras.Layer, call: Callable) -> Callable:
    def first_step(sequences: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = call(sequences[:, :1], *args, **kwargs | {"mask": None})
        if not getattr(layer, "return_sequences", True):
            return result
        y, *states = result if getattr(layer, "return_state", False) else [result]
        y = ops.broadcast_to(y, (*sequences.shape[:2], *y.shape[2:]))
        return (y, *states) if states else y

    return first_step
