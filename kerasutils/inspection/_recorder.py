"""The listener that writes down one run, which changes nothing of the model."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import keras

from kerasutils._compat.keras_internals import (
    as_inner_calls,
    call_context_restored,
    flatten_layers,
    forget_loss,
    no_scope,
    own_weights,
    stored_value,
)
from kerasutils._compat.patching import Wrapping, is_anything_patched, wrapped
from kerasutils._core.arguments import summarize
from kerasutils._core.structures import map_flat
from kerasutils._trace.effect import NestedScope, initialize_deferred_variables
from kerasutils._trace.listening import CallListener, Site, call_listener, really_runs
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.inspection._nonfinite import GradientTap, NonfiniteTracker, Origin, RunningCall
from kerasutils.inspection._report import Call, Choice, Summary
from kerasutils.inspection._summaries import as_arrays, matches
from kerasutils.inspection.portable import Inspection

Value = TypeVar("Value")


@dataclasses.dataclass
class Observation:
    """A nested structure, as the model is to go on with it, and what was found in it."""

    value: Any
    summaries: list[Summary]
    origins: list[Origin]


class Recorder(CallListener):
    """Hears of each call, loss, weight and choice of one run.

    Args:
        keep: The patterns of the calls whose outputs are to be held.
        taps_gradients: Whether the run is being differentiated.
        clamped: The observations at which minus infinity is to be replaced.
    """

    def __init__(
        self,
        keep: Collection[str] = (),
        taps_gradients: bool = False,
        clamped: Collection[int] = (),
    ) -> None:
        self.layers: dict[Call, keras.Layer | None] = {}  # Every call, in the order that it began.
        self.kept: dict[Call, Any] = {}
        self.nonfinite_tracker = NonfiniteTracker(clamped)
        self.taps = [GradientTap(None)]
        # What calls the model, and computes the loss.
        self.outside = RunningCall(None, self.taps[0], stage="inputs")
        self.result_origins: list[Origin] = []  # Of the model's outputs and of its losses.
        self.loss: float | None = None
        self._raised: list[tuple[BaseException, Call]] = []
        self._keep, self._taps_gradients = keep, taps_gradients
        self._running = [self.outside]
        self._used: set[int] = set()
        self._choices: list[Choice | None] = []
        self._undecided: dict[Site, tuple[int, str]] = {}

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        if not really_runs():
            return run(*args, **kwargs)
        outer = self._running[-1]
        call = self._begin(layer.name, layer)
        code = RunningCall(call, entry := self._new_tap(call))
        given = self.observe((args, kwargs), f"what it passes to `{call.name}`", entry)
        call.inputs, code.reachable = given.summaries, dict.fromkeys(given.origins)
        if outer.stage == "inputs":
            outer.stage = "layer"
        self._running.append(code)
        try:
            with backend.part(Inspection).stepwise(layer):
                result = run(*given.value[0], **given.value[1])
            if not code.read:  # A torch module reads its weights behind Keras's back.
                for weight in own_weights(layer):
                    self.read(weight)
            made = self.observe(result, "its output", self._new_tap(outer.call, is_output=True))
        except Exception as error:
            self._raised.append((error, call))
            raise
        finally:
            self._running.pop()
            call.parameters = sum(math.prod(weight.shape) for weight in own_weights(layer))
        outer.reachable |= dict.fromkeys(made.origins)
        for origin in () if made.origins else given.origins:
            origin.was_absorbed = True
        return self._end(call, made)

    def watched(self, x: Any, name: str) -> Any:
        if not really_runs():
            return x
        tap = self._new_tap(self._running[-1].call)
        return self._end(self._begin(name, None), self.observe(x, f"the value `{name}`", tap))

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with no_scope(), call_context_restored():  # What `build` assigns must last.
            yield

    def read(self, variable: keras.Variable) -> None:
        if not really_runs():
            return
        code = self._running[-1]
        code.read[id(variable)] = variable
        if id(variable) not in self._used:
            self._used.add(id(variable))
            code.entry.weights.append(variable)

    def added_loss(self, loss: Tensor) -> None:
        self.result_origins += self.observe(loss, "a loss that it adds").origins

    def began(self, site: Site) -> None:
        call = self._running[-1].call
        self._undecided[site] = len(self._choices), call.path if call else ""
        self._choices.append(None)

    def chose(self, site: Site, value: Any) -> None:
        position, path = self._undecided[site]
        self._choices[position] = Choice(site.kind, path, value, site.line)

    def choices(self) -> list[Choice]:
        return [choice for choice in self._choices if choice is not None]

    def call_that_raised(self, error: BaseException | None) -> Call | None:
        # Keras raises a new error at each layer on the way out, with the last as its context.
        chain = []
        while error is not None:
            chain.append(id(error))
            error = error.__context__
        return next((call for raised, call in self._raised if id(raised) in chain), None)

    def observe(self, value: Any, what: str, tap: GradientTap | None = None) -> Observation:
        """Look at the tensors in `value`, which the running code has made or was given."""
        seen, code = Observation(value, [], []), self._running[-1]
        replaced: dict[int, Tensor] = {}
        model_call = next(iter(self.layers), None)
        for x in keras.tree.flatten(value):
            if (form := owner_of(x).describe(x)) is None:
                continue
            y, summary, origin = self.nonfinite_tracker.observe(x, form, code, model_call, what)
            seen.summaries.append(summary)
            if origin is not None:
                seen.origins.append(origin)
            if tap and self._taps_gradients and "float" in form.dtype and not form.sparse:
                y = replaced[id(x)] if id(x) in replaced else tap.tapped(y)
                self.nonfinite_tracker.remember(y, summary, origin)
            if y is not x:
                replaced[id(x)] = y
        if replaced:
            seen.value = map_flat(lambda leaves: [replaced.get(id(x), x) for x in leaves], value)
        return seen

    def _new_tap(self, call: Call | None, is_output: bool = False) -> GradientTap:
        tap = GradientTap(call, is_output)
        if self._taps_gradients:
            self.taps.append(tap)
        return tap

    def _begin(self, name: str, layer: keras.Layer | None) -> Call:
        outer = self._running[-1].call
        path = f"{outer.path}/{name}" if outer else name
        kind = "watch" if layer is None else type(layer).__name__
        call = Call(name, path, kind, len(self._running) - 1)
        self.layers[call] = layer
        return call

    def _end(self, call: Call, made: Observation) -> Any:
        call.outputs = made.summaries
        if any(matches(pattern, call.path) for pattern in self._keep):
            self.kept[call] = as_arrays(made.value)
        return made.value


class _DiscardingScope(NestedScope):
    """Takes this thread's writes and losses. Nothing is copied, and nothing has to be put back."""

    def __init__(self, layers: list[keras.Layer], recorder: Recorder) -> None:
        super().__init__(collect_losses=True)
        self._owners, self._recorder = layers, recorder

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self._recorder.read(variable)
        value = super().get_current_value(variable)
        if value is None and stored_value(variable) is None:
            initialize_deferred_variables()  # Else each read would draw a new initial value.
        # Keras hands a regularizer whatever the scope gives, so None will not do.
        return stored_value(variable) if value is None else value

    def add_loss(self, loss: Tensor) -> None:
        # A layer knows its losses by `id`, and a freed one of an earlier call may have had this.
        self.forget(loss)
        self._recorder.added_loss(loss)
        super().add_loss(loss)

    def forget(self, loss: Tensor) -> None:
        for layer in self._owners:
            forget_loss(layer, loss)


@contextlib.contextmanager
def isolated(model: keras.Layer, recorder: Recorder) -> Iterator[None]:
    layers = flatten_layers(model)
    scope = _DiscardingScope(layers, recorder)
    try:
        with backend.part(Inspection).own_state_restored(model), as_inner_calls(), scope:
            yield
    finally:
        for loss in scope.losses:
            scope.forget(loss)


def as_plain_python(model: keras.Layer) -> contextlib.AbstractContextManager:
    """Keep layers from tracing their own methods, which would hide the values inside."""
    return wrapped(
        [
            Wrapping(
                keras.Layer, "rematerialized_call", _if_listening(lambda _, call, *a, **k: call)
            ),
            *(
                Wrapping(layer, name, _if_listening(method))
                for layer in flatten_layers(model)
                for name, method in backend.part(Inspection).python_methods(layer).items()
            ),
        ]
    )


def _if_listening(plain: Callable) -> Callable[[Callable], Callable]:
    def wrap(usual: Callable) -> Callable:
        def either(*args: Any, **kwargs: Any) -> Any:
            return (usual if call_listener() is None else plain)(*args, **kwargs)

        return either

    return wrap


def watch(x: Value, name: str) -> Value:
    """Give `x` back, and have `inspect_run` list it under `name` like the output of a layer.

    >>> class Square(keras.Layer):
    ...     def call(self, x):
    ...         return ku.watch(x + 1, "shifted") ** 2
    >>> report = ku.inspect_run(Square(name="square"), np.float32([1, 2]), keep=["shifted"])
    >>> report.calls[1].path, report.outputs["shifted"][0].tolist()
    ('square/shifted', [2.0, 3.0])

    In any other run it does nothing, and adds no op to a compiled or exported model.

    Args:
        x: A tensor, or a nested structure of them, inside a layer's `call`.
        name: What the report and `keep` call it.
    """
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string. Received: {summarize(name)}.")
    # `torch.compile` can read the first test, and would have to break its graph at the second.
    if is_anything_patched() and (listener := call_listener()) is not None:
        return listener.watched(x, name)
    return x
