"""Shape and conditional logic for custom Keras 3 layers, the same on TensorFlow, JAX and torch.

Importing the package registers all that a saved model may name.
"""

from kerasutils import layers
from kerasutils.utils import (
    are_all_symbolic_tensors,
    constant_value,
    default_device,
    device_of,
    explain_constant,
    get_tensor_spec,
    in_train_phase,
    inputs_like,
    is_gpu_available,
    is_symbolic_tensor,
    smart_case,
    smart_cond,
    smart_switch,
)

__version__ = "0.1.0"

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
    "layers",
    "smart_case",
    "smart_cond",
    "smart_switch",
]
