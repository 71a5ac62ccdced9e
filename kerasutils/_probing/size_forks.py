"""Finding the sizes at which the user's Python goes another way. A trace keeps only one of them.

The code is followed at sizes far from the example's, on tensors that hold no data. Where its path
differs, bisection finds the size at which it turns. So it does not matter where a limit is kept.
"""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import Place
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.python_state import attributes_restored
from kerasutils._trace.equalities import Sides
from kerasutils._trace.python_paths import JUMP, Choice, PythonPath, following
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor

Sizes = Mapping[Axis, int]  # Those that differ from the example's.

LARGEST = 2**31 - 2**16  # Keras holds a size in an int32, and a model may add to it.
_LARGEST_SQUARED = 2**24  # The square of a larger size overflows the count of a tensor's bytes.
_LARGEST_TOGETHER = (2**16, 2**12, 2**8)  # The first at which their product does not overflow.
_LARGEST_WITH_DATA = 2**13  # NumPy really fills an array of that size, or of its square.
_MODEST = 1024
_ROUND = 720  # The denominator of each usual ratio divides it.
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
    changes: Mapping[Choice, tuple[Any, Any]]  # What it hands on short of that size, and at it.

    def beyond(self, example: Batch) -> list[Sizes]:
        """Give this size and the next, since both ways often agree at the limit itself."""
        size, allowed = self.sizes[self.axis], self.axis.sizes or range(1, 2 * LARGEST)
        start = allowed.index(size)
        count = 2 if size > example.size(self.axis) else 1
        return [{**self.sizes, self.axis: n} for n in allowed[start : start + count]]

    def is_kept_by(self, trace: PythonPath) -> bool:
        """Whether a trace with unknown sizes has both outcomes of each change, or a symbol."""
        traced = ((trace.outcomes.get(key, []), *pair) for key, pair in self.changes.items())
        are_kept = (own and (new in own or old not in own) for own, old, new in traced)
        return not self.is_frozen and all(are_kept)


class _Run(NamedTuple):
    path: PythonPath
    error: Exception | None  # Other than that it was cut short.


class SizeForks:
    """Searches one layer, which `call` calls on a flat list of tensors like those of `example`.

    A `patient` search follows a Python loop over an axis to the largest size that is declared.
    """

    def __init__(
        self,
        layer: keras.Layer,
        call: Callable[[list[Tensor]], Any],
        example: Batch,
        dtypes: Sequence[str],
        patient: bool = False,
    ) -> None:
        self._layer, self._call, self._example, self._dtypes = layer, call, example, dtypes
        self._runs: dict[frozenset, _Run] = {}
        self._known: set[tuple[Axis, bool, Choice]] = set()  # Apart for smaller and larger sizes.
        self._followed: dict[Axis, Sequence[int]] = {}  # Each axis's sizes from the example's on.
        self._halfway: list[Sizes] = []  # Where an equality holds, and yet nothing changes.
        self._patient, self._max_calls = patient, math.inf
        self.usual, self.error = self._follow({})
        self._max_calls = math.inf if patient else _CALL_BUDGET * self.usual.calls + _MODEST
        self.limits: dict[Axis, str] = {}  # Why the search stopped short on an axis.

    def search(self, near: bool = False) -> Iterator[Fork]:
        """Give each fork once. With `near`, also try a size of 1."""
        starts: list[Sizes] = [{}]
        count, steps = 0, self.usual.steps
        for start in starts:
            for axis in self._example.axes:
                for fork in self._forks_along(start, axis, near):
                    yield fork
                    if new := self._follow(fork.sizes).path.steps - steps:
                        steps |= new
                        starts.append(fork.sizes)  # Code that only this way runs may fork again.
                    if (count := count + 1) > _MAX_FORKS:
                        self._note_limit(axis, self._example.size(axis), "it has too many forks")
                        return
            starts += self._halfway if not start and len(self._example.axes) > 1 else []
        if len(self._example.axes) > 1:
            yield from self._forks_of_all_axes()

    def _forks_of_all_axes(self) -> Iterator[Fork]:
        """Grow the axes together, since `min(height, width) > 512` turns with neither alone."""
        runs = (run.path for run in self._runs.values() if not run.error)
        seen = {choice for path in runs for choice in self.usual.differences(path)}

        def up_to(limit: int) -> dict[Axis, int]:
            return {axis: _up_to(sizes, limit) for axis, sizes in self._followed.items()}

        def changes(sizes: Sizes) -> dict[Choice, Any]:
            path, error = self._follow(sizes)
            found = {} if error else self.usual.differences(path)
            return {choice: pair for choice, pair in found.items() if choice not in seen}

        far = next((n for n in _LARGEST_TOGETHER if not self._follow(up_to(n)).error), 0)
        while changes(up_to(far)):
            sizes = up_to(first_of(range(far + 1), lambda limit: changes(up_to(limit))))
            for axis in list(sizes):  # Only those that matter stay grown.
                others = {other: size for other, size in sizes.items() if other != axis}
                sizes = others if changes(others) else sizes
            yield self._fork(max(sizes, key=sizes.__getitem__), sizes, self.usual, changes(sizes))
            seen |= changes(sizes).keys()

    def _fork(self, axis: Axis, sizes: Sizes, before: PythonPath, changes: dict) -> Fork:
        jumps = [choice for choice in changes if choice.what == JUMP]
        is_frozen = bool(jumps) and not self._follow(sizes).path.only_warns(before)
        return Fork(axis, sizes, [*jumps, *changes][0].place, is_frozen, {} if jumps else changes)

    def _forks_along(self, start: Sizes, axis: Axis, near: bool) -> Iterator[Fork]:
        before, own = self._follow(start).path, start.get(axis, self._example.size(axis))
        allowed = axis.sizes or range(1, LARGEST + 1)
        sizes = allowed[bisect.bisect_left(allowed, own) :] or [own]

        def at(size: int) -> _Run:
            return self._follow({**start, axis: size})

        slopes: dict[Choice, float] = {}  # Of the numbers that grow with the size.

        def changes(size: int) -> dict[Choice, Any]:
            found = {} if at(size).error else before.differences(at(size).path)
            return {
                key: (old, new)
                for key, (old, new) in found.items()
                if (axis, size > own, key) not in self._known
                if not _is_in_line(old, new, slopes.get(key, 0) * (size - own))
            }

        def fork_at(size: int) -> Fork:
            found = changes(size)
            self._known |= {(axis, size > own, choice) for choice in found}
            return self._fork(axis, {**start, axis: size}, before, found)

        if not axis.sizes and at(own + 1).error:
            sizes = sizes[::own]  # It may take only multiples, as a U-Net does.
        # What moves with every size is no fork, since any other size shows if it is frozen.
        moved = changes(second := sizes[:2][-1])
        is_fork = any(choice.what == JUMP for choice in moved)  # A step across one is no slope.
        for choice, (old, new) in moved.items():
            if type(old) is type(new) is float and not is_fork:
                slopes[choice] = (new - old) / (second - own)
            elif isinstance(old, str) and old not in ("True", "False"):  # An array, or a name.
                self._known |= {(axis, False, choice), (axis, True, choice)}
        reach = self._reach(axis, sizes, at)
        sizes = sizes[: bisect.bisect_right(sizes, reach)]
        smaller = allowed[: bisect.bisect_right(allowed, own)][::-1] or [own]
        solutions = {*_solutions(sizes, at), *_solutions(smaller, at)}
        # `(height, width) == (224, 224)` goes another way only once both have met their number.
        # And `width / height == 16 / 9` only where the other is a multiple of the right number.
        unmet = [size for size in solutions if not (start or changes(size))]
        self._halfway += [
            {axis: size} for size in unmet + [_ROUND] * bool(unmet) if size in allowed
        ]
        for size in sorted({*solutions, *before.operands, *[1] * near}):
            if size in allowed and size <= reach and changes(size):
                between = allowed[bisect.bisect_left(allowed, own) : allowed.index(size) + 1]
                yield fork_at(first_of(between, changes) if between else size)
        self._followed.setdefault(axis, sizes[:1] if axis in self.limits else sizes)
        while changes(reach):
            yield fork_at(first_of(sizes, changes))

    def _reach(self, axis: Axis, sizes: Sequence[int], at: Callable[[int], _Run]) -> int:
        """Give the largest of `sizes` that the model takes and that can be followed."""
        up_to = functools.partial(_up_to, sizes)
        # A loop or an array along the axis must show at a modest size. At a far one it may not end.
        own, modest = sizes[0], up_to(sizes[0] * (_MODEST // sizes[0] + 2))
        usual, trial = at(own).path, at(modest).path
        reach, reason = sizes[-1], ""
        if self._patient or modest == reach:
            pass
        elif trial.is_cut_short or trial.calls > 1.1 * usual.calls + (modest - own) / 2:
            reach, reason = modest, "it loops over that axis"
        elif trial.data - usual.data > (modest - own) / 2:
            reach, reason = up_to(_LARGEST_WITH_DATA), "it fills a list or an array along that axis"
        if at(reach).error and at(reach := min(reach, up_to(_LARGEST_SQUARED))).error:
            # It may hold a table of positions.
            failing = first_of(sizes[: sizes.index(reach) + 1], lambda size: at(size).error)
            reach, reason = up_to(failing - 1), ""
        if at(reach).path.is_cut_short:
            self._note_limit(axis, own, "it loops over that axis")
        elif reason and reach < sizes[-1]:
            self._note_limit(axis, reach, reason)
        return reach

    def _note_limit(self, axis: Axis, size: int, reason: str) -> None:
        where = f"size {size} of {self._example.describe(axis)}"
        self.limits[axis] = f"The Python was not followed past {where}, since {reason}."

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

        with attributes_restored(self._layer), _one_step_each(self._layer):
            error = abstract_eval(call, list(map(keras.KerasTensor, shapes, self._dtypes)))
        path = paths[0] if paths else PythonPath(math.inf)
        self._runs[key] = _Run(path, None if path.is_cut_short else error)
        return self._runs[key]


def _up_to(sizes: Sequence[int], limit: int) -> int:
    return sizes[max(bisect.bisect_right(sizes, limit) - 1, 0)]


def _is_in_line(old: Any, new: Any, growth: float) -> bool:
    is_growing = growth != 0 and type(old) is type(new) is float
    return is_growing and math.isclose(new, old + growth, rel_tol=1e-9, abs_tol=1e-9)


def _solutions(sizes: Sequence[int], at: Callable[[int], _Run]) -> Iterator[int]:
    """Give each size at which the sides of an equality meet, on the way out from the first."""
    for choice, sides in at(sizes[0]).path.equalities.items():

        def gap(size: int, choice: Choice = choice, usual: Sides = sides) -> float:
            left, right = at(size).path.equalities.get(choice, usual)
            return 0 if left is None or right is None else left - right

        near = sizes[:2][-1]
        first, second, last = gap(sizes[0]), gap(near), gap(sizes[-1])
        is_linear = (last - first) * (near - sizes[0]) == (second - first) * (sizes[-1] - sizes[0])
        if np.sign(first) != np.sign(last) or not is_linear:
            turns = [size := _first_turn(sizes, gap)]
            if gap(size):  # A remainder may have started again, and meet its number only now.
                turns.append(_first_turn(sizes[sizes.index(size) :], gap))
            if np.sign(gap(size)) == np.sign(first):  # `abs(n - 1000) < 50` turns back between.
                turns.append(_nearest(sizes[: sizes.index(size) + 1], gap))
            yield from (turn for turn in turns if np.sign(gap(turn)) != np.sign(first))


def _nearest(sizes: Sequence[int], gap: Callable[[int], float]) -> int:
    """Find where `gap` stops moving as it does at first, which is towards zero or beyond."""
    sign = np.sign(gap(sizes[0]))

    def has_stopped(i: int) -> bool:
        return sign * gap(sizes[i + 1]) >= sign * gap(sizes[i])

    places = range(len(sizes) - 1)
    return sizes[first_of(places, has_stopped) if places and not has_stopped(0) else 0]


def _first_turn(sizes: Sequence[int], gap: Callable[[int], float]) -> int:
    """Find where `gap` changes its sign or its direction, or give the last size."""
    first = before = gap(sizes[0])

    def has_turned(size: int) -> bool:
        now = gap(size)
        return np.sign(now) != np.sign(first) or (now - before) * (before - first) < 0

    # The steps only double, since a longer one could cross a whole period of a remainder.
    ends = [0, *(2**power for power in range((len(sizes) - 1).bit_length())), len(sizes) - 1]
    for start, end in itertools.pairwise(ends):
        if has_turned(sizes[end]):
            return sizes[bisect.bisect_left(sizes, True, start + 1, end, key=has_turned)]
        before = gap(sizes[end])
    return sizes[-1]


def first_of(sizes: Sequence[int], test: Callable[[int], Any]) -> int:
    """Find where `test` turns true, if it fails for the first size and holds for the last."""
    # Most limits are near, and a size that is far away may be slow to try.
    ends = [0, *(n for n in (1, *(16**power for power in range(1, 8))) if n < len(sizes) - 1)]
    for start, end in itertools.pairwise([*ends, len(sizes) - 1]):
        if test(sizes[end]):
            first = bisect.bisect_left(sizes, True, start + 1, end, key=lambda n: bool(test(n)))
            return sizes[first]
    return sizes[-1]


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

    try:
        AbstractCall()(specs)
    except (RuntimeError, ValueError) as error:  # The framework cannot count so many elements.
        errors.append(error)
    return next(iter(errors), None)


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
