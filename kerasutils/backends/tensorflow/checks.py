"""Failing at run time on TensorFlow. These use its own ops, since `tf.data` needs them too."""

import math
import re
from typing import Any

import tensorflow as tf

from kerasutils.backends.portable import checks
from kerasutils.backends.tensorflow.internals import is_branch_or_step, xla_context
from kerasutils.backends.tensorflow.xla_cond import follows_from_sizes
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


class Checks(checks.Checks):
    def current_program(self) -> Any:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def skips_untaken_code(self) -> bool:
        return not tf.executing_eagerly() and xla_context() is None

    def any(self, pred: Any) -> Tensor:
        if current_target().is_export:
            return super().any(pred)
        return tf.reduce_any(pred)

    def raise_if(self, failed: Tensor, message: str) -> Tensor | None:
        if not current_target().has_assertions:
            return super().raise_if(failed, message)
        if xla_context() is None:
            passed = ~failed
        elif follows_from_sizes(failed) and not is_branch_or_step(failed.graph):
            # XLA drops assertions, but it knows the sizes, and names the op that it cannot compile.
            name = re.sub(r"[^A-Za-z0-9]+", "_", message).strip("_") or "check"
            passed = tf.size(tf.fill([-tf.cast(failed, tf.int32)], 0, name=name)) == 0
        else:
            return failed
        with tf.control_dependencies([tf.raw_ops.Assert(condition=passed, data=[message])]):
            return tf.identity(failed)

    def spoil(self, x: Tensor, failed: Tensor) -> Tensor:
        x = tf.convert_to_tensor(x)
        if x.dtype.is_floating or x.dtype.is_complex:
            return x * tf.cast(tf.where(failed, math.nan, 1.0), x.dtype)
        if x.dtype.is_integer:
            return tf.where(failed, tf.constant(checks.extreme_of(x.dtype.name), x.dtype), x)
        return x & ~failed if x.dtype.is_bool else x
