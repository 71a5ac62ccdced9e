"""Whether the layer can be trained."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import (
    Failure,
    Needs,
    check,
    first_not_finite,
    not_finite,
    step,
)
from kerasutils.testing._checks.gradients import skip_without_gradients
from kerasutils.testing._checks.sizes import other_lengths, works
from kerasutils.testing._example import Example, unwrapped
from kerasutils.testing.portable import Harness


class _Trainee(keras.Model):
    """Puts a weight before the layer and a loss after it, so that gradients pass through."""

    def __init__(self, example: Example, layer: keras.Layer) -> None:
        super().__init__(name="trainee")
        self.scale = self.add_weight(shape=(1, 1), initializer="ones", autocast=False)
        self.subject = layer
        self.apply_subject = example.flat_call

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        # A matrix product, since some of XLA's faults show only after one, as after a `Dense`.
        inputs = [
            ops.matmul(x[..., None], ops.cast(self.scale, x.dtype))[..., 0] if is_float(x) else x
            for x in keras.tree.flatten(inputs)
        ]
        outputs = filter(is_float, self.apply_subject(self.subject, inputs, training=training))
        # Bounded, so that large outputs do not make the steps diverge.
        terms = (ops.mean(ops.sin(ops.cast(y, "float32"))) for y in outputs)
        loss = sum(terms, ops.sum(self.scale))
        self.add_loss(loss)
        return loss


@check(
    Needs.CALL
    | Needs.FINITE
    | Needs.DRAWS
    | Needs.INFERENCE
    | Needs.WEIGHTS
    | Needs.COMPILING
    | Needs.GRADIENTS
    | Needs.OPEN_SIZES
)
def training(case: Case) -> None:
    skip_without_gradients()
    for example, *others in case.families():
        batches = [example.batch, *(other.batch for other in others or [example])]
        where = "in a training step with `jit_compile={}`".format
        if backend.part(Harness).haste() is None:  # Otherwise both steps would be the same program.
            train(case, example, batches, jit_compile=False, where=where(False))
        if backend.part(Harness).compilers:
            batches += _other_sizes(case, example)
            train(case, example, batches, jit_compile=True, where=where(True))


def _other_sizes(case: Case, example: Example) -> list[Batch]:
    """Give a short last batch, and then one of other lengths, if the layer takes them eagerly."""
    is_fine = functools.partial(works, example, case.built_layer(example))
    batch, found = example.batch, []
    for axes in ([a for a in batch.axes if (a.name == "batch") == is_batch] for is_batch in (1, 0)):
        changed = batch
        for axis in axes:
            size, sizes = batch.size(axis), other_lengths(batch, axis)
            is_cut = axis.name == "batch" and size > 1 and batch.can_shrink(axis)
            probes = (changed.resized(axis, n) for n in [size - 1] * is_cut + [size + 1, *sizes])
            if (probe := next(filter(is_fine, probes), None)) is None:
                case.gaps.append(
                    f'the layer takes no other size on {batch.describe(axis)}; see "dynamic_sizes"'
                )
            changed = probe or changed
        found += [changed] * (changed is not batch)
    return found


def train(
    case: Case, example: Example, batches: list[Batch], jit_compile: bool, where: str
) -> None:
    with step(where):
        layer = case.new_layer()
        for inner in flatten_layers(layer):
            # On TensorFlow, Keras cannot add such a loss to others. No author can mend that.
            if inner.compute_dtype != "float32" and inner.activity_regularizer is not None:
                inner.activity_regularizer = None
                case.notes.append("in half precision, it trained with no `activity_regularizer`")
        example.call(layer, example.symbolic(dynamic=False))
        model = _Trainee(example, layer)
        haste = backend.part(Harness).haste()
        jit_compile = jit_compile and haste is None
        model.compile(keras.optimizers.SGD(1e-4), jit_compile=jit_compile, auto_scale_loss=False)
        if haste is not None:
            haste.train_at_once(model)
    for batch in batches:  # `fit` would cut inputs that have no batch axis.
        shapes = ", ".join(str(x.shape) for x in batch.arrays)
        is_resized = [x.shape for x in batch.arrays] != [x.shape for x in batches[0].arrays]
        at = f"{where}, once the shapes had changed to {shapes}" if is_resized else where
        with step(at):
            loss = np.asarray(model.train_on_batch(unwrapped(batch.arrays)))
            weights = flat_arrays(model.weights)
        if first_not_finite([loss, *weights]) is not None:
            failure = Failure(f"The loss or a weight became NaN or infinite {at}.")
            raise not_finite(batch.arrays, failure)
