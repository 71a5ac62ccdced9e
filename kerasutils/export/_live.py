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

from kerasutils._compat.keras_internals import backend_ops, no_scope, stored_value
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._core.arguments import to_numpy
from kerasutils._core.structures import by_path, map_flat
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import difference, flat_arrays, is_exact, jittered
from kerasutils._probing.coverage import BranchId, Coverage, Forcing
from kerasutils._probing.errors import chain_of, is_raised_by_user, reason_of
from kerasutils._probing.python_state import attributes_restored, settle
from kerasutils._trace.checks import guarded, has_failed
from kerasutils._trace.effect import NestedScope
from kerasutils._trace.listening import CallListener, Listener, Site, listening, observing_calls
from kerasutils._trace.python_paths import PythonPath, following
from kerasutils.backends import backend
from kerasutils.backends.trace import Purpose, Slot, current_target
from kerasutils.backends.types import Tensor
from kerasutils.export._random import nudged_draws, portable_random
from kerasutils.export._serving import layout_of
from kerasutils.export._values import Guard, checked
from kerasutils.export.portable import Export, Work
from kerasutils.torchlike.portable import Torchlike

State = dict[int, tuple[keras.Variable, Tensor]]  # Some variables by id, with their values.

_RERUNS = 3
_ORDERINGS = {"numpy": ("argmax", "argmin", "argsort"), "math": ("top_k",)}
_blur: Slot[Any] = Slot(None)


class StateScope(NestedScope):
    """Gives some variables other values, and notes every write in place of making it."""

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__()
        self.state_mapping = {id(variable): value for variable, value in values}
        self.written: State = {}
        self.read: set[int] = set()

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self.read.add(id(variable))
        return super().get_current_value(variable)


def call_in_inference(model: keras.Layer, inputs: Any, guards: Sequence[Guard] = ()) -> Any:
    def check(inputs: Any) -> Any:
        return map_flat(lambda leaves: checked(leaves, guards), inputs) if guards else inputs

    # A converted format raises at a guard. A framework's own may only spoil the outputs.
    is_converted = not current_target().has_assertions
    inputs = check(inputs) if is_converted else inputs
    with portable_random():
        # Without `training`, augmentation layers would go by their default of True.
        return guarded(lambda: model(inputs if is_converted else check(inputs), training=False))


class ServedCall:
    """The function that a writer traces. It notes how far the tracing got.

    Args:
        model: What to call.
        state: The variables to pass in and hand back, or None if the file keeps them inside.
        guards: The checks to make on the inputs.
        forced: Branches to force. The inputs are then a pair: the model's, and a position in this.
        follows_python: Whether to note its `python_path`, which is slow.
    """

    def __init__(
        self,
        model: keras.Layer,
        state: Sequence[keras.Variable] | None,
        guards: Sequence[Guard] = (),
        forced: Sequence[BranchId] = (),
        follows_python: bool = False,
    ) -> None:
        self.model, self.state, self.guards, self._forced = model, state, guards, forced
        self.coverage = Coverage({guard.branch: guard.message for guard in guards if guard.branch})
        self._following = following if follows_python else contextlib.nullcontext
        self.python_path: PythonPath | None = None
        self.has_returned = False
        self.reads = 0  # How many variables it read, which tells how far a failed trace got.
        self.undeclared: list[keras.Variable] = []  # Those that it wrote, but are not in `state`.

    def __call__(self, inputs: Any, values: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        if self.state is None:
            outputs, self.has_returned = self._call(inputs), True
            return outputs, []
        scope = StateScope(zip(self.state, values, strict=True))
        try:
            with scope:
                outputs = self._call(inputs)
        finally:
            self.reads = len(scope.read)
        known = set(map(id, self.state))
        self.undeclared = [v for key, (v, _) in scope.written.items() if key not in known]
        if self.undeclared:  # There is no use in converting this trace.
            raise ValueError(
                f"`{self.undeclared[0].path}` is written, but is no part of the state."
            )
        self.has_returned = True
        return outputs, [scope.state_mapping[id(variable)] for variable in self.state]

    def _call(self, inputs: Any) -> Any:
        listener: Listener = self.coverage
        if self._forced:
            inputs, position = inputs
            listener = Forcing(self._forced, position)
        # Only here, since saving on TensorFlow also traces calls that the artifact never serves.
        with listening(listener, Purpose.EXPORT), self._following() as self.python_path:
            return call_in_inference(self.model, inputs, self.guards)


class Answer(NamedTuple):
    outputs: list[np.ndarray]
    branches: set[BranchId]
    state: State | None  # All that has been written so far, or None if it is not to be compared.
    largest: int = 0  # The most elements that any op gave, if that was measured.


class Refusal(NamedTuple):
    """The model raised an error, and so does not take that input."""

    reason: str
    is_by_check: bool = False  # Whether a run-time check failed. The artifact has to make it too.
    is_endless: bool = False  # Whether it was stopped. The artifact could not be.
    is_deliberate: bool = False  # Whether the model's own code says `raise` there.

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        frames = (f for each in chain_of(error) for f, _ in traceback.walk_tb(each.__traceback__))
        is_by_check = any(frame.f_code is has_failed.__code__ for frame in frames)
        is_endless = any(isinstance(each, TimeoutError) for each in chain_of(error))
        return cls(reason_of(error), is_by_check, is_endless, is_raised_by_user(error))


class _Builder(CallListener):
    def building(self) -> contextlib.AbstractContextManager:
        return no_scope()  # `build` may make a variable from a value, which no scope allows.


class _Windows(CallListener):
    """Notes each of Keras's convolutions and poolings that leaves nothing of its input."""

    def __init__(self) -> None:
        self.without_room: list[keras.Layer] = []

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        has_window = hasattr(layer, "kernel_size") or hasattr(layer, "pool_size")
        if has_window and type(layer).__module__.startswith("keras.") and args:
            # By Keras's arithmetic, since TensorFlow's kernels may answer with stray memory.
            try:
                sizes = keras.tree.flatten(layer.compute_output_shape(tuple(args[0].shape)))
            except ValueError:
                sizes = [0]
            self.without_room += [layer] * (0 in sizes)
        return run(*args, **kwargs)


class _Run(Listener):
    """Hears which branches the present run takes, even in a program that was compiled earlier."""

    def __init__(self) -> None:
        self.taken: set[BranchId] = set()
        self.work = Work()
        self._when_run = backend.part(Export).when_run

    def entered(self, site: Site, label: str, is_traced: bool) -> None:
        if not is_traced:
            self.taken.add(BranchId(site, label))
            if site.kind == "loop":
                self.work.add_step()
        elif site.kind != "route":  # A compiled route may run a branch on filler rows alone.
            self._when_run(lambda: self.taken.add(BranchId(site, label)))

    def steer(self, site: Site, selector: Any, labels: Sequence[str]) -> Any:
        def note(chosen: Any) -> None:
            self.taken.update(
                BranchId(site, x) for i, x in enumerate(labels) if np.any(chosen == i)
            )

        # `entered` hears neither of these inside a trace.
        if site.kind == "route" or (isinstance(selector, int) and all(labels)):
            self._when_run(note, selector)
        return selector


class LiveModel:
    """Answers as the model does, without changing it."""

    usual: Answer  # To the example.

    def __init__(self, model: keras.Layer, example: Batch, exits: contextlib.ExitStack) -> None:
        """`exits` will drop all that the calls leave on its layers."""
        self.model, self._run, self._export = model, _Run(), backend.part(Export)
        # This first call builds the model. A bad example fails here, with the model's own error.
        # It has the precision of the later ones, with which JAX then shares its kernels.
        precision, builder = (
            backend.runtime.full_precision(),
            observing_calls(_Builder(), model, Purpose.CHECK),
        )
        with attributes_restored(model), precision, StateScope(), builder:
            outputs = model(tensors_of(example), training=False)
        exits.enter_context(attributes_restored(model))
        self.output_paths, self.layout = list(by_path(outputs)), layout_of(outputs)
        self._variables = {id(variable): variable for variable in model.variables}
        self._written: set[int] = set()
        self._runner = self._export.runner(self._pure_call)
        settle(model, lambda: self._follow(example), lambda: self.answer(example).outputs)
        self._try(example, {}, work := Work(max_steps=2**62))
        self.usual = self.usual._replace(largest=work.largest)
        self._max_steps = 10 * work.steps + self._export.spare_steps

    def _follow(self, example: Batch) -> list[np.ndarray]:
        with following() as self.python_path:
            self.usual = self.answer(example)
        return self.usual.outputs

    def check_a_real_call(self, example: Batch, tolerance: float) -> None:
        """Raise if the model answers otherwise when its writes are really made."""
        before = [(v, ops.copy(stored_value(v))) for v in self.state]
        try:
            with backend.runtime.full_precision():
                outputs = flat_arrays(call_in_inference(self.model, tensors_of(example)))
        finally:
            for variable, value in before:
                variable.assign(value)
        if found := difference(outputs, self.usual.outputs, tolerance):
            raise ValueError(
                f"The model answers otherwise when its writes are held back: {found}. A name such "
                "as `old = variable.value` sees each later `assign`. Take `ops.copy` of it."
            )

    @property
    def state(self) -> list[keras.Variable]:
        """The variables that some call has written, in the model's own order."""
        return [variable for key, variable in self._variables.items() if key in self._written]

    def note_written(self, variables: Iterable[keras.Variable]) -> None:
        for variable in variables:
            self._variables[id(variable)] = variable
            self._written.add(id(variable))

    def answer(self, batch: Batch) -> Answer:
        """Run eagerly on a batch that the caller gave, on the model's own device."""
        return self._answer(batch, {}, Work(), lambda x: self._pure_call({}, x, 0.0))

    def try_answer(self, batch: Batch) -> Answer | Refusal:
        """Run on valid values, at sizes that may not be valid."""
        return self._try(batch, {}, Work())

    def try_made_up(self, batch: Batch) -> Answer | Refusal:
        """Run on values that may be invalid, and so for a limited number of steps."""
        return self._try(batch, {}, Work(self._max_steps))

    def try_next(self, batch: Batch, state: State) -> Answer | Refusal:
        """Run with the variables in `state` in place of the model's own."""
        return self._try(batch, state, Work())

    def try_forced(self, batch: Batch, branch: BranchId) -> Answer | Refusal:
        """Run down one branch, whatever its predicate says."""
        work = Work(self._max_steps)
        with listening(Forcing([branch])):
            return self._try(batch, {}, work, is_eager=True)

    def reruns(
        self,
        batch: Batch,
        state: State,
        tolerance: float,
        forced: BranchId | None,
        blurs: bool,
        is_real: bool,
    ) -> Iterator[Answer]:
        """Answer again with the inputs and the weights off by a few roundings.

        With `blurs`, so are those near zero, and whatever gets ordered whatever its size. Far
        out, the last bit of a sigmoid or a softmax decides a threshold or an `argmax`.
        """
        # Both ways, so that one of each pair falls on the other side of a near tie.
        for seed, sign in itertools.product(range(_RERUNS), (1, -1)):
            jitter = _Jitter(sign * tolerance, np.random.default_rng(seed), blurs)
            moved = batch._replace(arrays=list(map(jitter.keeping_ties, batch.arrays)))
            work = Work() if is_real else Work(self._max_steps)  # A nudge may keep a loop going.
            with listening(Forcing([forced])) if forced else contextlib.nullcontext():
                answer = self._try(moved, state, work, jitter, is_eager=bool(forced))
            if isinstance(answer, Answer):
                yield answer

    def layer_without_room(self, batch: Batch) -> keras.Layer | None:
        """Find a layer whose window is longer than its input.

        Such a size is invalid. torch raises an error, and the other backends go on with nothing.
        """
        with observing_calls(windows := _Windows(), self.model, Purpose.CHECK):
            self._try(batch, {}, Work(), is_eager=True)
        return next(iter(windows.without_room), None)

    def works(self, batch: Batch) -> bool:
        return isinstance(self.try_answer(batch), Answer)

    def larger(self, batch: Batch, axis: Axis) -> Batch | Refusal:
        """Grow one axis to a size that the model takes, if there is one."""
        size = batch.size(axis)
        for other in (2 * size + 1, 2 * size):
            answer = self.try_answer(grown := batch.resized(axis, other))
            if isinstance(answer, Answer):
                return grown
            refusal = answer
        return refusal

    def _try(
        self,
        batch: Batch,
        state: State,
        work: Work,
        jitter: "_Jitter | None" = None,
        is_eager: bool = False,
    ) -> Answer | Refusal:
        """Run in the backend's fastest way, on the CPU.

        On a GPU, an index out of range would leave torch unusable for the rest of the process.
        """
        has_gpu = backend.runtime.is_gpu_available()
        with keras.device("cpu:0") if has_gpu else contextlib.nullcontext():
            values = self._host_values if has_gpu else {}
            values = {key: values.get(key, stored_value(v)) for key, v in self._variables.items()}
            if jitter:
                values = {key: _tensor_of(jitter(to_numpy(x))) for key, x in values.items()}
            values |= {key: value for key, (_, value) in state.items()}
            nudge = jitter.tolerance / 100 if jitter else 0.0
            blur = 10 * nudge if jitter and jitter.blurs else None
            run = self._pure_call if is_eager else functools.partial(self._runner, work)
            with self._export.metering(work):
                try:
                    return self._answer(batch, state, work, lambda x: run(values, x, nudge, blur))
                except ImportError:
                    raise
                except Exception as error:  # A model may refuse an input with any kind of error.
                    return Refusal.of(error)

    @functools.cached_property
    def _host_values(self) -> dict[int, Tensor]:
        return {key: _tensor_of(to_numpy(stored_value(v))) for key, v in self._variables.items()}

    def _answer(self, batch: Batch, state: State, work: Work, run: Callable) -> Answer:
        self._run.taken, self._run.work = set(), work
        with backend.runtime.full_precision():
            outputs, written = run(tensors_of(batch))
        state = state | {key: (self._variables[key], y) for key, y in written.items()}
        return Answer(flat_arrays(outputs), self._run.taken, state, work.largest)

    def _pure_call(
        self, values: dict[int, Tensor], inputs: Any, nudge: float, blur: float | None = None
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        scope = StateScope((self._variables[key], value) for key, value in values.items())
        with scope, listening(self._run), nudged_draws(nudge), _blurred_orderings(blur):
            outputs = by_path(call_in_inference(self.model, inputs)).values()
            # A size is a Python int here, and a tensor in the artifact.
            tensors = [y if ops.is_tensor(y) else ops.convert_to_tensor(y) for y in outputs]
        self.note_written(variable for variable, _ in scope.written.values())
        return tensors, {key: value for key, (_, value) in scope.written.items()}


class _Jitter(NamedTuple):
    tolerance: float
    rng: np.random.Generator
    blurs: bool

    def __call__(self, x: np.ndarray) -> np.ndarray:
        moved = jittered(x, self.tolerance, self.rng)
        if self.blurs and not is_exact(x):  # Values near zero move too.
            noise = self.rng.choice([-1, 1], x.shape) * (self.tolerance / 25)
            moved = moved + noise * (np.abs(x) < abs(self.tolerance))
        return np.asarray(moved, x.dtype)

    def keeping_ties(self, x: np.ndarray) -> np.ndarray:
        """Move equal values alike. How the model breaks an exact tie is no matter of rounding."""
        values, places = np.unique(x, return_inverse=True)
        return np.where(x == 0, x, self(values)[places].reshape(x.shape)) if x.size else x


@contextlib.contextmanager
def _blurred_orderings(blur: Any) -> Iterator[None]:
    """Add noise of up to `blur` to the floats that an op puts in order, unless it is None."""

    def blurred(op: Callable) -> Callable:
        def call(x: Any, *args: Any, **kwargs: Any) -> Any:
            if _blur.get() is not None and ops.is_tensor(x) and "float" in str(x.dtype):
                noise = np.random.default_rng(0).uniform(-1, 1, x.shape).astype("float32")
                x = x + ops.cast(ops.multiply(noise, _blur.get()), x.dtype)
            return op(x, *args, **kwargs)

        return call

    ordering = [(backend_ops(module), name) for module, own in _ORDERINGS.items() for name in own]
    ordering.append((backend.part(Torchlike), "locate_extreme"))
    with _blur.holding(blur), wrapped(Wrapping(*x, blurred) for x in ordering if blur is not None):
        yield


def tensors_of(batch: Batch) -> Any:
    # Copied, since a torch tensor shares memory with its array and a layer may write to it.
    return batch.pack([_tensor_of(x.copy()) for x in batch.arrays])


def _tensor_of(x: np.ndarray) -> Tensor:
    """An array is in float64 only where the model asks for that. Keras would narrow it on torch."""
    dtype = backend.runtime.nearest_dtype("float64") if x.dtype == np.float64 else None
    return backend.runtime.to_tensor(x, dtype)
