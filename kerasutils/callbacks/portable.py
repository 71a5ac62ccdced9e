"""Standing between `fit` and its training step, to see each batch and the weights that meet it."""

from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras import ops

from kerasutils.backends.types import Tensor


class Observer(Protocol):
    def before_step(self, batch: Any, values: list[Tensor] | None) -> None:
        """`values` are the trainable variables' and then the others', if they do not hold them."""

    def after_step(self, logs: dict[str, Any]) -> bool:
        """Say whether to take another step."""


def copies_and_sums(values: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    floats = [x for x in values if keras.backend.is_float_dtype(x.dtype)]
    sums = [ops.sum(ops.cast(x, "float32")) for x in floats]
    return [ops.copy(x) for x in values], ops.stack([ops.zeros((), "float32"), *sums])


class Fitting:
    def train_step_by_step(
        self, model: keras.Model, train: Callable, observer: Observer, *arguments: Any
    ) -> Any:
        """Do what `train(*arguments)`, the model's `train_function`, does, one batch at a time."""
        (batches,) = arguments
        for batch in batches:
            observer.before_step(batch, None)
            if not observer.after_step(logs := train([batch])):
                break
        return logs

    def whole_batch(self, model: keras.Model, batch: Any) -> Any:
        """Give a batch that an observer has seen in the form that `train_step` takes."""
        return batch

    def copier(self) -> Callable[[list[Tensor]], tuple[list[Tensor], Tensor]]:
        """Make a function that copies tensors, and gives a vector of the float ones' sums."""
        return copies_and_sums
