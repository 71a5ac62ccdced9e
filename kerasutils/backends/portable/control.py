"""The framework's own control flow."""

from typing import Any

import keras
import numpy as np

from kerasutils.backends import backend, backend_for
from kerasutils.backends.types import Conditional, Outcome, Size, Tensor


class Control:
    promotes_dtypes = True  # Whether Python's operators take tensors of two different dtypes.
    has_mutable_variables = True  # Whether a gradient stops at a variable that was assigned.

    def eager_truth(self, pred: Any) -> bool | None:
        """Decide an eager tensor, the commonest predicate, quickly; otherwise give None."""
        return None

    def read_together(self, preds: list[Any]) -> list[Any]:
        """Give `preds`, perhaps with the eager tensors as bools, after one wait for the device."""
        return preds

    def comparable(self, size: Size) -> Any:
        """Give a size that is not fixed in a form whose comparisons are tensors."""
        own = backend_for(size).ops
        return own.cast(own.to_scalar(size), "int32")

    def fold(self, pred: Tensor) -> Tensor:
        """Give the value of a traced predicate that `value_of` does not know, or else `pred`."""
        return pred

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
            return None if a is None else backend.ops.select(conditional.pred, a, b)

        effects = list(true.effects | false.effects)
        values = map(select, true.carried(effects, false), false.carried(effects, true))
        result = keras.tree.map_structure(select, true.result, false.result)
        return Outcome(result, dict(zip(effects, values, strict=True)))

    def branch_output(self, leaf: Any) -> Any:
        """Turn a leaf of a run-time branch's result into what `cond` can carry."""
        return backend.runtime.to_tensor(leaf)

    def writes_inside_branch(self, variable: keras.Variable) -> bool:
        """Whether `cond` itself makes a write to `variable` conditional."""
        return False

    def misses_writes_to(self, variable: keras.Variable) -> bool:
        """Whether the step being traced calls a traced function that reads `variable` itself."""
        return False

    def read_before_trace(self, variable: keras.Variable) -> Tensor | None:
        """Give the tensor that stands for `variable` in the code being traced, if it needs one."""
        return None

    def as_read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        """Give `value`, which stands for a trainable `variable`, so that a gradient finds it."""
        return value

    def agree_across_replicas(self, variable: keras.Variable, old: Tensor, new: Tensor) -> Tensor:
        """Give what every replica stores, after a branch that only some of them may have taken."""
        return new

    def omits_unused_gradients(self) -> bool:
        """Whether a weight that no op reads now would get None, not zero, as its gradient."""
        return False

    def waits_for_every_gradient(self) -> bool:
        """Whether other processes would wait for the gradient of a weight that no op reads now."""
        return False

    def together(self, tensors: list[Tensor]) -> list[Tensor]:
        """Give `tensors` through one op, so that each seems to follow from all of them."""
        return tensors

    def hide(self, x: Tensor) -> Tensor:
        """Give a traced `x` as a tensor whose value neither `value_of` nor `fold` can tell."""
        return x
