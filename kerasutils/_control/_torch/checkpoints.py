"""Checkpoints for a plain Python loop on torch.

Autograd records the steps as it always does, but their graph is soon dropped: what they hand on
becomes the outputs of a `_Cut`, which only notes the gradient that it gets. All cuts hang on an
`_Anchor`, which hangs on what the steps read. Its backward pass runs them again from the
checkpoints, in the surroundings that they first had.

Steps that read something new keep their graph, and a new anchor follows them. So whatever the body
does, no gradient is lost, and at worst every step is kept.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import torch
from keras import ops
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import get_device_states, set_device_states

from kerasutils._compat.keras_internals import scopes_now
from kerasutils._control._torch.python_state import Names, Objects, drop_graphs
from kerasutils._control.checkpointing import forward_slots, next_checkpoint
from kerasutils._core.contents import Change
from kerasutils._core.masks import keep_mask
from kerasutils._trace import recording
from kerasutils._trace.effect import Region, exact_value, write_to
from kerasutils._trace.recording import is_repeatable
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.torch import internals
from kerasutils.backends.torch.internals import write_count
from kerasutils.backends.trace import tracing
from kerasutils.backends.types import Outcome

# From the number of a step and its state, to the next state and anything further.
IndexedStep = Callable[[int, Flat], Flat]
# All that a step hands on: its results, the effects so far, and the names that were bound anew.
_Carry = list[dict[Any, Any]]
_Edge = tuple  # A node of a graph, and the number of one of its tensors.

_DID_OTHERWISE = (
    "With `checkpoints`, the gradient runs steps of a loop again, and they did not do the same as "
    "before. Between the loop and the gradient, change no weight or tensor that the body reads. On "
    "an accelerator, the body may also need `torch.use_deterministic_algorithms(True)`."
)
_NESTED = (tuple, list, dict)

_waiting = weakref.WeakSet["_Replay"]()  # The loops that have ended, and whose graphs are alive.


@contextlib.contextmanager
def checkpointed_steps(
    step: IndexedStep, checkpoints: int, body: IndexedStep, slices: Flat
) -> Iterator[IndexedStep]:
    """Give a function to call in place of `step`, for each step of a loop in turn.

    `body` is `step` without the test of a `while`, which is not run again if it has no effect.
    `slices` are tensors that only some later step reads.
    """
    advance: IndexedStep | None = None
    with contextlib.ExitStack() as stack:

        def run(index: int, state: Flat) -> Flat:
            nonlocal advance
            if not index:  # It may build layers and settle dtypes, which no later run would do.
                return step(index, state)
            if advance is None:
                _clear_dead_cells()
                replay = _Replay(step, checkpoints, len(state))
                advance = stack.enter_context(replay.forward_pass(body, slices))
            return advance(index, state)

        # An enclosing checkpoint already decides what is kept. `torch.func`, the compiler and
        # forward mode, in which unpacking gives a view, cannot follow a cut.
        is_forward_mode = unpack_dual(x := torch.zeros(())).primal is not x
        is_transformed = is_forward_mode or internals.in_transform() or internals.is_compiling()
        yield step if is_transformed or is_repeatable.get() else run


@dataclasses.dataclass
class _Span:
    """The steps that one anchor stands for."""

    start: int
    captures: dict[_Edge, tuple[Tensor, int]]  # What they read, each with its write count.
    # For each backward pass, the gradients that have reached the cut before each step.
    gradients: dict[int, dict[int, tuple]] = dataclasses.field(default_factory=dict)


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: Flat, place: tuple[_Span, int, int]) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.place = place
        return anchor.detach(), *(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, _: None, *upstream: Tensor | None) -> tuple:
        span, index, checksum = ctx.place
        if any(x is not None for x in upstream):
            gradients = span.gradients.setdefault(internals.backward_pass(), {})
            _add(gradients, index, upstream, checksum)
        return None, None, None


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: "_Replay", span: _Span, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.replay, ctx.span, ctx.count = weakref.ref(replay), span, len(inputs)
        ctx.save_for_backward(anchor := torch.zeros((), device="cpu"))
        return anchor

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple:
        found = []
        if gradients := ctx.span.gradients.pop(internals.backward_pass(), None):
            (anchor,) = ctx.saved_tensors
            found = ctx.replay().reverse(ctx.span, anchor, gradients)
        return None, None, *found, *[None] * (ctx.count - len(found))


class _Lookup(TorchFunctionMode):
    """Notes the tensors that ops are given, since an edge of a graph does not lead to its own."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[Any, Tensor] = {}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        for x in _moving([{0: [args, kwargs]}]):
            # A tensor of `torch.func`, or a view that was made under `no_grad`, has no edge.
            with contextlib.suppress(AttributeError, AssertionError):
                self.tensors[_edge(x)] = x
        return function(*args, **(kwargs or {}))


class _Checkpoint(NamedTuple):
    index: int  # type: ignore[assignment]
    carry: _Carry
    checksum: int  # Of all the carries so far.
    generators: tuple
    objects: list[Change]


class _Replay:
    def __init__(self, step: IndexedStep, slots: int, count: int) -> None:
        self._step, self._slots, self._count = step, slots, count
        self._stack: list[_Checkpoint] = []
        self._variables: dict[int, Tensor] = {}  # What they held before the loop.
        self.names, self._here = Names(step), ops.zeros(())  # A tensor on the default device.
        self._objects, self._start = Objects(step), 0
        self._scopes, self._context = scopes_now(), contextvars.copy_context()
        kind = self._here.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextlib.contextmanager
    def forward_pass(self, body: IndexedStep, slices: Flat) -> Iterator[IndexedStep]:
        region, random = Region(may_not_run=False), torch.get_rng_state()
        captures = {_edge(x): x for x in slices if x.requires_grad}
        span, stride, checksum, is_looking = _Span(0, {}), 1, 0, True
        anchor = first = cut = torch.zeros((), device="cpu", requires_grad=True).clone()
        self._start = internals.creation_order(first.grad_fn)
        spare = self._slots - forward_slots(self._slots) or 1

        def advance(index: int, state: Flat) -> Flat:
            nonlocal span, stride, checksum, is_looking, anchor, cut
            with (lookup := _Lookup()) if is_looking else contextlib.nullcontext():
                carry, checksum = self._run(index, state, region, checksum)
            if index == 1:
                self._objects.note_changes()
            # A few steps fit in the spare slots. But a scan's outputs would keep them for good.
            has_outputs = any(isinstance(x, Tensor) for x in [*carry[0].values()][self._count :])
            if is_looking or has_outputs or index % spare == 0:
                new = _edges_read(_moving(carry), cut, captures) - captures.keys()
                if new or index == 1:
                    captures.update(_captured(new, lookup.tensors if is_looking else {}, first))
                    span = _Span(index + 1, {k: (x, write_count(x)) for k, x in captures.items()})
                    # The anchor holds this object as it holds what it saves, and no longer.
                    with saved_tensors_hooks(lambda x: (x.detach(), self), lambda pair: pair[0]):
                        inputs = *_moving(carry), *captures.values(), first
                        anchor = _Anchor.apply(self, span, *inputs)
                is_looking = bool(new)
                cut = self._cut(carry, anchor, (span, index + 1, checksum), region)
            if (index - 1) % stride == 0 and len(self._stack) == forward_slots(self._slots):
                self._stack, stride = self._stack[::2], 2 * stride
            if (index - 1) % stride == 0:
                self._store(index + 1, carry, checksum)
            return list(carry[0].values())

        with recording.RecordingScope(region, holds_writes=True), is_repeatable.holding(True):
            yield advance
        self._objects.note_changes()
        copies = (change for checkpoint in self._stack for change in checkpoint.objects)
        drop_graphs([*self._objects.first.values(), *copies], lambda x: _edge(x) in captures)
        # On an accelerator, the test may also have drawn from its generator.
        is_pure = not (region.held or self.names.changes()) and self._here.is_cpu
        if is_pure and torch.equal(random, torch.get_rng_state()):
            self._step = body
        # Later code may write to a seed or a counter. A copy of every weight would be too dear.
        for key, variable in region.read.items():
            is_small = write_to(variable) in region.held or len(variable.shape) < 2
            if is_small and not (value := exact_value(variable)).requires_grad:
                self._variables[key] = value.clone()
        _waiting.add(self)
        recording.apply(Outcome([], region.held))

    def _run(self, index: int, state: Flat, region: Region, checksum: int) -> tuple[_Carry, int]:
        torch.clear_autocast_cache()  # A cast weight is part of one step's graph.
        results = self._step(index, state[: self._count])
        carry: _Carry = [dict(enumerate(results)), dict(region.held), self.names.changes()]
        return carry, functools.reduce(_checksum, _tensors(carry), checksum)

    def _cut(self, carry: _Carry, anchor: Tensor, place: Any, region: Region) -> Tensor:
        """Have the next step start from a cut, and give an output of it that nothing else uses."""
        token, *tensors = _Cut.apply(anchor, moving := _moving(carry), place)
        carry[:] = _replaced(carry, moving, tensors)
        region.held.update(carry[1])
        for effect, value in carry[1].items():
            effect.resume(value, region, [])
        self.names.bind(carry[2])
        return token

    def _store(self, index: int, carry: _Carry, checksum: int) -> None:
        generators = torch.get_rng_state(), *get_device_states(self._here)
        objects = self._objects.now()
        drop_graphs(objects, lambda x: internals.creation_order(x.grad_fn) < self._start)
        self._stack.append(_Checkpoint(index, _copied(carry), checksum, generators, objects))

    def reverse(self, span: _Span, anchor: Tensor, gradients: dict[int, tuple]) -> list:
        """Give the gradients of the anchor's inputs, from those that have reached its cuts."""
        if any(write_count(x) != count for x, count in span.captures.values()):
            raise ValueError(_DID_OTHERWISE)
        totals, objects = dict[_Edge, Tensor | None](), self._objects.changed_since()
        if not (is_higher := torch.is_grad_enabled()):  # Only then must new cuts hang on it.
            anchor = anchor.detach().requires_grad_()
        while max(gradients) > span.start:
            recorded = self._context.copy().run(self._record, span, anchor, gradients, objects)
            index, checksum, cut, inputs, pairs = recorded
            outputs, upstream = [edge for edge, _ in pairs], [x for _, x in pairs]
            if not (read := _edges_read(outputs, cut, span.captures)) <= span.captures.keys():
                raise ValueError(_DID_OTHERWISE)
            captures = [span.captures[edge][0] for edge in read]
            with _stopping_at(captures, cut):
                # The graph is retained, since the pass may cross that between two captures.
                *found, _ = torch.autograd.grad(
                    [*outputs, cut],
                    [*inputs, *captures, cut],
                    [*upstream, None],
                    retain_graph=True,
                    create_graph=is_higher,
                    allow_unused=True,
                )
            _add(gradients, index, found[: len(inputs)], checksum)
            for edge, gradient in zip(read, found[len(inputs) :], strict=True):
                totals[edge] = _sum(totals.get(edge), gradient)
            del recorded, outputs, pairs  # The next steps need their memory.
        return [*gradients[span.start][0], *map(totals.get, span.captures)]

    def _record(
        self, span: _Span, anchor: Tensor, gradients: dict[int, tuple], objects: list[Change]
    ) -> tuple:
        """Run the last few steps that have a gradient again, and store checkpoints on the way.

        Give where they start, with the checksum, cut and edges there. Then give each of their
        `gradients`, which are used up, with the edge that it belongs to.
        """
        goal, pairs = max(gradients), list[tuple]()
        while self._stack[-1].index >= goal:
            self._stack.pop()
        index, carry, checksum, (random, devices, device_random), changes = self._stack[-1]
        with (
            self._scopes(),
            self._objects.restored(objects + changes),
            self.names.restored(),
            tracing(listeners=()),
            torch.enable_grad(),
            torch.autocast(*self._autocast),
            torch.random.fork_rng(devices, device_type=self._here.device.type),
            recording.RecordingScope(region := Region(may_not_run=False), holds_writes=True),
            is_repeatable.holding(True),
        ):
            torch.set_rng_state(random)
            set_device_states(devices, device_random, device_type=self._here.device.type)
            region.values |= {key: x.clone() for key, x in self._variables.items()}
            cut = self._cut(carry := _copied(carry), anchor, (span, index, checksum), region)
            while True:
                slots, count = self._slots - len(self._stack) + 1, span.start - index
                if goal - index > slots:
                    count = int(next_checkpoint(goal - index, slots))
                if count <= 0:
                    break
                for _ in range(count):
                    carry, checksum = self._run(index, [*carry[0].values()], region, checksum)
                    cut = self._cut(carry, anchor, (span, index := index + 1, checksum), region)
                if slots > 1:
                    self._store(index, carry, checksum)
            start = index, checksum, cut, list(map(get_gradient_edge, _moving(carry)))
            for number in range(index, goal):
                carry, checksum = self._run(number, [*carry[0].values()], region, checksum)
                upstream, expected = gradients.pop(number + 1, ((), checksum))
                if checksum != expected:
                    raise ValueError(_DID_OTHERWISE)
                found = zip(_moving(carry), upstream, strict=True) if upstream else ()
                pairs += [(get_gradient_edge(y), x) for y, x in found if x is not None]
        return *start, pairs


def _edge(x: Any) -> _Edge:
    return tuple(x[:2] if isinstance(x, GradientEdge) else get_gradient_edge(x)[:2])


def _edges_read(outputs: list, cut: Tensor, known: dict[_Edge, Any]) -> set[_Edge]:
    """Give the edges by which the graph since `cut` leads to anything older."""
    pending, seen, found = list(map(_edge, outputs)), {None, cut.grad_fn}, set()
    start = internals.creation_order(cut.grad_fn)
    while pending:
        if (node := (edge := pending.pop())[0]) in seen:
            continue
        if edge in known or hasattr(node, "variable") or internals.creation_order(node) < start:
            found.add(edge)
        else:
            seen.add(node)
            pending += node.next_functions
    return found


def _captured(edges: set[_Edge], known: dict[_Edge, Tensor], first: Tensor) -> dict[_Edge, Tensor]:
    """Find the tensors of `edges`. One that a step made, and left in some object, is no capture."""
    start = internals.creation_order(first.grad_fn)
    older = {k: known[k] for k in edges & known.keys() if internals.creation_order(k[0]) < start}
    return older | {k: k[0].variable for k in edges if hasattr(k[0], "variable")}


@contextlib.contextmanager
def _stopping_at(captures: Flat, cut: Tensor) -> Iterator[None]:
    """Let no gradient past these. If one is made from another, that path would count twice."""
    with internals.without_hooks(captures), contextlib.ExitStack() as stack:
        for node in {x.grad_fn for x in [*captures, cut]} - {None}:
            stack.enter_context(node.register_prehook(lambda upstream: (None,) * len(upstream)))
        yield


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _add(gradients: dict[int, tuple], index: int, new: Sequence, checksum: int) -> None:
    old = gradients[index][0] if index in gradients else [None] * len(new)
    gradients[index] = list(map(_sum, old, new)), checksum


def _tensors(carry: _Carry) -> Flat:
    found = {}
    for part in carry:
        for value in part.values():
            if isinstance(value, Tensor):
                found[id(value)] = value
            elif isinstance(value, _NESTED):
                found |= {id(x): x for x in keras.tree.flatten(value) if isinstance(x, Tensor)}
    return list(found.values())


def _moving(carry: _Carry) -> Flat:
    return [x for x in _tensors(carry) if x.requires_grad]


def _replaced(carry: _Carry, old: Flat, new: Flat) -> _Carry:
    others = {id(x): keep_mask(y, x) for x, y in zip(old, new, strict=True)}

    def replaced(x: Any) -> Any:
        if isinstance(x, _NESTED) and not others.keys().isdisjoint(map(id, keras.tree.flatten(x))):
            return keras.tree.map_structure(lambda leaf: others.get(id(leaf), leaf), x)
        return others.get(id(x), x)

    return [{key: replaced(x) for key, x in part.items()} for part in carry]


def _copied(carry: _Carry) -> _Carry:
    """Copy the tensors without their graph, since a step may change them in place."""

    def copy(x: Tensor) -> Tensor:
        y = x.detach().clone()
        # A copy that lay otherwise in memory could take a kernel that rounds otherwise.
        is_moved = x.layout == torch.strided and (x.storage_offset() or y.stride() != x.stride())
        return (x.detach() if is_moved else y).requires_grad_(x.requires_grad)

    return _replaced(carry, tensors := _tensors(carry), list(map(copy, tensors)))


def _checksum(earlier: int, x: Tensor) -> int:
    if x.layout != torch.strided:
        x = x.detach().sum()
    if not x.is_cpu or x.element_size() < 4:  # NumPy lacks some dtypes, and a transfer is slow.
        x = x.detach().flatten().contiguous().view(torch.uint8)
        x = x if x.is_cpu else x.cumsum(0).sum()
    return zlib.crc32(x.numpy(force=True).tobytes(), earlier)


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
