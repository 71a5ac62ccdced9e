"""Optional dependencies."""

import importlib
import os
from types import ModuleType

import keras

# onnxruntime and OpenVINO send usage data unless these are set. OpenVINO reads its own again at
# each message, so they stay set.
NO_USAGE_DATA = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    if extra in ("onnx", "openvino"):  # A converter may import a runtime by itself.
        for switch in NO_USAGE_DATA:
            os.environ.setdefault(switch, "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        lighter = f", or the lighter `onnx-{keras.backend.backend()}`" if extra == "onnx" else ""
        raise ImportError(
            f"This needs `{module}`, which comes with the `{extra}` extra of kerasutils{lighter}. "
            f'In the checkout, run `pip install ".[{extra}]"`.'
        ) from error
