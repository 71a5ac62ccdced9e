"""The training step on TensorFlow, which takes its batches from an iterator."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasutils.backends.types import Tensor
from kerasutils.callbacks import portable


class Fitting(portable.Fitting):
    def train_step_by_step(
        self, model: keras.Model, train: Callable, observer: portable.Observer, *arguments: Any
    ) -> Any:
        iterator = iter(arguments[0])
        # `next` raises the `StopIteration` by which `fit` learns that the data has run out.
        batches = [next(iterator), *itertools.islice(iterator, model.steps_per_execution - 1)]
        return super().train_step_by_step(model, train, observer, batches)

    def whole_batch(self, model: keras.Model, batch: Any) -> Any:
        def joined(x: Any) -> Any:
            parts = model.distribute_strategy.experimental_local_results(x)
            if parts[0] is None or isinstance(parts[0], tf.experimental.Optional):
                return None  # `tf.data` has no None, so Keras sends an empty `Optional` for one.
            return parts[0] if len(parts) == 1 else tf.concat(parts, 0)

        return tf.nest.map_structure(joined, batch)

    def copier(self) -> Callable[[list[Tensor]], tuple[list[Tensor], Tensor]]:
        def copy(variables: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            return portable.copies_and_sums(list(map(tf.identity, variables)))

        return tf.function(copy, autograph=False)
