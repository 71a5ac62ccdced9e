"""Telling a listener of each layer call.

While anyone listens, Keras's way into a layer leads through here. A thread that is not listening
goes straight on, and once the last listener has left, none of this runs at all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasutils._compat.keras_internals import BUILD, flatten_layers, in_shape_inference
from kerasutils._compat.patching import Wrapping, is_trial_step, wrapped
from kerasutils._trace.listening import Listener, listening
from kerasutils.backends.trace import Purpose, Slot, current_trace, tracing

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
