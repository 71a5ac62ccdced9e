"""Looking at one value, and the active backend's devices, specs and tracing state."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, StandIn, Tensor, Unknown

_KERAS_TENSOR = Unknown("it is a `KerasTensor`, which stands for data that has not arrived yet")
# Cached, since NumPy takes as long to name a dtype as to run a small op.
name_of = functools.cache(operator.attrgetter("name"))


class Values:
    """Reached through `owner_of(x)`, so it does not depend on which backend is active."""

    def is_tensor(self, x: Any) -> bool:
        """Whether `x` is an array, tensor or variable, with or without a value."""
        return isinstance(
            x, np.ndarray | np.generic | keras.KerasTensor | keras.Variable
        ) or ops.is_tensor(x)

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, keras.Variable)

    def is_symbolic(self, x: Any) -> bool:
        """Whether `x` is a tensor that has no value yet."""
        return isinstance(x, keras.KerasTensor)

    def is_symbolic_size(self, x: Any) -> bool:
        """Whether `x` is a stand-in for a size that is kept open, or an expression of one."""
        return type(x) is StandIn

    def describe(self, x: Any) -> Description | None:
        """Describe a tensor or a spec; give None for anything else."""
        if isinstance(x, keras.InputSpec):
            shape = x.shape
            if shape is None and x.ndim is not None:
                sizes = {axis % x.ndim: size for axis, size in x.axes.items()}
                shape = tuple(sizes.get(axis) for axis in range(x.ndim))
            dtype = x.dtype or keras.config.floatx()
        elif isinstance(x, np.ndarray | np.generic):
            shape, dtype = x.shape, "string" if x.dtype.kind in "OSU" else name_of(x.dtype)
        elif self.is_tensor(x):
            shape, dtype = tuple(x.shape), keras.backend.standardize_dtype(x.dtype)
        else:
            return None
        return Description(shape, dtype, getattr(x, "sparse", False), getattr(x, "ragged", False))

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        """Give the value of `x` if it is known now. The array may share memory with `x`."""
        if isinstance(x, keras.KerasTensor):
            return _KERAS_TENSOR
        if isinstance(x, keras.Variable):
            return Unknown.variable(x.name)
        return self.to_numpy(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        """Read a dense tensor or variable that has a value."""
        return np.asarray(x)

    def device_of(self, x: Tensor) -> str:
        """Name the device that holds `x`, as `keras.device` would."""
        return "cpu:0"


class TensorSpec(keras.InputSpec):
    """An `InputSpec` that compares by value and remembers whether its tensor was sparse."""

    def __init__(self, description: Description, name: str | None = None) -> None:
        super().__init__(dtype=description.dtype, shape=description.shape, name=name)
        self.sparse = description.sparse
        self.ragged = description.ragged

    def _fields(self) -> tuple:
        return (self.shape, self.dtype, self.name, self.sparse, self.ragged)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        layout = ", sparse=True" * self.sparse + ", ragged=True" * self.ragged
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype!r}, name={self.name!r}{layout})"


class Runtime:
    def is_gpu_available(self) -> bool:
        return False

    def to_default_device(self, x: Any) -> Any:
        """Move a tensor to the device of new ones, if the framework's ops would not do so."""
        return x

    def xla_can_read(self, variable: keras.Variable) -> bool:
        return True

    def random_state(self) -> Callable[[], None]:
        """Give a function that sets the framework's own generator to the state that it has now.

        On torch, dropout with no seed draws from that generator.
        """
        return lambda: None

    def draw_uniform(self, generator: keras.random.SeedGenerator) -> Tensor:
        """Draw one float32 from [0, 1), the same one whether or not the code is compiled."""
        return keras.random.uniform((), dtype="float32", seed=generator)

    def native_spec(self, x: Any, dynamic_batch: bool, name: str | None) -> Any:
        """Make the spec of a value of this framework's own, or give None to use `make_spec`."""
        return None

    def make_spec(self, description: Description, name: str | None) -> Any:
        """Make the kind of spec that this backend's exporter takes."""
        return TensorSpec(description, name)

    def nearest_dtype(self, dtype: str) -> str:
        """Give `dtype`, or its 32-bit form if this backend has no 64-bit types."""
        return dtype

    def to_tensor(self, x: Any, dtype: str | None = None) -> Tensor:
        """Convert an array or a number, with all 64 bits wherever Keras's mode has them."""
        tensor = keras.ops.convert_to_tensor(x, dtype)
        if isinstance(x, np.ndarray | np.generic) and x.dtype.name in ("int64", "uint64"):
            found = keras.backend.standardize_dtype(tensor.dtype)
            if found.endswith("int32") and (lost := np.extract(x.astype(found) != x, x)).size:
                raise ValueError(
                    f"The integer {lost[0]} needs 64 bits, and Keras would cut it to 32. Call "
                    '`keras.config.set_x64_mode("explicit_x64")` first.'
                )
        return tensor

    def own_copy(self, x: Tensor) -> Tensor:
        """Give `x` as a tensor that a loop's body may change in place, with no effect on `x`."""
        return x

    def checkpointed_run(self) -> tuple[int, bool] | None:
        """Say if the backward pass may run this Python again, as it does in torch's checkpoints.

        If so, give a number that is the same in both runs, and whether this is the later one.
        """
        return None

    def full_precision(self) -> contextlib.AbstractContextManager:
        """Make a context in which a GPU does not round float32 products to TF32."""
        return contextlib.nullcontext()

    def outside_trace(self) -> contextlib.AbstractContextManager:
        """Make a context in which ops run now, even while a function is being traced."""
        return contextlib.nullcontext()

    def name_scope(self, name: str | None) -> contextlib.AbstractContextManager:
        """Make a context whose ops carry `name` in the graph. Weights keep their paths."""
        return contextlib.nullcontext()

    def has_run_time_sizes(self) -> bool:
        """Whether the code being traced may hold a size that depends on data."""
        return False

    def is_for_converter(self) -> bool:
        """Whether `export_model` or Keras's `model.export` is tracing. Converters know few ops."""
        return current_target().is_export

    def without_data(self) -> contextlib.AbstractContextManager:
        """Make a context for shape inference, in which no op of Keras's allocates real memory."""
        return contextlib.nullcontext()
