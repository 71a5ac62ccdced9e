"""The model being exported: traced for a writer, and run as the reference for its artifact."""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import current_scope, no_scope, stored_value
from kerasutils._core.arguments import to_numpy
from kerasutils._core.structures import by_path
from kerasutils._probing import coverage
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import flat_arrays, jittered
from kerasutils._probing.coverage import Coverage
from kerasutils._probing.errors import chain_of, reason_of
from kerasutils._trace.calls import CallListener, hearing_calls
from kerasutils._trace.checks import guarded, has_failed
from kerasutils._trace.listening import listening
from kerasutils.backends import backend
from kerasutils.backends.trace import Purpose
from kerasutils.backends.types import Tensor
from kerasutils.export._metadata import layout_of
from kerasutils.export._steps import counting_steps
from kerasutils.export.portable import Export
from kerasutils.inspection.portable import Inspection

State = dict[int, tuple[keras.Variable, Tensor]]  # Some variables by id, with their values.


class StateScope(keras.StatelessScope):
    """Gives some variables other values, and notes every write in place of making it."""

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__()
        self.state_mapping = {id(variable): value for variable, value in values}
        self.written: State = {}
        self.read: set[int] = set()
        self._outer = current_scope()

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self.read.add(id(variable))
        value = super().get_current_value(variable)
        # An exporter passes the weights in a scope of its own, which Keras's would hide.
        if value is None and self._outer is not None:
            return self._outer.get_current_value(variable)
        return value


def call_in_inference(model: keras.Layer, inputs: Any) -> Any:
    # Without `training`, augmentation layers would go by their default of True.
    return guarded(lambda: model(inputs, training=False))


class ServedCall:
    """The function that a writer traces. It notes how far the tracing got.

    Args:
        model: What to call.
        state: The variables to pass in and hand back, or None if the file keeps them inside.
    """

    def __init__(self, model: keras.Layer, state: Sequence[keras.Variable] | None) -> None:
        self._model, self._state = model, state
        self.coverage = Coverage()
        self.has_returned = False
        self.reads = 0  # How many variables it read, which tells how far a failed trace got.
        self.undeclared: list[keras.Variable] = []  # Those that it wrote, but are not in `state`.

    def __call__(self, inputs: Any, values: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        if self._state is None:
            outputs, self.has_returned = self._call(inputs), True
            return outputs, []
        scope = StateScope(zip(self._state, values, strict=True))
        try:
            with scope:
                outputs = self._call(inputs)
        finally:
            self.reads = len(scope.read)
        known = set(map(id, self._state))
        self.undeclared = [v for key, (v, _) in scope.written.items() if key not in known]
        if self.undeclared:  # There is no use in converting this trace.
            raise ValueError(
                f"`{self.undeclared[0].path}` is written, but is no part of the state."
            )
        self.has_returned = True
        return outputs, [scope.state_mapping[id(variable)] for variable in self._state]

    def _call(self, inputs: Any) -> Any:
        # Only here, since saving on TensorFlow also traces calls that the artifact never serves.
        with listening(self.coverage, Purpose.EXPORT):
            return call_in_inference(self._model, inputs)


_RERUNS = 3
_SPARE_STEPS = 400


class Answer(NamedTuple):
    outputs: list[np.ndarray]
    branches: set[coverage.Way]
    state: State | None  # All that has been written so far, or None if it was too large to keep.


class Refusal(NamedTuple):
    """The model raised an error, and so does not take that input."""

    reason: str
    is_by_check: bool  # Whether a run-time check failed, which the artifact has to make too.


class _Builder(CallListener):
    def building(self) -> contextlib.AbstractContextManager:
        return no_scope()  # `build` may make a variable from a value, which no scope allows.


class _Windows(CallListener):
    """Notes each of Keras's convolutions and poolings that leaves nothing of its input."""

    def __init__(self) -> None:
        self.without_room: list[keras.Layer] = []

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        result = run(*args, **kwargs)
        has_window = hasattr(layer, "kernel_size") or hasattr(layer, "pool_size")
        if has_window and type(layer).__module__.startswith("keras."):
            self.without_room += [layer for y in by_path(result).values() if 0 in y.shape][:1]
        return result


class LiveModel:
    def __init__(self, model: keras.Layer, example: Batch) -> None:
        self.model = model
        # This first call builds the model. A bad example fails here, with the model's own error.
        with (
            counting_steps() as counter,
            StateScope() as scope,
            hearing_calls(_Builder(), model, Purpose.CHECK),
            coverage.watching() as seen,
        ):
            outputs = model(tensors_of(example), training=False)
        # JAX traces the cell of an RNN even in an eager call, which hides the branches it takes.
        self._hides_branches = bool(seen.traced)
        self._most_steps = _SPARE_STEPS + 10 * counter.steps
        self._written = {key: variable for key, (variable, _) in scope.written.items()}
        self.output_paths, self.layout = list(by_path(outputs)), layout_of(outputs)
        self._variables = model.variables
        self._at_new_sizes = backend.part(Export).for_one_call(self._pure_call)

    @property
    def state(self) -> list[keras.Variable]:
        """The variables that some call has written, in the model's own order."""
        order = {id(variable): position for position, variable in enumerate(self._variables)}
        return sorted(self._written.values(), key=lambda v: order.get(id(v), len(order)))

    def note_written(self, variables: list[keras.Variable]) -> None:
        self._written |= {id(variable): variable for variable in variables}

    def answer(self, batch: Batch, state: State | None = None) -> Answer:
        """Run eagerly, with the variables in `state` in place of the model's own."""
        return self._answer(batch, state or {}, StateScope((state or {}).values()))

    def _answer(self, batch: Batch, state: State, scope: StateScope) -> Answer:
        in_sight = (
            backend.part(Inspection).stepwise if self._hides_branches else contextlib.nullcontext
        )
        with (
            backend.part(Export).full_precision(),
            in_sight(self.model),
            coverage.watching() as seen,
            scope,
        ):
            outputs = flat_arrays(_as_tensors(call_in_inference(self.model, tensors_of(batch))))
        self.note_written([variable for variable, _ in scope.written.values()])
        return Answer(outputs, seen.taken, state | scope.written)

    def _pure_call(self, values: list[Tensor], inputs: Any) -> tuple[list, dict[int, Tensor]]:
        with StateScope(zip(self._variables, values, strict=True)) as scope:
            outputs = _as_tensors(call_in_inference(self.model, inputs))
        self.note_written([variable for variable, _ in scope.written.values()])
        return outputs, {key: value for key, (_, value) in scope.written.items()}

    def try_answer(self, batch: Batch, state: State | None = None) -> Answer | Refusal:
        return _or_refusal(lambda: self.answer(batch, state))

    def try_new_sizes(self, batch: Batch) -> Answer | Refusal:
        """Run in the way that is fastest at a new size. It may not tell of every branch taken."""
        values = list(map(stored_value, self._variables))
        try:
            with backend.part(Export).full_precision(), coverage.watching() as seen:
                outputs, written = self._at_new_sizes(values, tensors_of(batch))
                state = {key: (self._written[key], y) for key, y in written.items()}
                return Answer(flat_arrays(outputs), seen.taken, state)
        except Exception:  # It may be only the compiling that fails. The eager call decides.
            return self.try_answer(batch)

    def try_made_up(self, batch: Batch) -> Answer | Refusal:
        """Run on values that may be invalid, and so for a limited number of steps."""
        with counting_steps(self._most_steps):
            if not backend.runtime.is_gpu_available():
                return self.try_answer(batch)
            # An index out of range would leave torch's GPU unusable for the rest of the process.
            with keras.device("cpu:0"):
                return _or_refusal(lambda: self._answer(batch, {}, _CopiedWeights({}, np.asarray)))

    def layer_without_room(self, batch: Batch) -> keras.Layer | None:
        """Find a layer whose window is longer than its input.

        Such a size is invalid. torch raises an error, and the other backends go on with nothing.
        """
        with hearing_calls(windows := _Windows(), self.model, Purpose.CHECK):
            self.try_answer(batch)
        return next(iter(windows.without_room), None)

    def works(self, batch: Batch) -> bool:
        return isinstance(self.try_answer(batch), Answer)

    def larger(self, batch: Batch, axis: Axis) -> Batch | Refusal:
        """Grow one axis to a size that the model takes, if there is one."""
        size = batch.size(axis)
        for other in (2 * size + 1, 2 * size):
            answer = self.try_new_sizes(grown := batch.resized(axis, other))
            if isinstance(answer, Answer):
                return grown
            refusal = answer
        return refusal

    def reruns(self, batch: Batch, state: State, tolerance: float) -> Iterator[Answer]:
        """Answer again with the inputs and the weights off by a few roundings."""

        def rerun(seed: int, sign: int) -> Answer:
            rng = np.random.default_rng(seed)
            jitter = functools.partial(jittered, tolerance=sign * tolerance, rng=rng)
            moved = batch._replace(arrays=list(map(jitter, batch.arrays)))
            return self._answer(moved, state, _CopiedWeights(state, jitter))

        # Both ways, so that one of each pair falls on the other side of a near tie.
        ways = itertools.product(range(_RERUNS), (1, -1))
        answers = (_or_refusal(functools.partial(rerun, *way)) for way in ways)
        return (answer for answer in answers if isinstance(answer, Answer))


class _CopiedWeights(StateScope):
    """Copies and changes each weight as it is read, so that no second set is ever held."""

    def __init__(self, state: State, change: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(state.values())
        self._change = change

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None:
            return _tensor_of(self._change(to_numpy(stored_value(variable))))
        return value


def _or_refusal(run: Callable[[], Answer]) -> Answer | Refusal:
    try:
        return run()
    except Exception as error:  # A model may refuse an input with any kind of error.
        frames = (f for each in chain_of(error) for f, _ in traceback.walk_tb(each.__traceback__))
        return Refusal(reason_of(error), any(f.f_code is has_failed.__code__ for f in frames))


def tensors_of(batch: Batch) -> Any:
    # Copied, since a torch tensor shares memory with its array and a layer may write to it.
    return batch.pack([_tensor_of(x.copy()) for x in batch.arrays])


def _tensor_of(x: np.ndarray) -> Tensor:
    """An array is in float64 only where the model asks for that. Keras would narrow it on torch."""
    dtype = backend.runtime.nearest_dtype("float64") if x.dtype == np.float64 else None
    return backend.runtime.to_tensor(x, dtype)


def _as_tensors(outputs: Any) -> list[Tensor]:
    """Give the flat outputs. A size is a Python int here, and a tensor in the artifact."""
    return [y if ops.is_tensor(y) else ops.convert_to_tensor(y) for y in by_path(outputs).values()]
