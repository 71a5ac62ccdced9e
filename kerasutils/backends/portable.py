"""The backend interface, implemented on `keras.ops` for any backend that has no folder here."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from kerasutils.backends.specs import TensorSpec
from kerasutils.backends.types import (
    Conditional,
    Description,
    ExportJob,
    Outcome,
    Size,
    Tensor,
    Unknown,
)

Function = TypeVar("Function", bound=Callable[..., Any])

KERAS_TENSOR = Unknown("it is a `KerasTensor`, which stands for data that has not arrived yet")


def unknown_variable(name: str | None) -> Unknown:
    return Unknown(f"it reads the variable `{name}`" if name else "it reads a variable")


class Backend:
    """What kerasutils needs from a framework.

    The methods that look at a value are called on `owner_of(value)`, so this class answers for
    NumPy's and Keras's own types. The rest are called on the active `backend`.
    """

    # Looking at values

    def is_tensor(self, x: Any) -> bool:
        """Whether `x` is an array, tensor or variable, with or without a value."""
        return isinstance(
            x, np.ndarray | np.generic | keras.KerasTensor | keras.Variable
        ) or ops.is_tensor(x)

    def is_symbolic(self, x: Any) -> bool:
        """Whether `x` is a tensor that has no value yet."""
        return isinstance(x, keras.KerasTensor)

    def is_symbolic_size(self, x: Any) -> bool:
        """Whether `x` is an export's stand-in for a size, or an expression of one."""
        return False

    def describe(self, x: Any) -> Description | None:
        """Describe a tensor or a spec; give None for anything else."""
        if isinstance(x, keras.InputSpec):
            shape = x.shape
            if shape is None and x.ndim is not None:
                sizes = {axis % x.ndim: size for axis, size in x.axes.items()}
                shape = tuple(sizes.get(axis) for axis in range(x.ndim))
            dtype = x.dtype or keras.config.floatx()
        elif isinstance(x, np.ndarray | np.generic):
            shape, dtype = x.shape, "string" if x.dtype.kind in "OSU" else x.dtype.name
        elif self.is_tensor(x):
            shape, dtype = tuple(x.shape), keras.backend.standardize_dtype(x.dtype)
        else:
            return None
        return Description(shape, dtype, getattr(x, "sparse", False), getattr(x, "ragged", False))

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        """Give the value of `x` if it is known now. The array may share memory with `x`."""
        if isinstance(x, keras.KerasTensor):
            return KERAS_TENSOR
        if isinstance(x, keras.Variable):
            return unknown_variable(x.name)
        return self.to_numpy(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        """Read a dense tensor or variable that has a value."""
        return np.asarray(x)

    def device_of(self, x: Tensor) -> str:
        """Name the device that holds `x`, as `keras.device` would."""
        return "cpu:0"

    # Specs and devices

    def tensor_spec(self, x: Any, dynamic_batch: bool, name: str | None) -> Any:
        """Make the spec of a value of this framework's own, or give None to use `make_spec`."""
        return None

    def make_spec(self, description: Description, name: str | None) -> Any:
        """Make the kind of spec that this backend's exporter takes."""
        return TensorSpec(description, name)

    def nearest_dtype(self, dtype: str) -> str:
        """Give `dtype`, or its 32-bit form if this backend has no 64-bit types."""
        return dtype

    def is_gpu_available(self) -> bool:
        return False

    def default_device(self) -> str:
        """Name the device that a new tensor is put on."""
        with self.outside_trace():
            return self.device_of(ops.zeros(()))

    # Sizes. One that is not fixed is whatever stands for it in the framework's own ops.

    def sizes(self, x: Tensor) -> list[Size]:
        return list(ops.shape(x))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Declare the rank of `x`, if that is unknown."""
        return x

    def is_fixed(self, size: Size) -> bool:
        """Whether `size` is an int that holds for every call of the code being traced."""
        return type(size) is int

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return ops.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        """Reshape `axis` into `sizes`, and fail at run time if they do not fit."""
        old = self.sizes(x)
        return self.reshape(x, [*old[:axis], *sizes, *old[axis + 1 :]])

    def round_up(self, size: Size, multiple: int) -> Size:
        return (size + multiple - 1) // multiple * multiple

    def divide(self, size: Size, divisor: Size) -> Size:
        return size // divisor

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        """Lengthen `axis` to `size`, with `value` at the end."""
        padding = self.sizes(x)
        padding[axis] = size - padding[axis]
        return ops.concatenate([x, ops.full(padding, value, x.dtype)], axis)

    def crop_axis(self, x: Tensor, axis: int, size: Size) -> Tensor:
        """Shorten `axis` to `size`, and fail at run time if it is shorter already."""
        return x[(slice(None),) * axis + (slice(size),)]

    # Reducing

    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        """Give the largest or smallest elements along `axis`, and their positions.

        The first of equals wins, or the first NaN, and only it gets a gradient.
        """
        # Each backend's `argmax` of floats has rules of its own.
        extreme = (ops.max if largest else ops.min)(ops.stop_gradient(x), axis, True)
        rank = ops.cast(ops.equal(x, extreme), "int32")
        if keras.backend.is_float_dtype(x.dtype):  # Not every `max` passes a NaN on.
            rank = rank + 2 * ops.cast(ops.isnan(x), "int32")
        positions = ops.expand_dims(ops.argmax(rank, axis), axis)
        found = ops.take_along_axis(x, positions, axis), positions
        return found if keepdims else (ops.squeeze(found[0], axis), ops.squeeze(found[1], axis))

    def sum_integers(self, x: Tensor, axis: int | tuple[int, ...] | None, keepdims: bool) -> Tensor:
        """Sum integers in at least their own width."""
        return ops.sum(x, axis, keepdims)

    # Exporting

    def exporters(self) -> dict[str, list[Callable[[ExportJob], None]]]:
        """Give the ways to write each format, best first. The first that verifies is kept."""
        return {}

    def load_export(self, path: Path) -> Callable[[Any], Any]:
        """Load an export in this framework's own format, as a function of arrays."""
        raise NotImplementedError

    # Branching

    def eager_truth(self, pred: Any) -> bool | None:
        """Decide an eager bool tensor, the commonest predicate, quickly; otherwise give None."""
        return None

    def to_scalar(self, x: Tensor) -> Tensor:
        """Turn a one-element tensor, a variable or a symbolic size into a rank-0 tensor."""
        x = ops.convert_to_tensor(x)
        return ops.reshape(x, ()) if len(x.shape) else x

    def is_traced(self, pred: Tensor) -> bool:
        """Whether a Python `if` on this backend tensor would fail, or be frozen into a trace."""
        return not isinstance(pred, np.ndarray | np.generic)

    def cond(self, conditional: Conditional) -> Outcome:
        """Trace each branch once and return the outcome that the predicate picks.

        With no control flow to call on, this evaluates both branches and selects.
        """
        true, false = conditional.true_fn(), conditional.false_fn()
        conditional.check(true.result, false.result)

        def select(a: Tensor, b: Tensor) -> Tensor:
            return None if a is None else self.select(conditional.pred, a, b)

        extras = {}
        for key in true.extras | false.extras:
            a = true.extras[key] if key in true.extras else conditional.fill(key, true, false)
            b = false.extras[key] if key in false.extras else conditional.fill(key, false, true)
            extras[key] = select(a, b)
        return Outcome(keras.tree.map_structure(select, true.result, false.result), extras)

    def select(self, pred: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if keras.backend.standardize_dtype(a.dtype) == "bool":  # onnxruntime has no such `Where`.
            return ops.logical_or(ops.logical_and(pred, a), ops.logical_and(~pred, b))
        return ops.where(pred, a, b)

    def branch_output(self, leaf: Any) -> Any:
        """Turn a leaf of a run-time branch's result into what `cond` can carry."""
        return ops.convert_to_tensor(leaf)

    def writes_inside_branch(self, variable: keras.Variable) -> bool:
        """Whether `cond` itself makes a write to `variable` conditional."""
        return False

    def agree_across_replicas(self, variable: keras.Variable, old: Tensor, new: Tensor) -> Tensor:
        """Give what every replica stores, after a branch that only some of them may have taken."""
        return new

    def outside_trace(self) -> contextlib.AbstractContextManager:
        """Make a context in which ops run now, even while a function is being traced."""
        return contextlib.nullcontext()

    def freezes_state(self) -> bool:
        """Whether the code running now is being traced, and cannot update a global variable."""
        return False

    def omits_unused_gradients(self) -> bool:
        """Whether a weight that no op reads now would get None, not zero, as its gradient."""
        return False

    def plain_python(self, function: Function) -> Function:
        """Mark `function` so that the framework calls it as written, without rewriting it."""
        return function
