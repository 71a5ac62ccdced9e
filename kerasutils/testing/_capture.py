"""Seeing what the layers of a model are called with, and what they give."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask
from kerasutils._probing.comparing import flat_arrays
from kerasutils._trace.calls import CallListener, hearing_calls
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import Purpose
from kerasutils.testing._watch import stock_loop
from kerasutils.testing.portable import Harness


class Call(NamedTuple):
    layer: keras.Layer
    args: tuple  # With arrays in place of tensors.
    kwargs: dict[str, Any]  # With the masks that Keras fills in.
    outputs: list[np.ndarray]  # Empty if the call raised.
    loop: str | None  # The stock loop that it was made in.


class Run(NamedTuple):
    calls: list[Call]  # In the order that they ended.
    has_ended: bool  # If not, the model raised, and its checks will say why.


def _is_tensor(x: Any) -> bool:
    return owner_of(x).is_tensor(x)


def _to_host(x: Any) -> Any:
    return flat_arrays(x)[0] if _is_tensor(x) else x


def _filled_masks(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give the arguments in which Keras hands `call` the masks of its inputs."""
    parameters = inspect.signature(layer.call).parameters
    given = dict(zip(parameters, args, strict=False)) | kwargs
    inputs = {k: x for k, x in given.items() if any(map(_is_tensor, keras.tree.flatten(x)))}
    masks = {
        f"{name}_mask" if len(inputs) > 1 else "mask": keras.tree.map_structure(get_mask, x)
        for name, x in inputs.items()
    }
    return {name: x for name, x in masks.items() if name in parameters and given.get(name) is None}


class _Recorder(CallListener):
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        if any(owner_of(x).is_symbolic(x) for x in keras.tree.flatten((args, kwargs))):
            return run(*args, **kwargs)
        arguments = args, kwargs | _filled_masks(layer, args, kwargs)
        host_args, host_kwargs = keras.tree.map_structure(_to_host, arguments)
        call = Call(layer, host_args, host_kwargs, [], stock_loop())
        try:
            result = run(*args, **kwargs)
            call.outputs.extend(flat_arrays(list(filter(_is_tensor, keras.tree.flatten(result)))))
            return result
        finally:
            self.calls.append(call)


def calls_in(model: keras.Layer, run: Callable[[], Any]) -> Run:
    """Give the calls that `run` makes of `model` and its layers. The model keeps its state."""
    hearing = hearing_calls(recorder := _Recorder(), model, Purpose.CHECK)
    with hearing, contextlib.suppress(Exception), keras.StatelessScope():
        backend.part(Harness).uncompiled(lambda _: run())([])
        return Run(recorder.calls, has_ended=True)
    return Run(recorder.calls, has_ended=False)
