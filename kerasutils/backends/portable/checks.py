"""Failing at run time."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.trainer_internals import StepGuard, optimizers_of
from kerasutils.backends import backend, backend_for, onnx_ops, owner_of
from kerasutils.backends.portable.loops import floats
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor, Unknown


class Checks:
    are_in_use = False  # Whether this process has made a check, be it only to infer shapes.

    def begin(self) -> None:
        """Note that a check is being made."""
        self.are_in_use = True

    def known_any(self, pred: Any) -> bool | None:
        """Whether any element of `pred` is true, or None if that is not known yet."""
        value = pred if isinstance(pred, bool) else owner_of(pred).value_of(pred)
        return None if isinstance(value, Unknown) else bool(np.any(value))

    def current_program(self) -> Any:
        """Give something that differs between the functions, branches and loops being traced."""
        return None

    def skips_untaken_code(self) -> bool:
        """Whether `raise_if` in a traced branch or step is sure to act only if that really runs."""
        return False

    def any(self, pred: Any) -> Tensor:
        """Reduce a bool, a comparison of symbolic sizes or a bool tensor to a scalar tensor."""
        if not len(getattr(pred, "shape", ())):
            return ops.cast(backend.ops.to_scalar(pred), "bool")
        if current_target().is_export:  # Some runtimes find a true element in an empty tensor.
            return ops.sum(ops.cast(pred, "int32"), tuple(range(len(pred.shape)))) > 0
        return ops.any(pred)

    def raise_if(self, failed: Tensor, message: str, must_run: bool = False) -> Tensor | None:
        """Raise `message` when the scalar `failed` is true, if the runtime can.

        Give `failed` again, as a tensor that needs the check to have run, or None if it has passed.
        With `must_run`, the check is made even if no output depends on that tensor.
        """
        if current_target().has_assertions:
            return failed
        if onnx_ops.can_record():
            return onnx_ops.record_like("Check", failed, message=message)
        # Such a format has no assertion, but its runtime refuses an index out of range.
        index = ops.reshape(ops.cast(failed, "int32") * 2, (1,))
        found = backend.ops.take(ops.convert_to_tensor(np.arange(2, dtype="int32")), index)
        return failed | ops.not_equal(ops.reshape(found, ()), 0)

    def failures_so_far(self) -> list[Tensor]:
        """Give whether each check in the function being traced has failed, if that goes on."""
        return []

    def spoil(self, x: Tensor, failed: Tensor) -> Tensor:
        """Give `x`, or if `failed`, NaN, the integer furthest from zero, or False."""
        own = backend_for(failed).ops
        if owner_of(x) is not owner_of(failed):  # In `tf.data`, Keras's ops are of no use.
            x = (
                ops.convert_to_tensor(x)
                if own is backend.ops
                else own.constant(np.asarray(x), failed)
            )
        dtype = str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.")
        if "int" in dtype:
            return own.where(~failed, x, extreme_of(dtype))
        if "float" in dtype or "complex" in dtype:
            # A product, so that the gradient is the identity's, and is spoiled too.
            return x * own.cast(own.where(~failed, own.cast(~failed, "float32"), math.nan), dtype)
        return x & ~failed if dtype == "bool" else x

    def can_raise(self) -> bool:
        """Whether a failed check is sure to raise, if any output depends on it."""
        return False

    def step_guard(self, model: keras.Model, kind: str) -> StepGuard:
        """Make what raises a failed check in a step of `model`, and undoes that step."""
        return StepGuard(model, kind)

    def copier(self) -> Callable[[list[Tensor]], tuple[list[Tensor], Tensor]]:
        """Make a function that copies what variables hold, and gives the floats' sums."""

        def copy(values: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            sums = [ops.sum(ops.cast(x, "float32")) for x in floats(values)]
            return list(map(ops.copy, values)), ops.stack([ops.zeros((), "float32"), *sums])

        return copy


def trained_variables(model: keras.Model) -> list[keras.Variable]:
    """Give the variables that an update writes: the trainable ones, and those of the optimizers."""
    return model.trainable_variables + [v for x in optimizers_of(model) for v in x.variables]


def extreme_of(dtype: str) -> int:
    limits = np.iinfo(dtype)
    return limits.min or limits.max
