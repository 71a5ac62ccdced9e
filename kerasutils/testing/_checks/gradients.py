"""Whether a finite gradient reaches every trainable weight, and a training step runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import running_method
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.trainer_internals import before_assigning
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.size_forks import abstract_eval
from kerasutils._trace.effect import Region
from kerasutils.backends import backend
from kerasutils.backends.trace import current_trace
from kerasutils.backends.types import Tensor
from kerasutils.inspection.portable import Inspection
from kerasutils.testing._case import Case, is_float, perturb
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Needs,
    Skip,
    check,
    continuing_after_skip,
    first_not_finite,
    not_finite,
    phase,
    stage,
)
from kerasutils.testing._checks.probes import Extreme, preprocessing_apart, run_at_extremes
from kerasutils.testing._checks.sizes import other_lengths, works
from kerasutils.testing._example import Example, unwrapped
from kerasutils.testing.portable import harness

_RETRIES = 8
_UNUSED = Advice(
    "the weight is unused, or reaches the output only through `stop_gradient`, rounding, a "
    "comparison or NumPy.",
    "use it in differentiable ops or make it `trainable=False`. If only some inputs reach it, pass "
    "one of them in `more_examples`.",
)
_STEEP = Advice(
    "the outputs are finite, so an op is infinitely steep here, as a root or a norm is at zero, or "
    "an `exp` overflows. That counts even on the side of a `where` that is not chosen.",
    "keep the op's input away from that point, as in `ops.sqrt(x + epsilon)`. In place of "
    "`where(x > 0, sqrt(x), x)`, write `kerasutils.smart_route(x > 0, [None, ops.sqrt], x)`, which "
    "runs each side only on its own elements.",
)
_ASSIGNED = Advice(
    "the weight is state, such as a moving mean, but the optimizer updates it too. On JAX, `fit` "
    "drops the assignment.",
    "make it with `trainable=False`. To limit a trained weight, give it a `constraint`.",
)
_DETACHED = Advice(
    "on torch, `keras.ops.grad` detaches its result, as `torch.autograd.grad` does by default.",
    "use `torch.func.grad`, or `torch.autograd.grad` with `create_graph=True`. If it is meant as a "
    "constant, put it through `ops.stop_gradient`.",
)


def skip_without_gradients() -> None:
    if not harness().has_gradients:
        raise Skip(f"the {keras.backend.backend()} backend has no gradients")


@check(Needs.CALL | Needs.FINITE | Needs.LOSSES, tests=Needs.GRADIENTS)
def gradients(case: Case) -> None:
    skip_without_gradients()
    layer = case.built_layer()
    for example in case.examples:  # Makes any late weights, which the "build" check reports.
        example.run(layer, training=True)
    weights = _float_weights(layer)
    if not weights and not any(map(is_float, case.example.batch.arrays)):
        raise Skip("there is no trainable weight and no float input")
    idle = {id(weight): weight for weight in weights}

    def differentiate(example: Example, inputs: list[Tensor]) -> list[np.ndarray]:
        found = gradients_of(case, example, layer, weights, inputs)
        for weight, gradient in zip(weights, found, strict=False):
            if gradient.any():
                idle.pop(id(weight), None)
        return found

    for example in case.examples:
        _check_assignments(case, example)
        with stage("when it was differentiated"):
            position = first_not_finite(differentiate(example, example.tensors()))
        if position is not None:
            seen = f"The gradient of {_source(weights, position)} holds NaN or infinity."
            raise not_finite(example.batch.arrays, Failure(seen, _STEEP))
        _check_inner_gradients(case, example)
    # One gradient may be zero by chance: behind a zero weight, a dead unit or a random skip.
    rng = np.random.default_rng(case.seed)
    for retry in range(_RETRIES):
        for example in case.examples if idle else ():
            perturb(layer, rng)
            # The changed inputs or weights may be invalid. A weight then stays without a gradient.
            with contextlib.suppress(Exception):
                example.run(layer, training=True)
                batch = _with_noise(example.batch, rng) if retry > 5 else example.batch
                inputs = [-x if retry % 2 and is_float(x) else x for x in example.tensors(batch)]
                differentiate(example, inputs)
    if idle and not any(is_float(y) for y in case.example.run(layer, training=True)):
        raise Skip("no output is a float, so no loss on the outputs could train the weights")
    with continuing_after_skip(case):
        if idle:
            _report_idle(case, layer, idle)
    for example in case.examples:
        for extreme in run_at_extremes(case, example, training=True):
            if extreme.differentiable:
                _check_extreme(case, example, extreme)


def _with_noise(batch: Batch, rng: np.random.Generator) -> Batch:
    """A normalization makes zeros of a constant example, and of a batch of one."""
    batch = batch.at({a: max(batch.size(a), 3) for a in batch.axes if a.name == "batch"})
    arrays = [(x + rng.random(x.shape)).astype(x.dtype) if is_float(x) else x for x in batch.arrays]
    return batch._replace(arrays=arrays)


def _float_weights(layer: keras.Layer) -> list[keras.Variable]:
    return list(filter(is_float, layer.trainable_weights))


def _source(weights: list[keras.Variable], position: int) -> str:
    return f"`{weights[position].path}`" if position < len(weights) else "an input"


def _loss_of(
    case: Case, example: Example, layer: keras.Layer, inputs: list[Tensor], kept: Any = None
) -> Tensor:
    """`kept` has the positions of the outputs, and then losses, that count. By default all do."""
    rng, outputs = np.random.default_rng(case.seed), example.flat_call(layer, inputs, training=True)
    results = enumerate([*outputs, *layer.losses])
    # Weighted at random, since the plain sum of a softmax or a norm has no gradient.
    terms = [
        ops.multiply(ops.cast(y, "float32"), rng.standard_normal(tuple(y.shape), "float32"))
        for i, y in results
        if is_float(y) and (kept is None or i in kept)
    ]
    return sum(map(ops.sum, terms), ops.zeros((), "float32"))


def gradients_of(
    case: Case,
    example: Example,
    layer: keras.Layer,
    weights: list,
    inputs: list[Tensor],
    extreme: Extreme | None = None,
) -> list[np.ndarray]:
    """Differentiate a loss on the outputs by `weights`, and then by each float input."""

    def loss(floats: list[Tensor]) -> Tensor:
        remaining = iter(floats)
        arguments = [next(remaining) if is_float(x) else x for x in inputs]
        return _loss_of(case, example, layer, arguments, extreme and extreme.differentiable)

    gradients: Callable = functools.partial(backend.part(Inspection).gradients, loss, weights)
    if (cache := harness().call_cache()) is not None:
        gradients = cache.compile_call(gradients, weights)
    gradients = (
        harness().with_strict_gradients(gradients) if extreme and extreme.is_zero else gradients
    )
    found = gradients(list(filter(is_float, inputs)))
    return flat_arrays([np.zeros(()) if gradient is None else gradient for gradient in found])


def _check_assignments(case: Case, example: Example) -> None:
    layer, written = case.new_layer(), list[keras.Variable]()

    def note(variable: keras.Variable) -> None:
        if running_method() == "call":
            written.append(variable)

    # The first call may be the only one that assigns, as when it sets weights from the data.
    with case.seeded(), before_assigning(note):
        case.example.run(layer)
    # Keras's own `SpectralNormalization` rescales a trainable kernel by design.
    wrappers = [
        x for x in flatten_layers(layer) if isinstance(x, keras.layers.SpectralNormalization)
    ]
    allowed = {id(weight) for wrapper in wrappers for weight in wrapper.layer.weights}
    for training in (False, True):
        weights = layer.trainable_weights
        before = flat_arrays(weights)
        with before_assigning(written.append):
            example.run(layer, training)
            # Shape inference takes every run-time branch.
            call = functools.partial(example.call, layer, training=training)
            abstract_eval(call, example.symbolic(dynamic=False))
        # A framework's own write shows only in the values.
        pairs = zip(weights, before, strict=True)
        written += [w for w, old in pairs if difference(flat_arrays(w), [old], 0)]
        assigned = [w for w in weights if any(w is x for x in written)]
        if paths := [f"`{w.path}`" for w in assigned if id(w) not in allowed]:
            seen = f"A call {phase(training)} assigns {', '.join(paths)}, which is trainable."
            raise Failure(seen, _ASSIGNED, same_as=() if training else ("outputs",))


def _check_inner_gradients(case: Case, example: Example) -> None:
    layer = case.perturbed_layer(example)  # A gate that starts at zero would hide it.
    loss = functools.partial(_loss_of, case, example, layer, example.tensors())
    if (place := harness().find_detached_gradient(loss)) is not None:
        seen = "The output depends on a gradient that is taken inside the layer"
        raise Failure(f"{seen}, and training takes that for a constant.\nAt {place}", _DETACHED)


def _check_extreme(case: Case, example: Example, extreme: Extreme) -> None:
    layer, weights = extreme.layer, _float_weights(extreme.layer)

    def first_nan() -> int | None:
        with stage(f"when it was differentiated on {extreme.what}", breaks=Needs.NOTHING):
            inputs = example.tensors(extreme.batch)
            found = gradients_of(case, example, layer, weights, inputs, extreme)
        return next((i for i, gradient in enumerate(found) if (gradient != gradient).any()), None)

    if first_nan() is None:
        return
    with preprocessing_apart(layer):
        position = first_nan()
    if position is not None:
        seen = f"The gradient of {_source(weights, position)} holds NaN on {extreme.what}."
        raise Failure(seen, _STEEP, Needs.NOTHING)
    case.notes.append(f"a preprocessing layer of Keras's has a NaN gradient on {extreme.what}")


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
    regions: dict[Region, None] = {}

    class Watcher(keras.StatelessScope):
        def get_current_value(self, variable: keras.Variable) -> Tensor | None:
            if (region := current_trace().region) is not None and region.may_not_run:
                regions[region] = None
            return super().get_current_value(variable)

    def call(inputs: list[Tensor]) -> None:
        with Watcher():
            example.call(layer, inputs, training=True)

    abstract_eval(call, example.symbolic(dynamic=False))  # If this fails, no weight has an excuse.
    return [set(region.read) for region in regions]


class _TrainingModel(keras.Model):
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
        outputs = self.apply_subject(self.subject, inputs, training=training)
        floats = (ops.cast(y, "float32") for y in outputs if is_float(y))
        # Bounded, so that large outputs do not make the steps diverge. Minus infinity is a mask.
        terms = (ops.mean(ops.sin(ops.where(ops.equal(y, -np.inf), 0.0, y))) for y in floats)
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
    for example, *others in case.example_groups():
        batches = [example.batch, *(other.batch for other in others or [example])]
        where = "in a training step with `jit_compile={}`".format
        if harness().call_cache() is None:  # Otherwise both steps would be the same program.
            train(case, example, batches, jit_compile=False, where=where(False))
        if harness().compilers:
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
                case.untested.append(
                    f'the layer takes no other size on {batch.describe(axis)}; see "dynamic_sizes"'
                )
            changed = probe or changed
        found += [changed] * (changed is not batch)
    return found


def train(
    case: Case, example: Example, batches: list[Batch], jit_compile: bool, where: str
) -> None:
    with stage(where):
        layer = case.new_layer()
        for inner in flatten_layers(layer):
            # On TensorFlow, Keras cannot add such a loss to others. No author can mend that.
            if inner.compute_dtype != "float32" and inner.activity_regularizer is not None:
                inner.activity_regularizer = None
                case.notes.append("in half precision, it trained with no `activity_regularizer`")
        example.call(layer, example.symbolic(dynamic=False))
        model = _TrainingModel(example, layer)
        cache = harness().call_cache()
        jit_compile = jit_compile and cache is None
        model.compile(keras.optimizers.SGD(1e-4), jit_compile=jit_compile, auto_scale_loss=False)
        if cache is not None:
            cache.compile_train_step(model)
    for batch in batches:  # `fit` would cut inputs that have no batch axis.
        shapes = ", ".join(str(x.shape) for x in batch.arrays)
        is_resized = [x.shape for x in batch.arrays] != [x.shape for x in batches[0].arrays]
        at = f"{where}, once the shapes had changed to {shapes}" if is_resized else where
        with stage(at):
            loss = np.asarray(model.train_on_batch(unwrapped(batch.arrays)))
            weights = flat_arrays(model.weights)
        if first_not_finite([loss, *weights]) is not None:
            advice = _STEEP if first_not_finite([loss]) is None else None
            seen = f"The loss or a weight became NaN or infinite {at}."
            failure = Failure(seen, advice, same_as=("outputs", "gradients"))
            raise not_finite(batch.arrays, failure)
