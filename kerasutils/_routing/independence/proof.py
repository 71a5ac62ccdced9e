"""The proof that a routed branch treats its rows independently.

The branch is traced twice, on two rows and on many. The two programs must be the same, apart from
one axis of some values, whose size is a multiple of the number of rows: their row axis. Each op on
the way to the result must be known to pass that axis through, as it does a batch axis. A sharding
propagation, such as GSPMD's (Xu et al., 2021), follows an axis through a program in the same way.
`watching.py` sees to it that the branch's Python would leave that program at any other count.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import backend_ops
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._core.arguments import as_dtype
from kerasutils._indexing import selection
from kerasutils._indexing.entries import Picked
from kerasutils._routing.independence.watching import (
    NotIndependent,
    Watch,
    check_python,
    current_watch,
    mixing,
)
from kerasutils._trace.python_paths import following
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Step, zero_slice
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Size, Tensor


class Kind(enum.Enum):
    """What an op is known to do with an axis that is in its result, and not in `Op.along`."""

    UNKNOWN = enum.auto()
    BATCHED = enum.auto()  # It treats each position on that axis alike, and by itself.
    BROADCAST = enum.auto()  # The same, and it may add such an axis, of copies.
    RANDOM = enum.auto()  # The same, but of draws, which a seed among its inputs decides.
    EXTREME = enum.auto()  # The same, and it is a reduction that repeated entries leave alone.
    RESHAPE = enum.auto()  # It keeps all the entries in their order.


class Op(NamedTuple):
    name: str
    kind: Kind
    inputs: Sequence["Value"]  # Without those that only say what shape the result has.
    along: Sequence[Any] = ()  # The sizes of the axes that it works along, as a running sum does.
    options: Any = None  # Whatever else decides its result.
    conditions: Sequence["Value"] = ()  # What decides whether, or how often, it runs.
    gradients: Sequence["Value"] = ()  # What its custom gradient gives, for each input.


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor of a program in which all calls, branches and loop bodies are inlined."""

    shape: tuple
    op: Op | None = None
    position: int | None = None  # Among the results of `op`, or else among the arguments.
    constant: np.ndarray | None = None
    captured: Any = None  # The tensor from outside that it is.


class Reader:
    def trace(self, function: Step, examples: Flat, rows: int) -> list[Value]:
        """Trace `function` on `rows` rows like those of `examples`, outside the current program."""
        raise NotImplementedError

    def most_rows(self, count: Size, longest_slice: int) -> int:
        """Give a number of rows beyond which nothing new happens, when there may be `count`."""
        return count if type(count) is int else max(longest_slice + 1, 2**14)


def kinds(**names: str) -> dict[str, Kind]:
    """Make a table of ops from their names, which are separated by spaces, for each kind."""
    return {name: Kind[kind.upper()] for kind, listed in names.items() for name in listed.split()}


def merged(name: str, values: Sequence[Value], conditions: Sequence[Value] = ()) -> Value:
    """Make the result of a conditional or a loop, which is one of `values`."""
    return Value(values[0].shape, Op(name, Kind.BATCHED, values, conditions=conditions))


def with_gradients(x: Value, gradients: Sequence[Value]) -> Value:
    return Value(x.shape, Op("custom_gradient", Kind.BATCHED, [x], gradients=gradients))


def inlined_loop(
    name: str, first: Sequence[Value], step: Callable[[list[Value]], list[Value]]
) -> list[Value]:
    """Give a loop's last state and further results, as `step` does for one step.

    One step stands for all, since each gets a state of the same shapes.
    """
    results = step([merged(name, [x]) for x in first])  # No longer constants.
    return [merged(name, [y, *first[i : i + 1]], results) for i, y in enumerate(results)]


def partly_covered(shape: tuple, window: Sequence[Any]) -> list[Any]:
    """Give `Op.along` for an op that reads or writes a window of a tensor."""
    return [n if n != width else 0 for n, width in zip(shape, window, strict=True)]


def tiled_sizes(shape: tuple, result: tuple) -> list[Any]:
    """Give `Op.along` for an op that repeats a tensor. Only an axis of one entry is broadcast."""
    return [b if a not in (1, b) else 0 for a, b in zip(shape[::-1], result[::-1], strict=False)]


def summed_sizes(equation: str, shapes: Sequence[tuple]) -> list[Any]:
    """Give `Op.along` for an `einsum`."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    kept = result if arrow else [c for c in operands if c == "." or operands.count(c) == 1]
    along: list[Any] = []
    for labels, shape in zip(operands.split(","), shapes, strict=True):
        labels = labels.replace("...", "." * (len(shape) - len(labels) + 3))
        along += [n for label, n in zip(labels, shape, strict=True) if label not in kept]
    return along


def is_range(x: Value, length: Any, moves: str) -> bool:
    """Whether `x` is `arange(length)`, so that as an index it has each position look up its own.

    It may have passed through the ops that `moves` names, which cast it or add axes.
    """

    def squeezed(x: Value) -> list[Any]:
        return [n for n in x.shape if n != 1]

    while (op := x.op) and op.name in moves.split() and not any(op.along):
        if op.kind is not Kind.BROADCAST and squeezed(x) != squeezed(op.inputs[0]):
            return False
        x = op.inputs[0]
    if x.constant is None or squeezed(x) != [length]:
        return False
    return np.array_equal(x.constant.ravel(), np.arange(length))


def at_indices(
    x: Value, columns: Sequence[Value], updates: Sequence[Value], moves: str
) -> tuple[list[Value], Sequence[Any]]:
    """Give the inputs and `Op.along` of a read or a write, with an index for each leading axis."""
    pairs = zip(columns, x.shape, strict=False)
    looked_up = [(column, n) for column, n in pairs if not is_range(column, n, moves)]
    return [x, *updates, *(column for column, _ in looked_up)], [n for _, n in looked_up]


Pair = tuple[Value, Value]  # One value in both traces.


def _unknown(op_name: str) -> NotIndependent:
    return NotIndependent(f"uses the op `{op_name}`, which is not known to keep rows apart")


class _RowAxis(NamedTuple):
    """A reshape may merge the rows with other axes, so this one stands for (outer, rows, inner)."""

    axis: int
    multiple: Any  # outer * inner
    outer: Any = None  # None if any would do, as for an axis of copies.


def prove(trace: Callable[[int], list[Value]], most_rows: Callable[[int], int]) -> bool:
    """Raise `NotIndependent` unless each result of `trace(count)` follows from each row by itself.

    `most_rows` gives the larger count, from the furthest bound of a slice in the branch. Give
    whether the branch needs all its rows at once, for what is let through though chunks would
    change it: a maximum or the like over the rows, a draw that they share, or a fixed seed.
    """
    with wrapped(_stand_ins()):
        with current_watch.holding(watch := Watch()), following() as path:
            few = trace(2)
        # One count is even and one odd, and any threshold that the rows can pass lies between them.
        count = watch.count_apart(most_rows(watch.longest_slice))
        try:
            with current_watch.holding(Watch(count)):
                many = trace(count)
        except Exception as error:
            raise NotIndependent(f"takes 2 rows but fails on {count:,}, with {error!r}") from error
        needs_all = _follow_rows(list(zip(few, many, strict=False)), (2, count))
        if path.may_fork:
            check_python(trace)
    return needs_all


def _follow_rows(results: list[Pair], counts: tuple[int, int]) -> bool:
    axes: dict[Pair, _RowAxis | None] = {}
    needs_all, varying = False, set[Pair]()  # Those that follow from the arguments.
    for pair, name in _in_order(results):
        own, op = _row_axis(pair, counts, name), _common_op(pair)
        if op is None:
            axes[pair] = _of_leaf(pair, own, name)
            varying.update([pair] if own and pair[0].position is not None else [])
            continue
        operands, split = _operands(pair), len(op.inputs)
        inputs = {x: found for x in operands[:split] if (found := axes[x])}
        varying.update([] if varying.isdisjoint(operands) else [pair])
        # Each chunk has a seed of its own if, and only if, that comes from a generator.
        needs_all |= op.kind is Kind.RANDOM and bool(own) != (pair in varying)
        if inputs and not own and op.kind is Kind.EXTREME and not pair[0].position:
            needs_all = True
        elif inputs or own:
            own = _passed_on(pair, op, inputs, own)
            if own.outer is None:  # Copies are laid out as the rows that they are tied to.
                tied = (axes[x] for x in operands[split:])
                own = next((own._replace(outer=x.outer) for x in tied if x and x[1] == own[1]), own)
        axes[pair] = own
    for pair in results:
        if (axes[pair] or ())[:2] != (0, 1):
            raise mixing(pair[0].op.name if pair[0].op else "return")
    return needs_all


def _in_order(results: list[Pair]) -> Iterator[tuple[Pair, str]]:
    """Give each value behind `results` after its operands, with the op to blame for a fault."""
    pending, seen = [(pair, "return", False) for pair in results], set()
    while pending:
        pair, name, is_ready = pending.pop()
        if is_ready:
            yield pair, name
        elif pair not in seen:
            seen.add(pair)
            name = op.name if (op := _common_op(pair)) else name
            pending += [(pair, name, True), *((x, name, False) for x in _operands(pair) if op)]


def _operands(pair: Pair) -> list[Pair]:
    few, many = ([*x.op.inputs, *x.op.conditions] if x.op else [] for x in pair)
    gradients = zip(*(x.op.gradients if x.op else () for x in pair), strict=False)
    # That of a weight is a sum over the rows, which the chunks add up.
    return [*zip(few, many, strict=False), *((a, b) for a, b in gradients if a.shape != b.shape)]


def _common_op(pair: Pair) -> Op | None:
    """Give the op that computes a value in both traces, or None for a constant or an input."""
    few, many = (x.op for x in pair)
    if few is None or many is None or all(x.constant is not None for x in pair):
        return None
    a, b = ((op.name, op.options, len(op.inputs), len(op.conditions)) for op in (few, many))
    if a != b or pair[0].position != pair[1].position:
        raise _unknown(few.name) if few.kind is many.kind is Kind.UNKNOWN else mixing(many.name)
    return few


def _row_axis(pair: Pair, counts: tuple[int, int], name: str) -> _RowAxis | None:
    few, many = (x.shape for x in pair)
    if few == many:
        return None
    changed = [i for i, (a, b) in enumerate(zip(few, many, strict=False)) if a != b]
    if len(few) != len(many) or len(changed) > 1:
        raise mixing(name)
    if few[axis := changed[0]] * counts[1] != many[axis] * counts[0]:
        raise mixing(name)
    return _RowAxis(axis, few[axis] // counts[0])


def _of_leaf(pair: Pair, own: _RowAxis | None, name: str) -> _RowAxis | None:
    """Let through an argument, and a constant that is the same for each row and each count."""
    few, many = pair
    if few.op is many.op is None and few.position is not None and few.position == many.position:
        return own
    if few.captured is not None and few.captured is many.captured:
        return None
    if few.constant is None or many.constant is None:
        raise mixing(name)
    row = _entries(few.constant).take([0], own.axis) if own else _entries(few.constant)
    for x in map(_entries, (few.constant, many.constant)):
        if not np.all((x == row) | ((x != x) & (row != row))):  # NaN matches NaN.
            raise mixing(name)
    return own


def _entries(array: np.ndarray) -> np.ndarray:
    """Keep one entry along each axis that `array` is only broadcast along."""
    return np.asarray(array[tuple(slice(None if stride else 1) for stride in array.strides)])


def _passed_on(pair: Pair, op: Op, inputs: dict[Pair, _RowAxis], own: _RowAxis | None) -> _RowAxis:
    """Give the row axis of a result of `op`, from those of its inputs."""
    if op.kind is Kind.UNKNOWN:
        raise _unknown(op.name)
    few, many = (list(x.op.along) for x in pair if x.op)
    # With no rows among its inputs, any other op gives something like the first rows of a table.
    if not own or few != many or not (inputs or op.kind in (Kind.BROADCAST, Kind.RANDOM)):
        raise mixing(op.name)
    if op.kind is Kind.RESHAPE:
        (x, _), old = next(iter(inputs.items()))
        cycles = math.prod(x.shape[: old.axis]) * (old.outer or 1)
        outer, rest = divmod(cycles, math.prod(pair[0].shape[: own.axis]) or 1)
        if len(inputs) > 1 or rest != 0 or own.multiple % (outer or 1) != 0:
            raise mixing(op.name)
        return own._replace(outer=outer)
    outers = {found.outer for found in inputs.values()} - {None}
    if len(outers) > 1 or any(found.multiple != own.multiple for found in inputs.values()):
        raise mixing(op.name)
    return own._replace(outer=next(iter(outers), None))


def _map_of_one_slice(function: Callable, xs: Any) -> Any:
    """Stand in for a map, which is a loop on most backends. It does the same to each slice."""
    kernels, tensors = backend.ops, list(map(keras.ops.convert_to_tensor, keras.tree.flatten(xs)))

    def tied(x: Tensor, sources: Flat) -> Tensor:
        return backend.control.together([x, *sources])[0]

    def stacked(y: Tensor) -> Tensor:
        return tied(
            kernels.broadcast(y, [kernels.shape(tensors[0])[0], *kernels.shape(y)]), tensors
        )

    slices = [tied(zero_slice(x), [x]) for x in tensors]
    return keras.tree.map_structure(stacked, function(keras.tree.pack_sequence_as(xs, slices)))


def _keeping_ranges(by_integers: Callable) -> Callable:
    """Have `at` skip the wrapping of what may be `arange(rows)`, which would disguise it."""

    def picked(index: Any, size: Size, axis: int) -> Picked:
        may_be_range = not axis and keras.ops.is_tensor(index) and index.shape[:1] == (size,)
        if may_be_range and current_watch.get():
            return Picked(as_dtype(index, "int32"))
        return by_integers(index, size, axis)

    return picked


_some_rows = Slot[Tensor](None)


def with_varying_seeds(function: Step) -> Step:
    """Have each seed from a generator seem to follow from the rows, as it does from their chunk."""

    def run(rows: Flat) -> Flat:
        with _some_rows.holding(rows[0]):
            return function(rows)

    return run


def _tied_to_rows(next_seed: Callable) -> Callable:
    def tied(*args: Any, **kwargs: Any) -> Tensor:
        seed, rows = next_seed(*args, **kwargs), _some_rows.get()
        return seed if rows is None else backend.control.together([seed, rows])[0]

    return tied


def _flip_each_image(layer: keras.Layer, images: Any, *args: Any, **kwargs: Any) -> Any:
    return keras.ops.flip(keras.ops.cast(images, layer.compute_dtype), (-3, -2, -1))


# These layers treat each image by itself, but on some backend through a Python loop over the batch,
# or an index into the flattened batch. In the proof, an op that mixes within an image stands in.
_IMAGE_LAYERS = """
    ContrastLimitedAdaptiveHistogramEqualization RandomElasticTransform RandomPerspective
    RandomRotation RandomShear RandomTranslation RandomZoom
"""


def _stand_ins() -> Iterator[Wrapping]:
    def in_proof(stand_in: Callable) -> Callable:  # Other threads go on calling the real one.
        return lambda real: lambda *a, **k: (stand_in if current_watch.get() else real)(*a, **k)

    yield Wrapping(keras.random.SeedGenerator, "next", _tied_to_rows)
    yield Wrapping(selection, "by_integers", _keeping_ranges)
    # Of repeated positions the last one wins, which `at` finds by numbering them across the rows.
    yield Wrapping(selection, "_may_repeat", in_proof(lambda arrays: False))
    for name in ("map", "vectorized_map"):
        yield Wrapping(backend_ops("core"), name, in_proof(_map_of_one_slice))
    for name in filter(functools.partial(hasattr, keras.layers), _IMAGE_LAYERS.split()):
        yield Wrapping(getattr(keras.layers, name), "transform_images", in_proof(_flip_each_image))
