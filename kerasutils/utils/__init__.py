"""Conditionals, constants, symbolic checks, specs, shapes and devices."""

from kerasutils.utils.conditionals import in_train_phase, smart_case, smart_cond, smart_switch
from kerasutils.utils.constants import constant_value, explain_constant
from kerasutils.utils.devices import default_device, device_of, is_gpu_available
from kerasutils.utils.specs import get_tensor_spec, inputs_like
from kerasutils.utils.symbolic import are_all_symbolic_tensors, is_symbolic_tensor

__all__ = [
    "are_all_symbolic_tensors",
    "constant_value",
    "default_device",
    "device_of",
    "explain_constant",
    "get_tensor_spec",
    "in_train_phase",
    "inputs_like",
    "is_gpu_available",
    "is_symbolic_tensor",
    "smart_case",
    "smart_cond",
    "smart_switch",
]
