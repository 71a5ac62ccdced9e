"""Naming the layer of an op that a converter fails on, once the layer's code has long returned."""

import re
import traceback
from typing import Any

import keras

from kerasutils.backends.keras_internals import flatten_layers


def unconverted(converter: str, op: str, scope: str, model: keras.Layer) -> ValueError:
    """Make the error. `scope` is the op's name scope, such as "model/dense_1/MatMul"."""
    layers = {layer.name: layer for layer in flatten_layers(model)}
    parts = reversed(scope.split("/"))
    # TensorFlow numbers a scope that is opened again, as Keras does with each.
    if converter == "tf2onnx":
        names = [name for part in parts for name in (re.sub(r"_\d+$", "", part), part)]
    else:
        names = list(parts)
    layer = next((layers[name] for name in names if name in layers), model)
    return ValueError(
        f"{converter} cannot convert the op `{op}` of the layer `{layer.name}` "
        f"({type(layer).__name__}). Write it with other ops, or export to another format or from "
        "another backend."
    )


def last_in_hand(error: BaseException, kind: type) -> Any:
    """Find the last `kind` of node that a function was working on when `error` arose, or None."""
    found, cause = None, error
    while cause is not None:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            found = next((x for x in frame.f_locals.values() if isinstance(x, kind)), found)
        cause = cause.__cause__  # type: ignore[assignment]
    return found
