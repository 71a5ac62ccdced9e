"""Shape and conditional logic for custom Keras 3 layers, the same on TensorFlow, JAX and torch.

Importing the package registers all that a saved model may name. The rest loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kerasutils import layers, sparse, torchlike
from kerasutils.utils import (
    apply_op,
    are_all_symbolic_tensors,
    assert_shapes,
    at,
    autograph,
    bucket_by_length,
    compress,
    constant_value,
    crop_like,
    default_device,
    device_of,
    dim_size,
    error_if,
    explain_constant,
    for_tf_data,
    get_tensor_spec,
    in_train_phase,
    inputs_like,
    is_gpu_available,
    is_symbolic_tensor,
    merge_dims,
    pack,
    pad_to_multiple,
    ragged_dot,
    rearrange,
    reduce,
    repeat,
    repeat_each,
    sequence_mask,
    shape_list,
    smart_case,
    smart_cond,
    smart_route,
    smart_scan,
    smart_switch,
    smart_while,
    split_dim,
    unpack,
    with_mask,
)

if TYPE_CHECKING:
    from kerasutils import callbacks, export, inspection  # noqa: F401
    from kerasutils.export import export_model, load_export
    from kerasutils.inspection import inspect_run, watch

__version__ = "0.1.0"

__all__ = [
    "apply_op",
    "are_all_symbolic_tensors",
    "assert_shapes",
    "at",
    "autograph",
    "bucket_by_length",
    "callbacks",
    "compress",
    "constant_value",
    "crop_like",
    "default_device",
    "device_of",
    "dim_size",
    "error_if",
    "explain_constant",
    "export_model",
    "for_tf_data",
    "get_tensor_spec",
    "in_train_phase",
    "inputs_like",
    "inspect_run",
    "is_gpu_available",
    "is_symbolic_tensor",
    "layers",
    "load_export",
    "merge_dims",
    "pack",
    "pad_to_multiple",
    "ragged_dot",
    "rearrange",
    "reduce",
    "repeat",
    "repeat_each",
    "sequence_mask",
    "shape_list",
    "smart_case",
    "smart_cond",
    "smart_route",
    "smart_scan",
    "smart_switch",
    "smart_while",
    "sparse",
    "split_dim",
    "torchlike",
    "unpack",
    "watch",
    "with_mask",
]

_LATER = {
    "callbacks": (),
    "export": ("export_model", "load_export"),
    "inspection": ("inspect_run", "watch"),
}


def _load_later(name: str) -> Any:
    for package, names in _LATER.items():
        if name == package or name in names:
            module = importlib.import_module(f"{__name__}.{package}")
            return globals().setdefault(name, module if name == package else getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _load_later


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
