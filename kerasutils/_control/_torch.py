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
import itertools
import operator
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import keras
import torch
from keras import ops
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import get_device_states, set_device_states

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import scopes_now
from kerasutils._control.checkpointing import forward_slots, next_checkpoint
from kerasutils._core import contents
from kerasutils._core.heap import Named, held_as_values, held_by_code, package_of_value, walk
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
    "before. Between the loop and the gradient, change no weight or attribute that the body reads, "
    "and draw random numbers only with `keras.random` or torch. On an accelerator, the body may "
    "also need `torch.use_deterministic_algorithms(True)`."
)
_CANNOT_UNDO = (
    "With `checkpoints`, the gradient runs steps of a loop again, and they change `{}`, which "
    "cannot be put back. Do that outside the loop, or leave `checkpoints` out."
)
_UNBOUND = types.CellType()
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


class _Replay:
    def __init__(self, step: IndexedStep, slots: int, count: int) -> None:
        self._step, self._slots, self._count = step, slots, count
        self._stack: list[_Checkpoint] = []
        self._variables: dict[int, Tensor] = {}  # What they held before the loop.
        self.names, self._here = _Names(step), ops.zeros(())  # A tensor on the default device.
        self._objects = _Objects(step)
        self._scopes, self._context = scopes_now(), contextvars.copy_context()
        kind = self._here.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextlib.contextmanager
    def forward_pass(self, body: IndexedStep, slices: Flat) -> Iterator[IndexedStep]:
        region, random = Region(may_not_run=False), torch.get_rng_state()
        captures = {_edge(x): x for x in slices if x.requires_grad}
        span, stride, checksum, is_looking = _Span(0, {}), 1, 0, True
        anchor = first = cut = torch.zeros((), device="cpu", requires_grad=True).clone()
        spare = self._slots - forward_slots(self._slots) or 1

        def advance(index: int, state: Flat) -> Flat:
            nonlocal span, stride, checksum, is_looking, anchor, cut
            with (lookup := _Lookup()) if is_looking else contextlib.nullcontext():
                carry, checksum = self._run(index, state, region, checksum)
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
        self._objects.settle()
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
        self._stack.append(_Checkpoint(index, _copied(carry), checksum, generators))

    def reverse(self, span: _Span, anchor: Tensor, gradients: dict[int, tuple]) -> list:
        """Give the gradients of the anchor's inputs, from those that have reached its cuts."""
        if any(write_count(x) != count for x, count in span.captures.values()):
            raise ValueError(_DID_OTHERWISE)
        totals: dict[_Edge, Tensor | None] = {}
        if not (is_higher := torch.is_grad_enabled()):  # Only then must new cuts hang on it.
            anchor = anchor.detach().requires_grad_()
        while max(gradients) > span.start:
            recorded = self._context.copy().run(self._record, span, anchor, gradients)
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

    def _record(self, span: _Span, anchor: Tensor, gradients: dict[int, tuple]) -> tuple:
        """Run the last few steps that have a gradient again, and store checkpoints on the way.

        Give where they start, with the checksum, cut and edges there. Then give each of their
        `gradients`, which are used up, with the edge that it belongs to.
        """
        goal, pairs = max(gradients), list[tuple]()
        while self._stack[-1].index >= goal:
            self._stack.pop()
        index, carry, checksum, (random, devices, device_random) = self._stack[-1]
        with (
            self._scopes(),
            self._objects.left_alone(),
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


class _Objects:
    """What the steps change in Python's objects, which a step that is run again must not."""

    def __init__(self, step: Callable) -> None:
        self._step = step
        functions = (x for _, x in walk([("", step)], held_as_values) if callable(x))
        users = (name for name in map(package_of_value, functions) if not is_library(name))
        self._package = next(users, "")
        self._found = self._reach()
        self._changed = contents.snapshot(self._found, self._package)
        self._writes = {id(x): write_count(x) for x in self._plain_tensors()}

    def _reach(self) -> list[Named]:
        def held_by(name: str, x: Any) -> list[Named]:
            if isinstance(x, types.FunctionType) and package_of_value(x) == "kerasutils":
                return held_as_values(name, x)
            inner = [(name, x.layers)] if isinstance(x, keras.Model) else []
            return (
                [] if contents.is_for_logging(x) else held_by_code(self._package, name, x) + inner
            )

        return list(walk([("", self._step)], held_by))

    def _plain_tensors(self) -> Flat:
        tensors = (x for _, x in self._found if isinstance(x, Tensor))
        return [x for x in tensors if not (x.requires_grad or x.is_inference())]

    def settle(self) -> None:
        """After the last step, keep to the objects that the steps have changed or made."""
        changed = {id(x.target): x for x in self._changed if x.changed_keys()}
        old, self._found = dict.fromkeys(id(x) for _, x in self._found), self._reach()
        new = contents.snapshot((x for x in self._found if id(x[1]) not in old), "")
        self._changed = [x._replace(before=None) for x in (*changed.values(), *new)]
        self._hidden = [x.name for x in changed.values() if contents.is_opaque(x.target)]
        self._written = [
            x for x in self._plain_tensors() if write_count(x) != self._writes.get(id(x), 0)
        ]
        self._found = [x for x in self._found if isinstance(x[1], torch.nn.Module)]

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        if self._hidden:
            raise ValueError(_CANNOT_UNDO.format(self._hidden[0]))
        thread, seen = threading.current_thread(), set[torch.nn.Module]()

        def copy_buffers(called: torch.nn.Module, _: Any = None) -> None:
            """Batch normalization writes to its own, and leaves no sign of it."""
            is_new = called not in seen and threading.current_thread() is thread
            for module in set(called.modules()) - seen if is_new else ():
                seen.add(module)
                for name, x in list(module.named_buffers(recurse=False)):
                    stack.callback(setattr, module, name, x)
                    setattr(module, name, x.clone())

        now = [x._replace(before=contents.contents_of(x.target)) for x in self._changed]
        with contents.undone(now), contextlib.ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(copy_buffers))
            for _, module in self._found:  # The body may also write to these itself.
                copy_buffers(module)
            for x in self._written:
                stack.callback(x.data.copy_, x.clone())
            yield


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


class _Names:
    """The variables that a function reads from enclosing scopes.

    By the time of the backward pass they may be bound anew, as `x` is by
    `x = smart_while(test, lambda state: state * x, x)`.
    """

    def __init__(self, function: Callable) -> None:
        self.cells, self._globals = list[types.CellType](), list[tuple[MutableMapping, str]]()
        for _, x in walk([("", function)], held_as_values):
            if isinstance(x, types.FunctionType):
                self.cells += [cell for cell in x.__closure__ or () if cell != _UNBOUND]
                names = x.__globals__.keys() & x.__code__.co_names
                self._globals += [(x.__globals__, name) for name in names]
        self._first = self._read()
        # A counter may be changed in place. One that has a gradient just stays in the graph.
        tensors = ((i, x) for i, x in enumerate(self._first) if isinstance(x, Tensor))
        self._counters = {i: write_count(x) for i, x in tensors if not x.is_inference()}

    def _read(self) -> list[Any]:
        cells = [cell.cell_contents if cell != _UNBOUND else None for cell in self.cells]
        return cells + [scope.get(name) for scope, name in self._globals]

    def changes(self) -> dict[int, Any]:
        now = self._read()
        changed = list(map(operator.is_not, now, self._first))
        for i, count in self._counters.items():
            changed[i] = changed[i] or not (now[i].requires_grad or write_count(now[i]) == count)
        return dict(itertools.compress(enumerate(now), changed))

    def bind(self, values: dict[int, Any]) -> None:
        for position, value in values.items():
            if position < len(self.cells):
                self.cells[position].cell_contents = value
            else:
                scope, name = self._globals[position - len(self.cells)]
                scope[name] = value

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now = self._read()
        self.bind(dict(enumerate(self._first)))
        try:
            yield
        finally:
            self.bind(dict(enumerate(now)))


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
