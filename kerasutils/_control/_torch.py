"""Checkpoints for a plain Python loop on torch.

Autograd records the loop as it always does, so the gradient reaches whatever the body reads. But
the tensors that it would save are dropped. When it asks for one, steps are run again from the
nearest checkpoint, in the surroundings that they first had.
"""

import collections
import contextlib
import contextvars
import gc
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import keras
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from kerasutils._compat.keras_internals import scopes_now
from kerasutils._control.checkpointing import forward_slots, next_checkpoint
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
    "and draw random numbers only with `keras.random` or torch. On an accelerator, the body may "
    "also need `torch.use_deterministic_algorithms(True)`."
)
_CHANGED_IN_PLACE = (
    "The body of a loop changes a tensor in place, as `x += y` does on torch, but the gradient "
    "needs its earlier value. Write `x = x + y`."
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_waiting = weakref.WeakSet["_Replay"]()  # The loops that have ended, and whose graphs are alive.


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
                _clear_dead_cells()
                replay = _Replay(step, checkpoints)
                stack.enter_context(replay.forward_pass(body or step))
            return replay.advance(index, state)

        # An enclosing checkpoint already decides what autograd saves, and `torch.func` and the
        # compiler allow no say in it.
        yield step if is_repeatable.get() or in_transform() or is_compiling() else run


class _Checkpoint(NamedTuple):
    index: int  # type: ignore[assignment]
    # The state, what the loop has written to variables, and the names that it has bound anew.
    values: tuple[Flat, dict[int, Tensor], dict[int, Any]]
    generators: tuple


class _Replay:
    def __init__(self, step: IndexedStep, slots: int) -> None:
        self._step, self._slots, self._stride = step, slots, 1
        self._stack: list[_Checkpoint] = []
        # What autograd has saved in the steps at hand, each with its write count and checksum.
        self._saved: dict[int, list[tuple[Tensor, int, int]]] = {}
        # By id, the same tensors for this step and the one before, which spares most checksums.
        self._recent, self._earlier = dict[int, tuple](), dict[int, tuple]()
        self._index = 0  # Of the step that is running.
        self._variables: dict[int, Tensor] = {}  # What they held before the loop.
        self.names, self._device = _Names(step), default_device()
        self._scopes, self._context = scopes_now(), contextvars.copy_context()
        kind = self._device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextlib.contextmanager
    def _recording(self, region: Region) -> Iterator[None]:
        self._written = region.values
        try:
            with (
                recording.RecordingScope(region, holds_writes=True),
                is_repeatable.holding(True),
                saved_tensors_hooks(self._pack, self._unpack),
            ):
                yield
        finally:  # These are part of the graph, which holds this object.
            self._written, self._recent, self._earlier = {}, {}, {}

    @contextlib.contextmanager
    def forward_pass(self, body: IndexedStep) -> Iterator[None]:
        random = torch.get_rng_state()
        with self._recording(region := Region(may_not_run=False)):
            yield
        # On an accelerator, the test may also have drawn from its generator.
        is_pure = not (region.held or self.names.changes()) and self._device.type == "cpu"
        if is_pure and torch.equal(random, torch.get_rng_state()):
            self._step = body
        # Later code may write to a seed or a counter. A copy of every weight would be too dear.
        for key, variable in region.read.items():
            if write_to(variable) in region.held or len(variable.shape) < 2:
                self._variables[key] = _copied(exact_value(variable), is_detached=True)
        self._saved = {}
        _waiting.add(self)
        recording.apply(Outcome([], region.held))

    def advance(self, index: int, state: Flat) -> Flat:
        if (index - 1) % self._stride == 0 and len(self._stack) == forward_slots(self._slots):
            self._stack, self._stride = self._stack[::2], 2 * self._stride
        if (index - 1) % self._stride == 0:
            self._store(index, state)
        self._saved = {}  # The body itself may take a gradient, so each step keeps its own.
        return self._run(index, state)

    def _run(self, index: int, state: Flat) -> Flat:
        self._index, self._saved[index] = index, []
        self._earlier, self._recent = self._recent, {}
        return self._step(index, state)

    def _store(self, index: int, state: Flat) -> None:
        values = _copied((state, self._written, self.names.changes()), is_detached=True)
        generators = torch.get_rng_state(), *get_device_states(*state)
        self._stack.append(_Checkpoint(index, values, generators))

    def _pack(self, x: Tensor) -> tuple[int, int, int]:
        """Give where to find `x`, and the checksum which shows that it is the same there."""
        known = self._recent.get(id(x)) or self._earlier.get(id(x))
        if known is None or known[1][1] != write_count(x):
            known = x, (values := x.detach(), write_count(x), _checksum(values))
        self._recent[id(x)], saved = known, self._saved[self._index]
        saved.append(known[1])
        return self._index, len(saved) - 1, known[1][2]

    def _unpack(self, key: tuple[int, int, int]) -> Tensor:
        index, position, checksum = key
        if index not in self._saved:
            self._context.copy().run(self._go_back_to, index)
        if position >= len(saved := self._saved[index]) or saved[position][2] != checksum:
            raise ValueError(_DID_OTHERWISE)
        x, writes, _ = saved[position]
        if write_count(x) != writes:
            raise ValueError(_CHANGED_IN_PLACE)
        return x

    def _go_back_to(self, goal: int) -> None:
        while self._stack[-1].index > goal:
            self._stack.pop()
        index, values, (random, devices, device_random) = self._stack[-1]
        with torch.enable_grad():
            variables, (state, written, changes) = _copied((self._variables, values))
        with (
            self._scopes(),
            self.names.bound_to(changes),
            tracing(listeners=()),
            torch.enable_grad(),
            torch.autocast(*self._autocast),
            torch.random.fork_rng(devices, device_type=self._device.type),
            self._recording(region := Region(may_not_run=False)),
        ):
            torch.set_rng_state(random)
            set_device_states(devices, device_random, device_type=self._device.type)
            region.values |= variables | written
            self._run_until(goal, index, state)

    def _run_until(self, goal: int, index: int, state: Flat) -> None:
        """Store checkpoints on the way, until the free slots suffice to keep every step."""
        while goal - index > (slots := self._slots - len(self._stack) + 1):
            for _ in range(int(next_checkpoint(goal + 1 - index, slots))):
                self._saved = {}
                index, state = index + 1, self._run(index, state)[: len(state)]
            if slots > 1:
                self._store(index, state)
        self._saved = {}
        for number in range(index, goal + 1):
            state = self._run(number, state)[: len(state)]


def _copied(values: Any, is_detached: bool = False) -> Any:
    """Copy the tensors, since a step may change them in place."""

    def copy(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        # A copy that lay otherwise in memory could take a kernel that rounds otherwise.
        y = x.clone()
        y = (
            x
            if x.layout == torch.strided and (x.storage_offset() or y.stride() != x.stride())
            else y
        )
        return keep_mask(y.detach().requires_grad_(x.requires_grad) if is_detached else y, x)

    return keras.tree.map_structure(copy, values)


def _checksum(x: Tensor) -> int:
    if x.layout != torch.strided or x.is_complex():
        x = x.sum().abs()
    bits = x.resolve_neg().contiguous().view(_INTEGERS[x.element_size()])
    return zlib.crc32(bits.numpy()) if x.is_cpu else int(bits.flatten().cumsum(0).sum())


class _Names:
    """The variables that a function reads from enclosing scopes.

    By the time of the backward pass they may be bound anew, as `x` is by
    `x = smart_while(test, lambda state: state * x, x)`.
    """

    def __init__(self, function: Callable) -> None:
        self.cells, self._globals = list[types.CellType](), list[tuple[MutableMapping, str]]()
        for _, x in walk([("", function)], held_as_values):
            if isinstance(x, types.FunctionType):
                self.cells += [cell for cell in x.__closure__ or () if _is_bound(cell)]
                names = x.__globals__.keys() & x.__code__.co_names
                self._globals += [(x.__globals__, name) for name in names]
        self._first = self._read()

    def _read(self) -> list[Any]:
        cells = [cell.cell_contents if _is_bound(cell) else None for cell in self.cells]
        return cells + [scope.get(name) for scope, name in self._globals]

    def _write(self, values: list[Any]) -> None:
        for cell, value in zip(self.cells, values, strict=False):
            cell.cell_contents = value
        for (scope, name), value in zip(self._globals, values[len(self.cells) :], strict=True):
            scope[name] = value

    def changes(self) -> dict[int, Any]:
        return {i: x for i, x in enumerate(self._read()) if x is not self._first[i]}

    @contextlib.contextmanager
    def bound_to(self, changes: dict[int, Any]) -> Iterator[None]:
        now = self._read()
        self._write([changes.get(i, x) for i, x in enumerate(self._first)])
        try:
            yield
        finally:
            self._write(now)


def _is_bound(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _clear_dead_cells() -> None:
    """Free the graphs of earlier loops that were never differentiated.

    A graph holds its body, whose closure may hold the result and so the graph. Python's collector
    cannot see through a graph. But once only such bodies lead to a cell, nothing else can read it.
    """
    restored = {id(cell) for replay in _waiting for cell in replay.names.cells}
    found, references = gc.get_referents(*_waiting), collections.Counter[int]()
    x, dead = object(), list[types.CellType]()
    own = sys.getrefcount(x)  # The references that counting itself adds.
    while found:
        references[id(x := found.pop())] += 1
        if references[id(x)] == sys.getrefcount(x) - own:
            found += gc.get_referents(x)
            if isinstance(x, types.CellType) and id(x) in restored:
                dead.append(x)
    for cell in dead:
        cell.cell_contents = None
