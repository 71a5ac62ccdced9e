"""Saying why a converter cannot be used: its version, or the layer of an op that it fails on."""

import importlib.metadata
import inspect
import re
import traceback
from types import ModuleType
from typing import Any

import keras
from packaging.specifiers import SpecifierSet

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.upstream import require

# We repair what these write by their undocumented parts. pyproject.toml has the same ranges.
SUPPORTED = {"jax2onnx": ">=0.17,<0.21", "tf2onnx": ">=1.17,<1.18"}


def require_converter(name: str) -> ModuleType:
    """Import a converter, or say which versions of it work."""
    converter, wanted = require(name, "onnx"), SUPPORTED[name]
    found = importlib.metadata.version(name)
    if not SpecifierSet(wanted).contains(found, prereleases=True):
        raise ImportError(
            f"kerasutils exports to ONNX with {name}{wanted}, but {name} {found} is installed. "
            f'Upgrade kerasutils, or run `pip install "{name}{wanted}"`.'
        )
    return converter


def unsupported_op(converter: str, op: str, scope: str, model: keras.Layer) -> ValueError:
    """Make the error. `scope` is the op's name scope, such as "model/dense_1/MatMul"."""
    layers = {layer.name: layer for layer in flatten_layers(model)}
    parts = reversed(scope.split("/"))
    # TensorFlow numbers a scope that is opened again, as Keras does with each.
    if converter == "tf2onnx":
        names = [name for part in parts for name in (re.sub(r"_\d+$", "", part), part)]
    else:
        names = list(parts)
    layer = next((layers[name] for name in names if name in layers), model)
    function = inspect.unwrap(layer.function if type(layer) is keras.layers.Lambda else layer.call)
    place = ""
    if hasattr(function, "__code__") and not is_library(function.__module__):
        place = f", {function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    return ValueError(
        f"{converter} cannot convert the op `{op}` of the layer `{layer.name}` "
        f"({type(layer).__name__}{place}). Write it with other ops, or export to another format "
        "or from another backend."
    )


def nodes_in_traceback(error: BaseException, kind: type) -> list[Any]:
    """Find the nodes of a `kind` that were being converted at `error`, outermost first."""
    found: list[Any] = []
    cause: BaseException | None = error
    while cause is not None:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            found += [x for x in frame.f_locals.values() if isinstance(x, kind)][:1]
        cause = cause.__cause__
    return found
