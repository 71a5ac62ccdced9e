"""The export formats, each named here and nowhere else. Internal: this is not public API."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from kerasutils.backends import backend, loaders, openvino
from kerasutils.backends.types import Writer


class Format(NamedTuple):
    name: str
    suffix: str
    is_folder: bool
    backends: str  # Which backends write it, in words.
    # The active backend's ways to write it, best first. The first that verifies is kept.
    writers: Callable[[], tuple[Writer, ...]]
    # Opens an artifact on the CPU, given its input and output names, as a function of arrays.
    load: Callable[[Path, Sequence[str], Sequence[str]], Callable[[Any], Any]]
    needs: tuple[str, str] | None = None  # The runtime's module, and the extra that brings it.
    companions: tuple[str, ...] = ()  # The suffixes of further files beside the first.
    is_checked: bool = True  # Whether the checker's "export" tries it. Some lack many common ops.

    @property
    def keeps_state(self) -> bool:
        return all(writer.keeps_state for writer in self.writers())


FORMATS = (
    Format(
        "tf_saved_model",
        suffix="",
        is_folder=True,
        backends="TensorFlow and JAX",
        writers=lambda: backend.export.saved_model,
        load=loaders.load_saved_model,
    ),
    Format(
        "torch",
        suffix=".pt2",
        is_folder=False,
        backends="torch",
        writers=lambda: backend.export.torch_program,
        load=loaders.load_torch_program,
    ),
    Format(
        "onnx",
        suffix=".onnx",
        is_folder=False,
        backends="all three",
        writers=lambda: backend.export.onnx,
        load=loaders.load_onnx,
        needs=("onnxruntime", "onnx"),
    ),
    Format(
        "litert",
        suffix=".tflite",
        is_folder=False,
        backends="TensorFlow and JAX",
        writers=lambda: backend.export.litert,
        load=loaders.load_litert,
        needs=("ai_edge_litert.interpreter", "litert"),
        is_checked=False,
    ),
    Format(
        "openvino",
        suffix=".xml",
        is_folder=False,
        backends="all three",
        writers=lambda: openvino.through_onnx(backend.export.onnx),
        load=loaders.load_openvino,
        needs=("openvino", "openvino"),
        companions=(".bin",),
        is_checked=False,
    ),
)


def available_formats() -> list[Format]:
    """List the formats that the active backend writes, its framework's own first."""
    return [format for format in FORMATS if format.writers()]


def find_format(name: str) -> Format:
    for format in available_formats():
        if format.name == name:
            return format
    pairs = ", ".join(f'"{format.name}" on {format.backends}' for format in FORMATS)
    raise ValueError(
        f"The format {name!r} cannot be exported on the {keras.backend.backend()} backend. "
        f"These work: {pairs}. A `.keras` file carries a model to another backend."
    )
