"""Telling listeners which way control flow goes, and of each layer call.

A conditional, a loop or a route calls `visit` as it begins, runs each branch or step inside
`Visit.part`, and reports what the data chose with `Visit.chose`. While anyone observes calls,
Keras's way into a layer leads through here too. A thread that is not listening goes straight on.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import keras

from kerasutils._compat.frames import caller_place, running_layers
from kerasutils._compat.keras_internals import (
    BUILD,
    flatten_layers,
    in_shape_inference,
    is_trial_step,
    outermost_call,
)
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils.backends.trace import Purpose, Slot, current_trace, tracing

Kind = Literal["cond", "loop", "route"]

# The line that made each of our own layers. The line of their control flow would be one of ours.
creation_sites: weakref.WeakKeyDictionary[keras.Layer, str] = weakref.WeakKeyDictionary()


# The listeners of all threads. `smart_cond` looks here first, which is quicker than the trace.
open_listeners: list["Listener"] = []


class Site(NamedTuple):
    """One construct in one place. It is the same in an eager run and in a trace of the model."""

    kind: Kind
    layers: tuple[keras.Layer, ...]  # Those that are running, outermost first.
    line: str  # The user's file and line.
    within: "tuple[Site, str] | None"  # The construct around this one, and which part of it.
    occurrence: int  # How often the same layers and line have come before, in that part.


class Listener:
    """Observes the control flow that runs inside `listening`. Override what is of interest."""

    def began(self, site: Site) -> None:
        """A construct has begun."""

    def entered(self, site: Site, label: str, is_traced: bool) -> None:
        """A branch or a step is about to be traced, or else to be run on real values."""

    def chose(self, site: Site, value: Any) -> None:
        """Real values have chosen a branch, a number of steps, or the rows of each branch."""

    def steer(self, site: Site, selector: Any, labels: Sequence[str]) -> Any:
        """Give the selector that the construct is to go by. See `Visit.steer`."""
        return selector


class Place:
    """The part of a construct that is running, or the top level, and what has begun in it."""

    def __init__(self, within: tuple[Site, str] | None = None) -> None:
        self._within, self._call = within, outermost_call()
        self._seen: collections.Counter[tuple] = collections.Counter()

    def next_site(self, kind: Kind) -> Site:
        # A converter may trace the model several times, and each time must give the same sites.
        if self._within is None and self._call is not outermost_call():
            self._call, self._seen = outermost_call(), collections.Counter()
        layers = running_layers()
        key = kind, layers, (layers and creation_sites.get(layers[-1])) or caller_place()
        self._seen[key] += 1
        return Site(*key, self._within, self._seen[key] - 1)


@contextlib.contextmanager
def listening(listener: Listener, purpose: Purpose = Purpose.CHECK) -> Iterator[None]:
    listeners = (*current_trace().listeners, listener)
    open_listeners.append(listener)
    try:
        with tracing(purpose=purpose, listeners=listeners, place=Place()):
            yield
    finally:
        open_listeners.remove(listener)


class Visit:
    """One run of a construct. With no site, nobody is listening."""

    def __init__(self, site: Site | None) -> None:
        self._site = site

    def part(self, label: str, is_traced: bool = False) -> contextlib.AbstractContextManager:
        """Run a branch or a step. Listeners are not told of one whose label is empty."""
        if self._site is None:
            return _NOTHING
        for listener in _listeners(is_traced) if label else ():
            listener.entered(self._site, label, is_traced)
        return tracing(place=Place((self._site, label)))

    def steer(self, selector: Any, labels: Sequence[str]) -> Any:
        """Let a listener overrule a predicate or an index, to force a part that no input takes.

        `selector` is a bool, an int or a tensor of those, and `labels[selector]` the label of the
        part that it picks, or "" for none. A loop passes only the answer to its first test.
        """
        if self._site is not None:
            for listener in _listeners(is_traced=True):
                selector = listener.steer(self._site, selector, labels)
        return selector

    def chose(self, value: Any) -> None:
        if self._site is not None:
            for listener in _listeners(is_traced=False):
                listener.chose(self._site, value)


_NOTHING = contextlib.nullcontext()
NO_VISIT = Visit(None)


def visit(kind: Kind) -> Visit:
    trace = current_trace()
    if not trace.listeners or not _listeners(is_traced=True):
        return NO_VISIT
    site = trace.place.next_site(kind)
    for listener in trace.listeners:
        listener.began(site)
    return Visit(site)


def _listeners(is_traced: bool) -> tuple[Listener, ...]:
    """No listener is told of a run for shapes, nor of the choices in code that may not run."""
    trace = current_trace()
    may_not_happen = not is_traced and trace.region is not None and trace.region.may_not_run
    is_for_shapes = trace.purpose is Purpose.SHAPES or in_shape_inference()
    return () if may_not_happen or is_for_shapes else trace.listeners


_innermost: Slot[keras.Layer | None] = Slot(None)  # The layer whose call was last observed.


class CallListener(Listener):
    """Observes layer calls too, inside `observing_calls`, but not those that only infer shapes."""

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        """Make one call of `layer`, as `run(*args, **kwargs)`, and give its result."""
        return run(*args, **kwargs)

    def building(self) -> contextlib.AbstractContextManager:
        """Make the context in which a layer is built. Calls made there are not observed."""
        return contextlib.nullcontext()

    def watched(self, x: Any, name: str) -> Any:
        """Give the value that `watch` is to return."""
        return x


@contextlib.contextmanager
def observing_calls(listener: CallListener, model: keras.Layer, purpose: Purpose) -> Iterator[None]:
    """Let `listener` observe every layer that this thread calls, be it part of `model` or not."""
    wrappings = [
        Wrapping(keras.Layer, "__call__", _observed),
        Wrapping(keras.Layer, BUILD, _unobserved),
    ]
    # Some layers, such as `TimeDistributed`, go straight to the `call` of a layer that they own.
    wrappings += [
        Wrapping(layer, "call", functools.partial(_observed_if_direct, layer))
        for layer in flatten_layers(model)[1:]
    ]
    with wrapped(wrappings), listening(listener, purpose), _innermost.holding(None):
        yield


def call_listener() -> CallListener | None:
    """Give the innermost listener of this thread that observes calls."""
    for listener in reversed(current_trace().listeners):
        if isinstance(listener, CallListener):
            return None if in_shape_inference() else listener
    return None


def really_runs() -> bool:
    """Whether this code runs on real values, and neither on stand-ins nor in a traced branch."""
    trace = current_trace()
    return trace.purpose is not Purpose.SHAPES and not (trace.region and trace.region.may_not_run)


def without_call_listeners() -> contextlib.AbstractContextManager:
    others = [other for other in current_trace().listeners if not isinstance(other, CallListener)]
    return tracing(listeners=tuple(others))


def _notify(layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
    listener = call_listener()
    if listener is None or _is_symbolic((args, kwargs)):
        return run(*args, **kwargs)
    if isinstance(_innermost.get(), keras.layers.RNN) and is_trial_step():
        with without_call_listeners():
            return run(*args, **kwargs)
    with _innermost.holding(layer):
        return listener.around(layer, run, args, kwargs)


def _is_symbolic(arguments: Any) -> bool:
    return any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(arguments))


def _observed(method: Callable) -> Callable:
    def observed(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if not current_trace().listeners:
            return method(layer, *args, **kwargs)
        return _notify(layer, functools.partial(method, layer), args, kwargs)

    return observed


def _observed_if_direct(layer: keras.Layer, method: Callable) -> Callable:
    def observed(*args: Any, **kwargs: Any) -> Any:
        if not current_trace().listeners or _innermost.get() is layer:
            return method(*args, **kwargs)
        return _notify(layer, method, args, kwargs)

    return observed


def _unobserved(build: Callable) -> Callable:
    def unobserved(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if layer.built or (listener := call_listener()) is None:
            return build(layer, *args, **kwargs)
        with listener.building(), without_call_listeners():
            return build(layer, *args, **kwargs)

    return unobserved
