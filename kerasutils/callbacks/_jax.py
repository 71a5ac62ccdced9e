"""The training step on JAX, which is passed the model's state and gives the next one."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import keras

from kerasutils._compat.keras_internals import unstacked_batches_type
from kerasutils.backends.types import Tensor
from kerasutils.callbacks import portable


class Fitting(portable.Fitting):
    def train_step_by_step(
        self, model: keras.Model, train: Callable, observer: portable.Observer, *arguments: Any
    ) -> Any:
        state, iterator = arguments
        unstacked = unstacked_batches_type() if model.steps_per_execution > 1 else None
        first = next(iterator)
        if unstacked is None:
            batches = [first, *itertools.islice(iterator, model.steps_per_execution - 1)]
        else:
            batches = _unstack(first, unstacked)
        for batch in batches:
            observer.before_step(batch, [*state[0], *state[1]])
            logs, state = train(state, iter([batch if unstacked is None else unstacked([batch])]))
            if not observer.after_step(logs):
                break
        return logs, state

    def copier(self) -> Callable[[list[Tensor]], tuple[list[Tensor], Tensor]]:
        return jax.jit(portable.copies_and_sums)


def _unstack(stacked: Any, unstacked: Any) -> list[Any]:
    if isinstance(stacked, unstacked):
        return stacked
    count = len(jax.tree.leaves(stacked)[0])
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(count)]
