"""Failing at run time on TensorFlow. These use its own ops, since `tf.data` needs them too.

A graph runs its ops in any order, and XLA drops assertions. So a function that makes a check is
edited once it has been traced. In a plain graph, each write then waits for the checks before it.
Under XLA, a failure spoils every output and undoes every write.
"""

import ast
import math
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasutils._compat import trainer_internals
from kerasutils.backends import backend, backend_for
from kerasutils.backends.portable import checks
from kerasutils.backends.tensorflow import graph_internals as graphs
from kerasutils.backends.tensorflow.internals import is_branch_or_step, xla_context
from kerasutils.backends.tensorflow.xla_cond import follows_from_sizes
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor

_ASSERT_NAME = "kerasutils_check"
_ASSERTION = re.compile(rf"assertion failed: \[(.*)\]\s+\[\[.*{_ASSERT_NAME}")  # With C's escapes.
_PASSED = 2**30  # Above the number of every check, so the lowest number is the first failure.


class CheckError(ValueError, tf.errors.InvalidArgumentError):
    """A check has failed in `fit`, `evaluate` or `predict`."""

    def __init__(self, message: str) -> None:
        tf.errors.InvalidArgumentError.__init__(self, None, None, message)
        self.args = (message,)

    def __reduce__(self) -> tuple:
        return type(self), self.args


class Checks(checks.Checks):
    def current_program(self) -> Any:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def skips_untaken_code(self) -> bool:
        return not tf.executing_eagerly() and xla_context() is None

    def any(self, pred: Any) -> Tensor:
        if current_target().is_export:
            return super().any(pred)
        return tf.reduce_any(pred)

    def raise_if(self, failed: Tensor, message: str, must_run: bool = False) -> Tensor | None:
        if not current_target().has_assertions:
            return super().raise_if(failed, message)
        if xla_context() is None:
            for graph in graphs.enclosing_graphs()[:-1]:
                _function_of(graph)
            passed = ~failed
        elif (function := _compiled_function()) is None:
            return failed
        elif follows_from_sizes(failed) and not is_branch_or_step(failed.graph):
            # XLA knows the sizes, which may not suit the next op. It names the first op it refuses.
            function.messages[message] = None
            size = -tf.cast(failed, tf.int32)
            passed = tf.size(tf.fill([size], 0, name=_op_name(message))) == 0
        else:
            return function.note(failed, message)
        assertion = tf.raw_ops.Assert(condition=passed, data=[message], name=_ASSERT_NAME)
        with tf.control_dependencies([assertion]):
            return tf.identity(failed)

    def spoil(self, x: Tensor, failed: Tensor) -> Tensor:
        x = tf.convert_to_tensor(x)
        if x.dtype.is_floating or x.dtype.is_complex:
            return x * tf.cast(tf.where(failed, math.nan, 1.0), x.dtype)
        if x.dtype.is_integer:
            return tf.where(failed, tf.constant(checks.extreme_of(x.dtype.name), x.dtype), x)
        return x & ~failed if x.dtype.is_bool else x

    def step_guard(self, model: keras.Model, kind: str) -> trainer_internals.StepGuard:
        return _StepGuard(model, kind)


def _op_name(message: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", message).strip("_") or "check"


class _Report:
    """The checks of some traced functions, and the variables by which they tell of a failure.

    Attributes:
        messages: Those of the checks, in the order of their numbers.
        failure: Under XLA, the number of the first check that failed.
        backups: For each plain graph, the variables that it writes before its last check, each with
            another variable that holds its value from before the step.
        last_graph: Which of those graphs has run last.
    """

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}
        self.failure: tf.Variable | None = None
        self.backups: list[list[tuple[Tensor, tf.Variable]]] = []
        self.last_graph: tf.Variable | None = None

    def failure_variable(self) -> tf.Variable:
        if self.failure is None:  # TensorFlow would keep an int32 on the host, out of XLA's reach.
            self.failure = graphs.plain_variable([_PASSED], tf.int64)
        return self.failure


class _Function:
    """The graph of a function, a branch or a loop body, which is edited once it is traced."""

    def __init__(self, graph: Any) -> None:
        self.report, self.is_step, self.is_compiled = _Report(), False, False
        self._graph = graph
        self._failures: list[Tensor] = []  # Of the checks in this very graph.
        self._has_inner_checks = False
        self._added: set[tf.Operation] = set()

    @property
    def messages(self) -> dict[str, None]:
        return self.report.messages

    def note(self, failed: Tensor, message: str) -> Tensor:
        """Note a check under XLA, and give `failed` again."""
        self.messages[message] = None
        number = tf.constant([list(self.messages).index(message)], tf.int64)
        failure = tf.where(failed, number, _PASSED)
        if failure.graph is self._graph:
            self._failures.append(failure)
        elif self.is_step or not current_target().is_export:  # A file holds only its own variables.
            # No tensor can leave a loop or a branch that is not ours, so this goes by a variable.
            self._has_inner_checks = True
            handle = self.report.failure_variable().handle
            write = tf.raw_ops.ResourceScatterMin(resource=handle, indices=[0], updates=failure)
            with tf.control_dependencies([write]):
                return tf.identity(failed)
        return failed

    def finish(self) -> None:
        if not backend.checks.are_in_use:
            return
        ops = [op for op in self._graph.get_operations() if op not in self._added]
        writes = {op: handles for op in ops if (handles := graphs.written_handles(op))}
        if not self.is_compiled:
            self._order(ops, writes)
        elif self._failures or self._has_inner_checks:
            self._undo_on_failure(writes)
        self._failures, self._has_inner_checks = [], False
        self._added.update(set(self._graph.get_operations()) - set(ops))

    def _order(self, ops: list[tf.Operation], writes: dict[tf.Operation, list[Tensor]]) -> None:
        """Have each write and each check wait for the checks that the Python made before it."""
        found: list[tf.Operation] = []
        early: dict[tf.Operation, list[Tensor]] = {}
        pending = {}
        for op in ops if writes else ():
            is_check = op.op_def.is_stateful and any(map(_is_check, graphs.nodes_under(op)))
            if is_check or op in writes:
                graphs.run_after(op, found[-1:])
                pending[op] = writes.get(op, [])
            if is_check:
                found.append(op)
                early, pending = early | pending, {}
        if self.is_step and (values := _values_before(early)):
            graphs.run_after(found[0], self._back_up(values))

    def _back_up(self, values: list[tuple[Tensor, Tensor]]) -> list[tf.Operation]:
        """Keep `values` where they outlive the step, for the guard to put back if it raises."""
        report, outside = self.report, {inner.ref(): x for x, inner in self._graph.captures}
        if report.last_graph is None:
            report.last_graph = graphs.plain_variable(0, tf.int64)
        saves = [_assign(report.last_graph.handle, tf.constant(len(report.backups), tf.int64))]
        report.backups.append([])
        for inner, value in values:
            if (handle := outside.get(inner.ref())) is not None:
                backup = graphs.plain_variable([], value.dtype, handle.device)
                report.backups[-1].append((handle, backup))
                saves.append(_assign(backup.handle, value))
        return list(map(graphs.out_of_program_order, saves))

    def _undo_on_failure(self, writes: dict[tf.Operation, list[Tensor]]) -> None:
        graph, failures, own = self._graph, self._failures, None
        if self.is_step or self._has_inner_checks:
            own = graph.capture(self.report.failure_variable().handle)
            earlier = _value_before(own, tf.int64, [op for op in writes if _among(own, writes[op])])
        values = [(handle, x) for handle, x in _values_before(writes) if handle is not own]
        with tf.control_dependencies(list(writes)):
            if own is not None:
                failures = [*failures, _read(own, tf.int64)]
            failure = tf.reduce_min(tf.concat(failures, 0), keepdims=True)
            failed = failure[0] < _PASSED
            for handle, old in values:
                kept = tf.where(failed, old, _read(handle, old.dtype))
                graph.control_outputs.append(_assign(handle, kept))
        if own is not None:
            # A failure stays until the guard has read it, so the rest of an execution does nothing.
            failure = tf.where(earlier < _PASSED, earlier, failure)
            last = (
                failure if self.is_step else tf.fill(tf.shape(failure), tf.cast(_PASSED, tf.int64))
            )
            with tf.control_dependencies([failure]):
                graph.control_outputs.append(_assign(own, last))
        if not self.is_step:
            graph.outputs[:] = [backend_for(y).checks.spoil(y, failed) for y in graph.outputs]


def _function_of(graph: Any) -> _Function:
    if not hasattr(graph, "kerasutils_checks"):
        graph.kerasutils_checks = _Function(graph)
    graphs.when_traced(graph, graph.kerasutils_checks.finish)
    return graph.kerasutils_checks


def _compiled_function() -> _Function | None:
    """Give the function that XLA will compile, or None if it is not `jit_compile` that asks."""
    chain = graphs.enclosing_graphs()
    marked = [depth for depth, graph in enumerate(chain) if graphs.has_xla_context(graph)]
    if not marked:
        return None
    # A call marks the caller's graph, and `get_concrete_function` the function's own.
    depth = marked[-1]
    function = _function_of(chain[depth - bool(depth and not is_branch_or_step(chain[depth - 1]))])
    function.is_compiled = True
    return function


def _is_check(node: Any) -> bool:
    return node.op == "Assert" and _ASSERT_NAME in node.name


def _among(handle: Tensor, handles: list[Tensor]) -> bool:
    return any(handle is each for each in handles)


def _read(handle: Tensor, dtype: tf.DType) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _assign(handle: Tensor, value: Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _value_before(handle: Tensor, dtype: tf.DType, writers: list[tf.Operation]) -> Tensor:
    value = _read(handle, dtype)
    graphs.out_of_program_order(value.op)
    for op in writers[:1]:  # TensorFlow orders the others after the first.
        graphs.run_after(op, [value.op])
    return value


def _values_before(writes: dict[tf.Operation, list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Give the handle of each variable that is written, and its value before the first write."""
    first = {handle.ref(): op for op, handles in reversed(writes.items()) for handle in handles}
    return [
        (key.deref(), _value_before(key.deref(), spec.dtype, [op]))
        for key, op in first.items()
        if (spec := graphs.variable_spec(key.deref())) is not None
    ]


class _StepGuard(trainer_internals.StepGuard):
    def __init__(self, model: keras.Model, kind: str) -> None:
        super().__init__(model, kind)
        _compiled_function()  # Raises now, and not in every step, if a private name has moved.
        self._report = _Report()
        self._contexts: list[object] = []  # Kept, so that no other takes the `id` of one.

    def trainer(self) -> Any:
        return trainer_internals.GuardedTrainer(self)

    def step(self, step: Callable, *arguments: Any) -> Any:
        if tf.executing_eagerly():
            return self._eager_step(step, *arguments)
        function = _compiled_function() or _function_of(tf.compat.v1.get_default_graph())
        function.report, function.is_step = self._report, True
        if not (function.is_compiled and backend.checks.are_in_use):
            return step(*arguments)
        # An inner `tf.function` that was traced elsewhere would not report its checks here.
        with graphs.retracing_functions() as context:
            self._contexts.append(context)
            return step(*arguments)

    def _eager_step(self, step: Callable, *arguments: Any) -> Any:
        variables = trainer_internals.forward_pass_state(self.model)
        if self.kind == "train" and backend.checks.are_in_use:
            variables += checks.trained_variables(self.model)
        # TensorFlow copies a variable that has been read only when it is next written.
        values = [(v.value, tf.identity(v.value)) for v in variables]
        try:
            return step(*arguments)
        except Exception:
            for variable, value in values if not tf.distribute.has_strategy() else ():
                variable.assign(value)
            raise

    def execute(self, function: Callable, *arguments: Any) -> Any:
        report = self._report
        try:
            result = function(*arguments)
        except tf.errors.InvalidArgumentError as error:
            if found := _ASSERTION.search(error.message):
                backups = (
                    [] if report.last_graph is None else report.backups[int(report.last_graph)]
                )
                for handle, backup in backups:
                    _assign(handle, backup.value())
                raise CheckError(ast.literal_eval(f'b"{found[1]}"').decode()) from error
            if refused := [text for text in report.messages if _op_name(text) in error.message]:
                raise CheckError(max(refused, key=len)) from error
            raise
        if report.failure is None or not tf.executing_eagerly():
            return result
        if (number := report.failure.numpy()[0]) == _PASSED:
            return result
        report.failure.assign([_PASSED])
        raise CheckError(list(report.messages)[number])
