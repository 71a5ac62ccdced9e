"""Functions that are traced once and run again, and the gradients that are made of them.

A backward pass that runs a branch again must see what the forward pass saw, and must change
nothing. So while a program is traced, each Keras variable is read once, outside it, and its writes
leave it as outputs.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Step, floats, is_float, stopped, with_tangents
from kerasutils.backends.tensorflow import internals
from kerasutils.backends.tensorflow.graph_internals import variable_dtype
from kerasutils.backends.tensorflow.internals import has_tangents, refuse_tangents, tapes_watching
from kerasutils.backends.trace import Purpose, Slot, current_target, current_trace
from kerasutils.backends.types import Tensor

_READS_NO_DATA = ("Const", "Shape", "ShapeN", "Size", "Rank")
# The stateful ops that do no harm when they run twice. The bodies of the last four count too.
_REPEATABLE = {"Assert", "CheckNumerics", "CheckNumericsV2", "StatelessRandomGetAlg"}
_REPEATABLE |= {"If", "Case", "While", "StatefulPartitionedCall"}
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_CHANGED = (
    "The gradient of a loop runs its steps again, but a variable that they read through a "
    "`tf.function`, `keras.remat` or a custom gradient has been assigned since. Pass it to that "
    "function as an argument."
)
_LOST_GRADIENT = (
    "`tf.vectorized_map` drops custom gradients, and this loop, conditional or route of kerasutils "
    "has one. Take the gradient inside the mapped function, use `tf.map_fn`, or give `jacobian` "
    "the option `experimental_use_pfor=False`."
)
CANNOT_VECTORIZE = (
    "TensorFlow cannot compile a loop or a route with XLA inside `vectorized_map`, nor "
    "differentiate one there. Use `keras.ops.map`, or loop on the whole batch."
)


class _Outside(NamedTuple):
    """The way back to the code around the outermost program being traced, and the reads there."""

    resume: Callable[[], contextlib.AbstractContextManager]
    reads: dict[int, Tensor]
    graphs: list[Any]  # Those of that code and of the programs, which may capture the reads.
    unrecorded: list[tf.Variable]  # Read while the tapes were paused, as `keras.remat` has them.


_outside = Slot[_Outside | None](None)
_is_deriving = Slot(False)  # Whether the gradient being taken is one of ours, and not a tape's.


def _own_outside() -> _Outside | None:
    """Give None in a user's `tf.function` too, whose trace would keep a read for good."""
    graph, outside = tf.compat.v1.get_default_graph(), _outside.get()
    while outside and graph not in outside.graphs and internals.is_branch_or_step(graph):
        graph = graph.outer_graph
    return outside if outside and graph in outside.graphs else None


def in_program() -> bool:
    return _own_outside() is not None


def read_outside(variable: tf.Variable) -> Tensor | None:
    """Read `variable` before the program being traced starts; give None if there is none."""
    if (outside := _own_outside()) is None:
        return None
    if id(variable) not in outside.reads:
        with outside.resume():
            outside.reads[id(variable)] = tf.convert_to_tensor(variable)
        outside.unrecorded.extend([] if internals.is_tape_recording() else floats([variable]))
    return outside.reads[id(variable)]


@contextlib.contextmanager
def sharing_reads() -> Iterator[_Outside]:
    """Let the programs traced in this context share one read of each variable."""
    graph = tf.compat.v1.get_default_graph()
    resume = internals.eager_mode if tf.executing_eagerly() else graph.as_default
    with _outside.holding(outside := _own_outside() or _Outside(resume, {}, [graph], [])):
        yield outside


@contextlib.contextmanager
def explaining_cross_replica_ops() -> Iterator[None]:
    """Reword the error that TensorFlow gives for such an op inside control flow."""
    try:
        yield
    except RuntimeError as error:
        if "`merge_call` called while defining a new graph" not in str(error):
            raise
        raise ValueError(
            "A run-time branch holds a cross-replica op, such as a synchronized "
            "BatchNormalization. A replica that took the other branch would never join it. Move "
            "the op out of the branch, or pass `synchronized=False`."
        ) from error


class Subgraph:
    """The ops of `graph` from `inputs` to `outputs`, which are copied to wherever it runs.

    A call would be simpler. But the gradient of a call takes sizes from the forward call, so XLA
    makes all of that call's inputs compile-time constants, and compiles anew at every step.

    A custom gradient is tied to the tensors that it was made on, and does not follow a copy. So
    every derivative is added to `graph` itself, and is another subgraph of it.
    """

    def __init__(self, graph: Any, inputs: Flat, outputs: Flat) -> None:
        self.graph, self.inputs, self.outputs = graph, inputs, outputs

    def __call__(self, *inputs: Iterable[Tensor]) -> Flat:
        return self._copy(self.outputs, zip(self.inputs, itertools.chain(*inputs), strict=True))

    @functools.cached_property
    def _derivative(self) -> tuple["Subgraph", set[int]]:
        sources = floats(self.inputs)
        with self.graph.as_default():
            weights = _placeholders(floats(self.outputs))
            found = _gradients(floats(self.outputs), sources, weights)
            gradients = list(map(_dense, found, sources))
        return Subgraph(self.graph, self.inputs + weights, gradients), _present(found)

    @property
    def pull_back(self) -> "Subgraph":
        return self._derivative[0]

    def restricted_to(self, outputs: set[int]) -> tuple["Subgraph", set[int]]:
        with self.graph.as_default():
            restricted = Subgraph(self.graph, self.inputs, stopped(self.outputs, outputs))
        return restricted, restricted._derivative[1]

    def push_forward(self, inputs: set[int]) -> tuple["Subgraph", set[int]]:
        xs, ys = floats(self.inputs), floats(self.outputs)
        with self.graph.as_default():
            # The gradients are linear in the weights, so their own gradient is the transpose.
            weights, tangents = [tf.identity(tf.zeros_like(y)) for y in ys], _placeholders(xs)
            gradients = _gradients(ys, [xs[i] for i in inputs], weights)
            found = _gradients(gradients, weights, [tangents[i] for i in inputs])
            outputs = with_tangents(self.outputs, map(_dense, found, ys))
        return Subgraph(self.graph, with_tangents(self.inputs, tangents), outputs), _present(found)

    def gradients(self, inputs: Flat, outputs: Flat, upstream: Flat) -> Flat:
        known = zip(map(_behind_identities, floats(self.outputs)), floats(outputs), strict=False)
        given = zip(self.pull_back.inputs, inputs + upstream, strict=True)
        return self._copy(self.pull_back.outputs, [*known, *given])

    def _copy(self, outputs: Flat, given: Iterable[tuple[Tensor, Tensor]]) -> Flat:
        """Add the ops that compute `outputs` to the current graph."""
        graph = tf.compat.v1.get_default_graph()
        internals.share_functions(self.graph, graph)
        tensors = {inner.name: outer for outer, inner in self.graph.captures}
        tensors |= {inner.name: value for inner, value in given}
        copies: dict[tf.Operation, tf.Operation] = {}
        pending = [y.op for y in outputs if y.name not in tensors]
        replaced = {name.partition(":")[0] for name in tensors}
        is_real = current_trace().purpose is not Purpose.SHAPES
        keeps_assertions = is_real and internals.xla_context() is None
        while pending:
            op = pending[-1]
            before = [x for x in op.control_inputs if keeps_assertions and x.name not in replaced]
            missing = [x.op for x in op.inputs if x.name not in tensors]
            if op in copies:
                pending.pop()
            elif missing := missing + [x for x in before if x not in copies]:
                pending += missing
            else:
                inputs, dtypes = [tensors[x.name] for x in op.inputs], [y.dtype for y in op.outputs]
                attrs = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
                with graph.control_dependencies([copies[x] for x in before]):
                    copies[op] = graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attrs)
                for old, new in zip(op.outputs, copies[op].outputs, strict=True):
                    new.set_shape(old.shape)
                    tensors[old.name] = new
        return [tensors[y.name] for y in outputs]


class Program(Subgraph):
    """A traced function. A caller may add to its graph and its outputs, before the first use."""

    def __init__(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec] = ()) -> None:
        def call(*arguments: Tensor) -> Any:
            outside.graphs.append(tf.compat.v1.get_default_graph())
            return function(*arguments)

        traced = tf.function(call, autograph=False)
        with sharing_reads() as outside, explaining_cross_replica_ops():
            self._concrete = traced.get_concrete_function(*specs)
        while outside.unrecorded and internals.is_tape_recording():
            with outside.resume():
                internals.record_read(x := outside.unrecorded.pop(), outside.reads[id(x)])
        self.graph = self._concrete.graph
        self._arguments, self.outputs = self.graph.inputs[: len(specs)], list(self.graph.outputs)

    @functools.cached_property
    def captures(self) -> Flat:
        """The tensors from outside that the function reads."""
        return list(self.graph.external_captures)

    @functools.cached_property
    def inputs(self) -> Flat:  # type: ignore[override]
        return [*self._arguments, *self.graph.internal_captures[: len(self.captures)]]

    @property
    def is_repeatable(self) -> bool:
        """Whether it keeps clear of TensorFlow's own variables, and of any other state."""
        return not _handles(self.graph.external_captures) and self._has_no_state_but(set())

    def _has_no_state_but(self, kinds: set[str]) -> bool:
        others = self.kinds - _REPEATABLE - kinds
        return not any(self.graph.op_def_for_type(x).is_stateful for x in others)

    def admit_variables(self) -> bool:
        """Make it repeatable if it only reads variables by itself, as in a `tf.function`.

        Each gets a further input that no op reads, and whose gradient is that of the variable.
        """
        handles = {id(x) for x in _handles(self.graph.external_captures)}
        if tf.distribute.has_strategy() or not self._has_no_state_but(_READS):
            return False
        variables = [x for x in self.graph.variables if id(x.handle) in handles]
        with sharing_reads() as outside, outside.resume():
            reads = {x.handle.ref(): tf.convert_to_tensor(x) for x in floats(variables)}
        capture = self.graph.capture
        self.graph.kerasutils_handles = {
            capture(read).name: capture(handle.deref()) for handle, read in reads.items()
        }
        return len(variables) == len(handles)

    @property
    def has_native_gradient(self) -> bool:
        """Whether XLA can compile TensorFlow's own gradient of a conditional around a copy."""
        # `IdentityN` marks a custom gradient, which is tied to the tensors of this very graph.
        if any(kind.endswith(("If", "Case", "While", "IdentityN")) for kind in self.kinds):
            return False
        operations = self.graph.get_operations()
        # XLA needs an axis or a size as a constant. A computed one reaches the gradient as data.
        read = [x for op in operations if floats(op.inputs) for x in op.inputs if not is_float(x)]
        if any(x.dtype.is_integer and x.op.type != "Const" and follows_from_sizes(x) for x in read):
            return False
        return all(x.shape.is_fully_defined() for op in operations for x in op.outputs)

    @functools.cached_property
    def kinds(self) -> set[str]:
        return op_types(self.graph)


def follows_from_sizes(pred: Tensor, without_op: str = "") -> bool:
    """Whether `pred` is computed from nothing but constants and sizes, and not by that op."""
    pending, seen = [pred], set()
    while pending:
        x = pending.pop()
        if not tf.is_symbolic_tensor(x) or x.op in seen or x.op.type in _READS_NO_DATA:
            continue
        seen.add(x.op)
        if x.op.type in (without_op, "StatelessWhile"):  # XLA folds no loop.
            return False
        if x.op.type == "Placeholder":
            sources = [outer for outer, inner in x.graph.captures if inner is x]
            if not sources or x.dtype == tf.resource:
                return False
            pending += sources
        elif x.op.op_def.is_stateful or any(y.dtype.is_floating for y in x.op.inputs):
            return False
        else:
            pending += x.op.inputs
    return True


def is_random(op_type: str) -> bool:
    return "Random" in op_type or op_type.endswith(("TruncatedNormal", "Multinomial"))


def op_types(graph: tf.Graph) -> set[str]:
    """Name every kind of op in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(f.node_def for f in definition.library.function)]
    return {node.op for body in bodies for node in body}


def _handles(tensors: Iterable[Tensor]) -> Flat:
    return [x for x in tensors if x.dtype == tf.resource]


def _placeholders(tensors: Flat) -> Flat:
    return [tf.compat.v1.placeholder(x.dtype, x.shape) for x in tensors]


def _gradients(targets: Flat, sources: Flat, weights: Flat) -> list[Any]:
    """Give None for a source that is not reached, and leave out a target that is None."""
    pairs = [pair for pair in zip(targets, weights, strict=True) if pair[0] is not None]
    if not (pairs and sources):
        return [None] * len(sources)
    handles = getattr(sources[0].graph, "kerasutils_handles", {})
    sources = [handles.get(x.name, x) for x in sources]
    overrides = {"XlaDynamicUpdateSlice": "KerasutilsUpdateSlice"}
    with _is_deriving.holding(True), sources[0].graph.gradient_override_map(overrides):
        targets = [tf.convert_to_tensor(y) for y, _ in pairs]
        return tf.gradients(targets, sources, [weight for _, weight in pairs])


@tf.RegisterGradient("KerasutilsUpdateSlice")
def _update_slice_gradient(op: tf.Operation, upstream: Tensor) -> tuple:
    """Under XLA this op is the gradient of a slice, and TensorFlow gives it none of its own."""
    (_, update, start), upstream = op.inputs, tf.convert_to_tensor(upstream)
    rest = internals.update_block(upstream, start, tf.zeros_like(update))
    return rest, tf.slice(upstream, start, tf.shape(update, start.dtype)), None


def _present(gradients: list[Any]) -> set[int]:
    return {i for i, gradient in enumerate(gradients) if gradient is not None}


def _behind_identities(x: Tensor) -> Tensor:
    return _behind_identities(x.op.inputs[0]) if x.op.type == "Identity" else x


def _dense(gradient: Any, x: Tensor) -> Tensor:
    """Give the gradient of `x` as a plain tensor, where TensorFlow may give None or slices."""
    gradient = tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(x.shape)
    return gradient


def _is_zero(x: Any) -> bool:
    """Recognise the zeros that TensorFlow fills in for an output that has no gradient."""
    if not isinstance(x, tf.Tensor) or (tapes_watching([x]) and not _is_deriving.get()):
        return x is None  # A tape may yet differentiate by the zeros that it watches.
    if not tf.is_symbolic_tensor(x) or x.op.type == "Const":
        return not tf.get_static_value(x).any()
    return _is_zero(x.op.inputs[1]) if x.op.type == "Fill" else x.op.type == "ZerosLike"


def with_gradient(
    forward: Callable[[Flat], tuple[Flat, Any]],
    backward: Callable[..., Flat],
    inputs: Sequence[Tensor],
    reports_use: bool = False,
) -> Flat:
    """See `Loops.with_gradient`."""
    is_eager, xla = tf.executing_eagerly(), internals.xla_context()
    if not is_eager:
        refuse_tangents(inputs)
    # A tape around `tf.vectorized_map` sees no custom gradient, and needs TensorFlow's own.
    keeps_native, used = not xla and internals.is_being_vectorized(), set[int]()

    def variables_now() -> Flat:
        read = tf.raw_ops.ReadVariableOp
        return [
            tf.stop_gradient(read(resource=x, dtype=variable_dtype(x))) for x in _handles(inputs)
        ]

    @tf.custom_gradient
    def run(*inputs: Tensor) -> tuple[Flat, Callable]:
        # Stopped, or an enclosing tape would have TensorFlow prepare a backward pass of its own.
        outputs, saved = forward([x if keeps_native else _stopped(x) for x in inputs])
        # A tape around a `tf.function` would differentiate whatever its backward pass reads.
        saved = tf.nest.map_structure(lambda x: x if x is None else tf.stop_gradient(x), saved)
        before = variables_now()

        def gradient(*upstream: Tensor) -> list[Tensor | None]:
            pairs = zip(upstream, outputs, strict=True)
            weights = [_dense(gradient, y) for gradient, y in pairs if is_float(y)]
            options = [set(used or range(len(weights)))] if reports_use else []
            used.clear()
            with internals.resumed_xla_context.holding(xla):
                found = iter(backward(list(inputs), saved, weights, *options))
            gradients = [next(found) if is_float(x) else None for x in inputs]
            for old, new in zip(before, variables_now(), strict=True):
                is_changed = tf.reduce_any((old != new) & (old == old))
                if (failed := backend.checks.raise_if(is_changed, _CHANGED)) is not None:
                    gradients = [
                        x if x is None else backend.checks.spoil(x, failed) for x in gradients
                    ]
            return gradients

        return outputs if is_eager or keeps_native else _guarded(outputs, inputs), gradient

    # `tf.custom_gradient` fails on an eager tensor in a graph, so each is captured first.
    outputs, positions = run(*map(tf.identity, inputs)), itertools.count()
    return [
        _noted(y, next(positions), used.add) if reports_use and is_float(y) else y for y in outputs
    ]


def _stopped(x: Tensor) -> Tensor:
    """XLA has no `stop_gradient` for a variable's handle. No tape sees an op that is made so."""
    if x.dtype != tf.resource or not tf.is_symbolic_tensor(x):
        return tf.stop_gradient(x)
    return tf.compat.v1.get_default_graph().create_op("Identity", [x], [x.dtype]).outputs[0]


def _noted(y: Tensor, position: int, note: Callable[[int], Any]) -> Tensor:
    """Have `note` told when a gradient reaches `y`, one of the outputs of an op.

    The op itself cannot tell. TensorFlow fills in zeros shaped like its other outputs, and for two
    tapes around a function it then treats those outputs as used.
    """

    def gradient(upstream: Any) -> Any:
        if not _is_zero(upstream):
            note(position)
        return upstream

    return tf.custom_gradient(lambda y: (y, gradient))(y)


def _guarded(outputs: Flat, inputs: Sequence[Tensor]) -> Flat:
    """Refuse a gradient that goes past the custom one. It would stop, and so be zero."""
    nothing = [tf.cast(tf.reshape(x, [-1])[:0], tf.float32) for x in floats(inputs)]
    zero = tf.reduce_sum(tf.concat([tf.zeros([0]), *nothing], 0))
    zero = tf.raw_ops.PreventGradient(input=zero, message=_LOST_GRADIENT)
    return [y - tf.cast(zero, y.dtype) if is_float(y) else y for y in outputs]


def vjp(function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
    """Give the float outputs, and from a gradient for each, one for each float input."""
    if tf.executing_eagerly():  # Tapes are paused while forward mode transposes a function.
        traced = tf.function(lambda: vjp(function, inputs, upstream), autograph=False)
        return traced.get_concrete_function()()
    sources = floats(inputs := list(map(tf.identity, inputs)))
    outputs = floats(function(inputs))
    return outputs, list(map(_dense, _gradients(outputs, sources, upstream), sources))


class Pruning:
    """Keeps TensorFlow's own gradient of a conditional or a loop out of its unused outputs.

    It gives those a gradient of zero, and zero times an infinite slope, as a norm has at 0, is NaN.
    So the results note which of them get a gradient, and the body lets no other through.
    """

    def __init__(self) -> None:
        self._is_on = internals.is_tape_recording() and not current_target().is_export
        self._is_mapped = internals.is_being_vectorized() and not internals.xla_context()
        self._used: set[int] = set()  # It only grows, since a higher derivative needs them all.

    def inside(self, outputs: Any, carry: Sequence[Tensor] = ()) -> Any:
        """Pass on the outputs of a branch, or those of a step that starts from `carry`."""
        self._carry, self._outputs = carry, tf.nest.flatten(outputs)

        def gate(position: int, y: Tensor) -> Tensor:
            def gradient(upstream: Any) -> Any:
                return upstream if position in self._used or not self._used else None

            return tf.custom_gradient(lambda y: (y, gradient))(y)

        return self._replaced(outputs, lambda found: itertools.starmap(gate, found.items()))

    def outside(self, results: Any) -> Any:
        """Pass on the results of the conditional or the loop."""

        def noted(found: dict[int, Tensor]) -> Iterator[Tensor]:
            return (_noted(y, position, self._use) for position, y in found.items())

        return self._replaced(results, noted)

    def _use(self, position: int) -> None:
        """Note this output, and in a loop, the carried ones that lead to it."""
        if self._is_mapped and internals.is_being_vectorized():
            raise ValueError(CANNOT_VECTORIZE)
        carried = {id(x): i for i, x in enumerate(self._carry)}
        pending, seen = [self._outputs[position]] if carried else [], set[int]()
        while pending:
            if id(x := pending.pop()) not in seen and tf.is_symbolic_tensor(x):
                seen.add(id(x))
                pending += [self._outputs[carried[id(x)]]] if id(x) in carried else []
                pending += [y for y in x.op.inputs if not (y.dtype.is_integer or y.dtype.is_bool)]
        self._used.update([position], (carried[key] for key in carried.keys() & seen))

    def _replaced(self, structure: Any, replace: Callable[[dict[int, Tensor]], Any]) -> Any:
        flat = dict(enumerate(tf.nest.flatten(structure)))
        found = {i: x for i, x in flat.items() if tf.is_symbolic_tensor(x) and is_float(x)}
        if not (self._is_on and found) or has_tangents(found.values()):
            return structure
        flat.update(zip(found, replace(found), strict=True))
        return tf.nest.pack_sequence_as(structure, list(flat.values()))
