"""Checkpoints for a plain Python loop on torch.

Autograd records the loop as it always does, so the gradient reaches whatever the body reads. But
the tensors that it would save are dropped. When it asks for one, steps are run again from the
nearest checkpoint, in the surroundings that they first had.
"""

import contextlib
import contextvars
import operator
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from kerasutils._compat.keras_internals import scopes_now
from kerasutils._control.checkpointing import forward_slots, next_checkpoint
from kerasutils._control.state import are_close
from kerasutils._core.heap import held_as_values, walk
from kerasutils._core.masks import keep_mask
from kerasutils._trace import recording
from kerasutils._trace.effect import Region
from kerasutils._trace.rematerializing import is_repeatable
from kerasutils._trace.writes import exact_value, write_to
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.torch.internals import in_transform, is_compiling, write_count
from kerasutils.backends.torch.runtime import default_device
from kerasutils.backends.trace import tracing
from kerasutils.backends.types import Outcome

# From the number of a step and its state, to the next state and anything further.
IndexedStep = Callable[[int, Flat], Flat]

_DID_OTHERWISE = (
    "With `checkpoints`, the gradient runs steps of a loop again, and they did not do the same as "
    "before. Between the loop and the gradient, change no weight or attribute that the body reads, "
    "and draw random numbers only with `keras.random` or torch."
)
_CHANGED_IN_PLACE = (
    "The body of a loop changes a tensor in place, as `x += y` does on torch, but the gradient "
    "needs its earlier value. Write `x = x + y`."
)


@contextlib.contextmanager
def checkpointed_steps(
    step: IndexedStep, checkpoints: int, body: IndexedStep | None
) -> Iterator[IndexedStep]:
    """Give a function to call in place of `step`, for each step of a loop in turn.

    `body` is `step` without the test of a `while`, which is not run again if it has no effect.
    """
    replay: _Replay | None = None
    with contextlib.ExitStack() as stack:

        def run(index: int, state: Flat) -> Flat:
            nonlocal replay
            if not index:  # It may build layers and settle dtypes, which no later run would do.
                return step(index, state)
            if replay is None:
                replay = _Replay(step, checkpoints)
                stack.enter_context(replay.forward_pass(body or step))
            return replay.advance(index, state)

        # An enclosing checkpoint already decides what autograd saves, and `torch.func` and the
        # compiler allow no say in it.
        yield step if is_repeatable.get() or in_transform() or is_compiling() else run


class _Checkpoint(NamedTuple):
    index: int  # type: ignore[assignment]
    state: Flat
    variables: dict[int, Tensor]  # What the loop has written so far, by the variables' ids.
    bindings: list[Any]
    generators: tuple


class _Replay:
    def __init__(self, step: IndexedStep, slots: int) -> None:
        self._step, self._slots, self._stride = step, slots, 1
        self._stack: list[_Checkpoint] = []
        # What autograd has saved in the steps at hand, and how often each tensor had been written.
        self._saved: dict[int, list[tuple[Tensor, int]]] = {}
        self._index = 0  # Of the step that is running.
        self._later: tuple[int, Flat] = 0, []  # A later state, which the steps must reach again.
        self._variables: dict[int, Tensor] = {}  # What they held before the loop.
        self._names, self._device = _Names(step), default_device()
        self._scopes, self._context = scopes_now(), contextvars.copy_context()
        kind = self._device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextlib.contextmanager
    def _recording(self, region: Region) -> Iterator[None]:
        with (
            recording.RecordingScope(region, holds_writes=True),
            is_repeatable.holding(True),
            saved_tensors_hooks(self._pack, self._unpack),
        ):
            self._written = region.values
            yield
        self._written = {}

    @contextlib.contextmanager
    def forward_pass(self, body: IndexedStep) -> Iterator[None]:
        bindings, random = self._names.read(), torch.get_rng_state()
        with self._recording(region := Region(may_not_run=False)):
            yield
        # On an accelerator, the test may also have drawn from its generator.
        is_pure = not region.held and all(map(operator.is_, bindings, self._names.read()))
        if is_pure and self._device.type == "cpu" and torch.equal(random, torch.get_rng_state()):
            self._step = body
        self._saved, self._later = {}, (self._later[0], _detached(self._later[1]))
        # Later code may write to a seed or a counter. A copy of every weight would be too dear.
        for key, variable in region.read.items():
            if write_to(variable) in region.held or len(variable.shape) < 2:
                (self._variables[key],) = _detached([exact_value(variable)])
        recording.apply(Outcome([], region.held))

    def advance(self, index: int, state: Flat) -> Flat:
        if (index - 1) % self._stride == 0 and len(self._stack) == forward_slots(self._slots):
            self._stack, self._stride = self._stack[::2], 2 * self._stride
        if (index - 1) % self._stride == 0:
            self._stack.append(self._checkpoint(index, state))
        self._saved = {}  # The body itself may take a gradient, so each step keeps its own.
        results = self._run(index, state)
        self._later = index + 1, results[: len(state)]
        return results

    def _run(self, index: int, state: Flat) -> Flat:
        self._index, self._saved[index] = index, []
        return self._step(index, state)

    def _checkpoint(self, index: int, state: Flat) -> _Checkpoint:
        variables = dict(zip(self._written, _detached(list(self._written.values())), strict=True))
        generators = torch.get_rng_state(), *get_device_states(*state)
        return _Checkpoint(index, _detached(state), variables, self._names.read(), generators)

    def _pack(self, x: Tensor) -> tuple[int, int]:
        saved = self._saved[self._index]
        saved.append((x.detach(), write_count(x)))
        return self._index, len(saved) - 1

    def _unpack(self, key: tuple[int, int]) -> Tensor:
        index, position = key
        if index not in self._saved:
            self._context.copy().run(self._go_back_to, index)
        if position >= len(self._saved[index]):
            raise ValueError(_DID_OTHERWISE)
        x, writes = self._saved[index][position]
        if write_count(x) != writes:
            raise ValueError(_CHANGED_IN_PLACE)
        return x

    def _go_back_to(self, goal: int) -> None:
        while self._stack[-1].index > goal:
            self._stack.pop()
        start, (random, devices, device_random) = self._stack[-1], self._stack[-1].generators
        with (
            self._scopes(),
            self._names.bound_to(start.bindings),
            tracing(listeners=()),
            torch.enable_grad(),
            torch.autocast(*self._autocast),
            torch.random.fork_rng(devices, device_type=self._device.type),
            self._recording(region := Region(may_not_run=False)),
        ):
            torch.set_rng_state(random)
            set_device_states(devices, device_random, device_type=self._device.type)
            region.values |= {k: x.clone() for k, x in (self._variables | start.variables).items()}
            self._run_until(goal, start.index, [keep_mask(x.clone(), x) for x in start.state])

    def _run_until(self, goal: int, index: int, state: Flat) -> None:
        """Store checkpoints on the way, until the free slots suffice to keep every step."""
        while goal - index > (slots := self._slots - len(self._stack) + 1):
            end = index + int(next_checkpoint(goal + 1 - index, slots))
            for number in range(index, end):
                self._saved = {}
                state = self._run(number, state)[: len(state)]
            index = end
            if slots > 1:
                self._stack.append(self._checkpoint(index, state))
        self._saved, first = {}, (index, _detached(state))
        for number in range(index, goal + 1):
            state = self._run(number, state)[: len(state)]
        end, expected = self._later
        pairs = zip(_detached(state), expected, strict=True) if end == goal + 1 else ()
        if not all(torch.equal(a, b) or are_close(a, b).all() for a, b in pairs):
            raise ValueError(_DID_OTHERWISE)
        self._later = first


def _detached(tensors: Flat) -> Flat:
    return [keep_mask(x.detach().clone().requires_grad_(x.requires_grad), x) for x in tensors]


class _Names:
    """The variables that a function reads from enclosing scopes.

    By the time of the backward pass they may be bound anew, as `x` is by
    `x = smart_while(test, lambda state: state * x, x)`.
    """

    def __init__(self, function: Callable) -> None:
        self._cells, self._globals = list[types.CellType](), list[tuple[MutableMapping, str]]()
        for _, x in walk([("", function)], held_as_values):
            if isinstance(x, types.FunctionType):
                self._cells += [cell for cell in x.__closure__ or () if _is_bound(cell)]
                names = x.__globals__.keys() & x.__code__.co_names
                self._globals += [(x.__globals__, name) for name in names]

    def read(self) -> list[Any]:
        cells = [cell.cell_contents if _is_bound(cell) else None for cell in self._cells]
        return cells + [scope.get(name) for scope, name in self._globals]

    def _write(self, values: list[Any]) -> None:
        for cell, value in zip(self._cells, values, strict=False):
            cell.cell_contents = value
        for (scope, name), value in zip(self._globals, values[len(self._cells) :], strict=True):
            scope[name] = value

    @contextlib.contextmanager
    def bound_to(self, values: list[Any]) -> Iterator[None]:
        now = self.read()
        self._write(values)
        try:
            yield
        finally:
            self._write(now)


def _is_bound(cell: types.CellType) -> bool:
    return cell != types.CellType()
