"""The public functions, one module for each topic."""

from kerasutils.utils.applying import apply_op
from kerasutils.utils.buckets import bucket_by_length
from kerasutils.utils.checks import assert_shapes, error_if
from kerasutils.utils.conditionals import in_train_phase, smart_case, smart_cond, smart_switch
from kerasutils.utils.constants import constant_value, explain_constant
from kerasutils.utils.control_flow import autograph
from kerasutils.utils.devices import default_device, device_of, is_gpu_available
from kerasutils.utils.indexing import at, compress, repeat_each
from kerasutils.utils.loops import smart_scan, smart_while
from kerasutils.utils.packing import pack, unpack
from kerasutils.utils.patterns import rearrange, reduce, repeat
from kerasutils.utils.pipelines import for_tf_data
from kerasutils.utils.ragged import ragged_dot
from kerasutils.utils.routing import smart_route
from kerasutils.utils.sequences import sequence_mask, with_mask
from kerasutils.utils.shapes import (
    crop_like,
    dim_size,
    merge_dims,
    pad_to_multiple,
    shape_list,
    split_dim,
)
from kerasutils.utils.specs import get_tensor_spec, inputs_like
from kerasutils.utils.symbolic import are_all_symbolic_tensors, is_symbolic_tensor

__all__ = [
    "apply_op",
    "are_all_symbolic_tensors",
    "assert_shapes",
    "at",
    "autograph",
    "bucket_by_length",
    "compress",
    "constant_value",
    "crop_like",
    "default_device",
    "device_of",
    "dim_size",
    "error_if",
    "explain_constant",
    "for_tf_data",
    "get_tensor_spec",
    "in_train_phase",
    "inputs_like",
    "is_gpu_available",
    "is_symbolic_tensor",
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
    "split_dim",
    "unpack",
    "with_mask",
]
