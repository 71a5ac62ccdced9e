"""Optional dependencies."""

import importlib
from types import ModuleType

import keras


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        lighter = f", or the lighter `onnx-{keras.backend.backend()}`" if extra == "onnx" else ""
        raise ImportError(
            f"This needs `{module}`, which comes with the `{extra}` extra of kerasutils{lighter}. "
            f'In the checkout, run `pip install ".[{extra}]"`.'
        ) from error
