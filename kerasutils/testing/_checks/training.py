"""Whether the layer can be trained."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils._trace.recording import RecordingScope
from kerasutils.backends import backend
from kerasutils.backends.keras_internals import current_scope, flatten_layers
from kerasutils.backends.types import Tensor
from kerasutils.testing._case import Case, is_float, perturb
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Needs,
    Skip,
    check,
    first_not_finite,
    step,
)
from kerasutils.testing._checks.sizes import works
from kerasutils.testing._example import Example, unwrapped

_RETRIES = 6
_UNUSED = Advice(
    "the weight is unused, or reaches the output only through `stop_gradient`, rounding, a "
    "comparison or NumPy.",
    "use it in differentiable ops or make it `trainable=False`. If only some inputs reach it, pass "
    "one of them in `more_examples`.",
)
_STEEP = Advice(
    "the outputs are finite, so an op is infinitely steep here, as a root or a norm is at zero. "
    "That counts even on the side of a `where` that is not chosen.",
    "keep the op's input away from that point, as in `ops.sqrt(x + epsilon)`.",
)


def skip_without_gradients() -> None:
    if not backend.harness.has_gradients:
        raise Skip(f"the {keras.backend.backend()} backend has no gradients")


@check(Needs.CALL | Needs.FINITE, tests=Needs.GRADIENTS)
def gradients(case: Case) -> None:
    skip_without_gradients()
    layer, rng = case.built_layer(), np.random.default_rng(case.seed)
    for example in case.examples:  # Makes any late weights, which the "build" check reports.
        example.run(layer, training=True)
    weights = list(filter(is_float, layer.trainable_weights))
    if not weights and not any(map(is_float, case.example.batch.arrays)):
        raise Skip("there is no trainable weight and no float input")

    idle = {id(weight): weight for weight in weights}

    def differentiate(example: Example, inputs: list[Tensor]) -> list[np.ndarray]:
        found = _gradients(example, layer, weights, inputs, rng)
        for weight, gradient in zip(weights, found, strict=False):
            if gradient.any():
                idle.pop(id(weight), None)
        return found

    for example in case.examples:
        with step("when it was differentiated"):
            position = first_not_finite(differentiate(example, example.tensors()))
        if position is not None:
            of = f"`{weights[position].path}`" if position < len(weights) else "an input"
            raise Failure(f"The gradient of {of} holds NaN or infinity.", _STEEP)
    # One gradient may be zero by chance: behind a zero weight, a dead unit or a random skip.
    for retry in range(_RETRIES):
        for example in case.examples if idle else ():
            perturb(layer, rng)
            with contextlib.suppress(Exception):  # The changed inputs or weights may be invalid.
                example.run(layer, training=True)
                inputs = [-x if retry % 2 and is_float(x) else x for x in example.tensors()]
                differentiate(example, inputs)
    if idle and not any(is_float(y) for y in case.example.run(layer, training=True)):
        raise Skip("no output is a float, so no loss on the outputs could train the weights")
    if idle:
        _report_idle(case, layer, idle)


def _gradients(
    example: Example, layer: keras.Layer, weights: list, inputs: list, rng: np.random.Generator
) -> list[np.ndarray]:
    def loss(floats: list[Tensor]) -> Tensor:
        remaining = iter(floats)
        arguments = [next(remaining) if is_float(x) else x for x in inputs]
        outputs = filter(is_float, example.flat_call(layer, arguments, training=True))
        # Weighted at random, since the plain sum of a softmax or a norm has no gradient.
        terms = [
            ops.multiply(ops.cast(y, "float32"), rng.standard_normal(tuple(y.shape), "float32"))
            for y in outputs
        ]
        terms += [ops.cast(term, "float32") for term in layer.losses]
        return sum(map(ops.sum, terms), ops.zeros((), "float32"))

    found = backend.harness.gradients(loss, weights, list(filter(is_float, inputs)))
    return [np.zeros(()) if gradient is None else flat_arrays(gradient)[0] for gradient in found]


def _report_idle(case: Case, layer: keras.Layer, idle: dict[int, keras.Variable]) -> None:
    trainable = {id(weight) for weight in layer.trainable_weights}
    branches = [reads & trainable for reads in _reads_by_branch(case.example, layer)]
    unreached = set().union(*(reads for reads in branches if reads <= set(idle)))

    def names(keys: Any) -> str:
        return ", ".join(f"`{weight.path}`" for key, weight in idle.items() if key in keys)

    if unused := set(idle) - unreached:
        raise Failure(f"No gradient reaches {names(unused)}.", _UNUSED, Needs.NOTHING)
    raise Skip(
        f"no example took the branch that holds {names(unreached)}; pass one in `more_examples`"
    )


def _reads_by_branch(example: Example, layer: keras.Layer) -> list[set[int]]:
    """Find the variables that each run-time branch reads. Shape inference traces them all."""
    reads: dict[RecordingScope, set[int]] = {}

    class Watcher(keras.StatelessScope):
        def get_current_value(self, variable: keras.Variable) -> Tensor | None:
            if isinstance(scope := current_scope(), RecordingScope):
                reads.setdefault(scope, set()).add(id(variable))
            return super().get_current_value(variable)

    class Watched(keras.Layer):
        def call(self, inputs: list[Tensor]) -> list[Tensor]:
            with Watcher():
                return example.flat_call(layer, inputs, training=True)

    with contextlib.suppress(Exception):  # The "shapes" check reports a failure here.
        Watched()(example.symbolic(dynamic=False))
    return list(reads.values())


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
    Needs.CALL | Needs.FINITE | Needs.INFERENCE | Needs.WEIGHTS | Needs.COMPILING | Needs.GRADIENTS
)
def training(case: Case) -> None:
    skip_without_gradients()
    batches = [case.example.batch] * 2
    train(case, batches, jit_compile=False, where="in a training step with `jit_compile=False`")
    if backend.harness.compilers:
        where = "in a training step with `jit_compile=True`"
        train(case, batches + _other_sizes(case), jit_compile=True, where=where)


def _other_sizes(case: Case) -> list[Batch]:
    """Give a short last batch, and then one of other lengths, if the layer takes them eagerly."""
    is_fine = functools.partial(works, case.example, case.built_layer())
    batch, found = case.example.batch.tied(is_fine), []
    for axes in ([a for a in batch.axes if (a.name == "batch") == is_batch] for is_batch in (1, 0)):
        changed = batch
        for axis in axes:
            size = batch.size(axis)
            sizes = (
                [size - 1] if axis.name == "batch" and size > 1 and batch.can_shrink(axis) else []
            )
            probes = (changed.resized(axis, other) for other in [*sizes, size + 1, 2 * size])
            changed = next(filter(is_fine, probes), changed)
        found += [changed] * (changed is not batch)
    return found


def train(case: Case, batches: list[Batch], jit_compile: bool, where: str) -> None:
    with step(where):
        layer = case.new_layer()
        for inner in flatten_layers(layer):
            # On TensorFlow, Keras cannot add such a loss to others. No author can mend that.
            if inner.compute_dtype != "float32":
                inner.activity_regularizer = None
        case.example.call(layer, case.example.symbolic(dynamic=False))
        model = _Trainee(case.example, layer)
        model.compile(keras.optimizers.SGD(1e-4), jit_compile=jit_compile, auto_scale_loss=False)
    for batch in batches:  # `fit` would cut inputs that have no batch axis.
        shapes = ", ".join(str(x.shape) for x in batch.arrays)
        at = where if batch is batches[0] else f"{where}, once the shapes had changed to {shapes}"
        with step(at):
            loss = np.asarray(model.train_on_batch(unwrapped(batch.arrays)))
            weights = flat_arrays(model.weights)
        if first_not_finite([loss, *weights]) is not None:
            raise Failure(f"The loss or a weight became NaN or infinite {at}.")
