"""Failing at run time on TensorFlow. These use its own ops, since `tf.data` needs them too.

A graph runs its ops in any order, and XLA drops assertions. So a function that makes a check is
edited once it has been traced. In a plain graph, each write then waits for the checks before it.
Under XLA, a failure spoils every output and undoes every write.
"""

import codecs
import collections
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasutils._compat import trainer_internals
from kerasutils._compat.keras_internals import stored_value
from kerasutils.backends import backend, backend_for
from kerasutils.backends.portable import checks
from kerasutils.backends.tensorflow import graph_internals as graphs
from kerasutils.backends.tensorflow.internals import is_branch_or_step, xla_context
from kerasutils.backends.tensorflow.programs import follows_from_sizes
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor

_CHECK_NAME = "kerasutils_check"
_ASSERTION = re.compile(rf"assertion failed: \[(.*)\]\s+\[\[.*{_CHECK_NAME}")  # With C's escapes.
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
        for outermost in graphs.enclosing_graphs()[-2:-1]:
            graphs.vectorize_when_unused(outermost, _makes_check)
        if xla_context() is None:
            _announce(message)
            passed = ~failed
        elif (function := _compiled_function()) is None:
            return failed
        elif follows_from_sizes(failed) and not is_branch_or_step(failed.graph):
            # XLA knows the sizes, which may not suit the next op. It names the first op it refuses.
            function.report.number_of(message)
            size = -tf.cast(failed, tf.int32)
            passed = tf.size(tf.fill([size], 0, name=_op_name(message))) == 0
        else:
            return function.note(failed, message)
        return _asserted(failed, passed, message)

    def failures_so_far(self) -> list[Tensor]:
        function = getattr(self.current_program(), "kerasutils_checks", None)
        return [] if function is None else [x[0] < _PASSED for x in function.failures]

    def step_guard(self, model: keras.Model, kind: str) -> trainer_internals.StepGuard:
        return _StepGuard(model, kind)

    def copier(self) -> Callable:
        return tf.function(super().copier(), autograph=False)


def _asserted(failed: Tensor, passed: Tensor, message: str) -> Tensor:
    assertion = tf.raw_ops.Assert(condition=passed, data=[message], name=_CHECK_NAME)
    with tf.control_dependencies([assertion]):
        return tf.identity(failed)


def _op_name(message: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", message).strip("_") or "check"


class _Report:
    """The checks of some traced functions, and the variables by which they tell of a failure.

    Attributes:
        messages: Those of the checks under XLA, in the order of their numbers.
        failure: Under XLA, the number of the first check that failed.
        backups: For each plain graph, the variables that it writes before its last check, each with
            another variable that holds its value from before the step.
        last_graph: The `id` of the one of those graphs that has run last.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.failure: tf.Variable | None = None
        self.backups: dict[int, dict[Any, tuple[Tensor, tf.Variable]]] = {}
        self.last_graph: tf.Variable | None = None

    def number_of(self, message: str) -> int:
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message)

    def failure_handle(self) -> Tensor:
        if self.failure is None:  # TensorFlow would keep an int32 on the host, out of XLA's reach.
            self.failure = graphs.plain_variable([_PASSED], tf.int64)
        return self.failure.handle


class _Function:
    """The graph of a function, a branch or a loop body, which is edited once it is traced."""

    def __init__(self, graph: Any) -> None:
        self.report, self.is_step, self.is_compiled = _Report(), False, False
        self.graph = graph
        self.failures: list[Tensor] = []  # Of the checks in this very graph.
        # No tensor can leave a loop, branch or function that is not ours, so its checks write to a
        # variable. A saved function can have none of its own, and counts them in a `TensorArray`.
        self.inner_reports: set[_Report] = set()
        self._counter: Tensor | None = None
        self._added: set[tf.Operation] = set()  # Under a strategy, each replica finishes the graph.
        self.checks: set[_Report | str] = set()  # What a later caller must be told.

    def note(self, failed: Tensor, message: str) -> Tensor | None:
        """Note a check under XLA, and give `failed` again if tensors are to be spoiled by it."""
        chain = graphs.enclosing_graphs()
        inner = [x for x in chain[: chain.index(self.graph)] if not is_branch_or_step(x)]
        if inner and not self.is_step:  # Such a trace may be called again, without XLA.
            failed = _asserted(failed, ~failed, message)
        failure = tf.where(failed, tf.constant([self.report.number_of(message)], tf.int64), _PASSED)
        if failure.graph is self.graph:
            self.failures.append(failure)
            return None if self.is_step else failed  # A failed step is thrown away whole.
        if current_target().is_export and not self.is_step:
            return failed
        if graphs.is_saving():
            write = self._count(failed)
        else:
            _announce(self.report)
            write = graphs.assign_minimum(self.report.failure_handle(), failure, _CHECK_NAME)
        with tf.control_dependencies([write]):
            return tf.identity(failed)

    def _count(self, failed: Tensor) -> Tensor:
        if self._counter is None:
            with self.graph.as_default():
                self._counter, _ = tf.raw_ops.TensorArrayV3(
                    size=1, dtype=tf.int64, element_shape=[]
                )
        value = tf.cast(failed, tf.int64)  # XLA adds it to what is there.
        return tf.raw_ops.TensorArrayWriteV3(
            handle=self._counter, index=0, value=value, flow_in=0.0
        )

    def tell_caller(self) -> None:
        # Once the caller is traced, since the call of an XLA function marks its graph meanwhile.
        for check in self.checks if tf.inside_function() else ():
            graphs.when_traced(
                tf.compat.v1.get_default_graph(), functools.partial(_announce, check)
            )

    def finish(self) -> None:
        if not backend.checks.are_in_use:
            return
        ops = [op for op in self.graph.get_operations() if op not in self._added]
        if not self.is_compiled:
            self._order(ops)
        elif self.report.messages or self.inner_reports:  # A step follows those of other traces.
            self._undo_on_failure(ops)
        graphs.sort_inputs(self.graph)
        self.failures, self.inner_reports, self._counter = [], set(), None
        self._added = set(self.graph.get_operations()) - set(ops)

    def _order(self, ops: list[tf.Operation]) -> None:
        """Have each write and each check wait for the checks that the Python made before it."""
        found: list[tf.Operation] = []
        for op in filter(lambda op: op.op_def.is_stateful, ops):
            is_check = _makes_check(op)
            if is_check or graphs.written_handles(op):
                graphs.run_after(op, found[-1:])
            found += [op] * is_check
        if self.is_step and found and (early := _writers(ops[: ops.index(found[-1]) + 1])):
            graphs.run_after(found[0], self._back_up(early))

    def _back_up(self, writers: dict[Any, list[tf.Operation]]) -> list[tf.Operation]:
        """Keep old values where they outlive the step, for the guard to put back if it raises."""
        report, outside = self.report, {inner.ref(): x for x, inner in self.graph.captures}
        if report.last_graph is None:
            report.last_graph = graphs.plain_variable(0, tf.int64)
        saves = [_assign(report.last_graph.handle, tf.constant(id(self.graph), tf.int64))]
        backups = report.backups.setdefault(id(self.graph), {})
        for key in writers:
            if key in outside and key not in backups:
                old = _read(key.deref(), before=writers[key])
                backup = graphs.plain_variable([], old.dtype, outside[key].device)
                backups[key] = outside[key], backup
                saves.append(_assign(backup.handle, old))
        return saves

    def _undo_on_failure(self, ops: list[tf.Operation]) -> None:
        graph, writers, failures = self.graph, _writers(ops), self.failures
        sources = [x.op for x in failures]
        if (counter := self._counter) is not None:
            with tf.control_dependencies(writers.pop(counter.ref())):
                count = tf.raw_ops.TensorArrayReadV3(
                    handle=counter, index=0, flow_in=0.0, dtype=tf.int64
                )
            failures = [*failures, _PASSED - tf.reshape(count, [1])]
        for report in self.inner_reports | ({self.report} if self.is_step else set()):
            own = graph.capture(report.failure_handle())
            sources += (inner := writers.pop(own.ref(), []))
            earlier = _read(own, before=inner)
            failures = [*failures, _read(own, after=inner)]
            first = tf.reduce_min(tf.concat(failures, 0), keepdims=True)
            # That of a step stays until the guard has read it, so later steps do nothing.
            kept = tf.where(
                earlier < _PASSED, earlier, first if self.is_step else first * 0 + _PASSED
            )
            graph.control_outputs.append(_assign(own, kept))
        if not failures:  # XLA has made each check itself, on sizes.
            return
        failure = tf.reduce_min(tf.concat(failures, 0), keepdims=True)
        failed, places = failure[0] < _PASSED, {op: place for place, op in enumerate(ops)}
        for key, writes in writers.items():
            handle, last = key.deref(), max(places[op] for op in [*sources, *writes])
            kept = tf.where(failed, _read(handle, before=writes), _read(handle, after=writes))
            graph.control_outputs.append(undo := _assign(handle, kept))
            # XLA updates a variable in one pass only if later ops read it after the select.
            for reader in handle.consumers():
                graphs.run_after(reader, [undo] * (places.get(reader, 0) > last))
        graph.outputs[:] = [backend_for(y).checks.spoil(y, failed) for y in graph.outputs]


def _function_of(graph: Any) -> _Function:
    if not hasattr(graph, "kerasutils_checks"):
        graph.kerasutils_checks = _Function(graph)
    graphs.when_traced(graph, graph.kerasutils_checks.finish)
    return graph.kerasutils_checks


def _announce(check: _Report | str) -> None:
    """Tell the functions being traced of a check: its report, or the message of its assertion.

    TensorFlow reuses a trace without running its Python, so each tells its later callers in turn.
    """
    chain, compiled = graphs.enclosing_graphs()[:-1], _compiled_function()
    if compiled is not None:
        if isinstance(check, str):
            raise ValueError(
                f"XLA would drop the check {check!r}, since the `tf.function` that makes it has "
                "been traced without XLA before. Call that function's `python_function` here."
            )
        compiled.inner_reports.add(check)
        chain = chain[: chain.index(compiled.graph)]
    for graph in chain:
        (function := _function_of(graph)).checks.add(check)
        if not is_branch_or_step(graph):
            graphs.when_called(graph, function.tell_caller)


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


def _makes_check(op: tf.Operation) -> bool:
    nodes = graphs.nodes_under(op) if op.op_def.is_stateful else ()
    return any(x.op in ("Assert", "ResourceScatterMin") and _CHECK_NAME in x.name for x in nodes)


def _writers(ops: list[tf.Operation]) -> dict[Any, list[tf.Operation]]:
    """Give the ops that write each variable, in order, by the `ref` of its handle."""
    writers = collections.defaultdict(list)
    for op in ops:
        for handle in graphs.written_handles(op):
            if graphs.variable_dtype(handle) is not None:
                writers[handle.ref()].append(op)
    return writers


def _read(handle: Tensor, before: Sequence[Any] = (), after: Sequence[Any] = ()) -> Tensor:
    """Read a variable before or after some writes, which TensorFlow keeps in order."""
    with tf.control_dependencies(after[-1:]):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=graphs.variable_dtype(handle))
    graphs.out_of_program_order(value.op)
    for write in before[:1]:
        graphs.run_after(write, [value.op])
    return value


def _assign(handle: Tensor, value: Tensor) -> tf.Operation:
    return graphs.out_of_program_order(tf.raw_ops.AssignVariableOp(resource=handle, value=value))


class _StepGuard(trainer_internals.StepGuard):
    def __init__(self, model: keras.Model, kind: str) -> None:
        super().__init__(model, kind)
        _compiled_function()  # Raises now, and not in every step, if a private name has moved.
        self._report, self._executing = _Report(), threading.Lock()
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
        values: dict[int, tuple[tf.Variable, Tensor]] = {}

        def save(*variables: keras.Variable) -> None:
            # TensorFlow copies a variable that has been read only when it is next written.
            for x in map(stored_value, variables) if tf.executing_eagerly() else ():
                if x is not None and id(x) not in values:
                    values[id(x)] = x, tf.identity(x)

        save(*trainer_internals.forward_pass_state(self.model))
        if self.kind == "train" and backend.checks.are_in_use:
            save(*self.model.weights, *checks.trained_variables(self.model))
        try:
            with trainer_internals.before_assigning(save):  # The step may build a layer.
                return step(*arguments)
        except Exception:
            for variable, value in values.values() if not tf.distribute.has_strategy() else ():
                variable.assign(value)
            raise

    def execute(self, function: Callable, *arguments: Any) -> Any:
        # Threads would share the variable under XLA, and one might raise the failure of another.
        is_shared = self.model.jit_compile and backend.checks.are_in_use
        with self._executing if is_shared else contextlib.nullcontext():
            return self._execute(function, *arguments)

    def _execute(self, function: Callable, *arguments: Any) -> Any:
        report = self._report
        try:
            result = function(*arguments)
        except tf.errors.InvalidArgumentError as error:
            if found := _ASSERTION.search(error.message):
                # A check in `tf.data` fails between steps, when the backups are of one that passed.
                is_in_step = "IteratorGetNext" not in error.message
                last = int(report.last_graph) if is_in_step and report.last_graph is not None else 0
                for handle, backup in report.backups.get(last, {}).values():
                    tf.raw_ops.AssignVariableOp(resource=handle, value=backup)
                raise CheckError(codecs.escape_decode(found[1].encode())[0].decode()) from error
            if refused := [text for text in report.messages if _op_name(text) in error.message]:
                raise CheckError(max(refused, key=len)) from error
            raise
        if report.failure is None or not tf.executing_eagerly() or self._is_unspoiled(result):
            return result
        failure = tf.raw_ops.ReadVariableOp(resource=report.failure.handle, dtype=tf.int64)
        if (number := failure.numpy()[0]) == _PASSED:
            return result
        report.failure.assign([_PASSED])
        raise CheckError(report.messages[number])

    def _is_unspoiled(self, logs: Any) -> bool:
        """Whether the loss shows that all is well. It is far cheaper to read than a variable."""
        if self.kind == "predict" or self.model.distribute_strategy.num_replicas_in_sync > 1:
            return False
        loss = logs.get("loss") if isinstance(logs, dict) else None
        return isinstance(loss, tf.Tensor) and type(n := loss.numpy()) is np.float32 and n == n
