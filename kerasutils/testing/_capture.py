"""Seeing what the layers of a model are called with, and what they give."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._probing.comparing import flat_arrays
from kerasutils.backends import backend, owner_of
from kerasutils.backends.keras_internals import flatten_layers, in_shape_inference


class Call(NamedTuple):
    layer: keras.Layer
    args: tuple  # With arrays in place of tensors.
    kwargs: dict[str, Any]
    outputs: list[np.ndarray]  # Empty if the call raised.


def _to_host(x: Any) -> Any:
    return flat_arrays(x)[0] if owner_of(x).is_tensor(x) else x


def calls_in(model: keras.Layer, run: Callable[[], Any]) -> list[Call]:
    """Give the calls that `run` makes, in the order that they end. The model keeps its state."""
    calls: list[Call] = []

    def watched(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def watcher(*args: Any, **kwargs: Any) -> Any:
            leaves = keras.tree.flatten((args, kwargs))
            if in_shape_inference() or any(owner_of(x).is_symbolic(x) for x in leaves):
                return call(*args, **kwargs)
            host_args, host_kwargs = keras.tree.map_structure(_to_host, (args, kwargs))
            record = Call(layer, host_args, host_kwargs, [])
            try:
                result = call(*args, **kwargs)
                record.outputs.extend(
                    flat_arrays([y for y in keras.tree.flatten(result) if owner_of(y).is_tensor(y)])
                )
                return result
            finally:
                calls.append(record)

        return watcher

    with contextlib.ExitStack() as stack:
        for layer in flatten_layers(model):
            stack.enter_context(_with_call(layer, watched(layer, layer.call)))
        # The checks of the layer that raised will report the error.
        with contextlib.suppress(Exception), keras.StatelessScope():
            backend.harness.uncompiled(lambda _: run())([])
    return calls


@contextlib.contextmanager
def _with_call(layer: keras.Layer, call: Callable[..., Any]) -> Iterator[None]:
    own = vars(layer).get("call")
    vars(layer)["call"] = call
    try:
        yield
    finally:
        del vars(layer)["call"]
        if own is not None:
            vars(layer)["call"] = own
