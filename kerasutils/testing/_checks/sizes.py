"""Whether the layer is right at other sizes than the example's."""

import contextlib
import functools

import keras
import numpy as np

from kerasutils._compat.frames import Place
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.errors import place_of, reason_of
from kerasutils._probing.size_forks import SizeForks, Sizes
from kerasutils._trace.python_paths import PythonPath, following
from kerasutils.backends.trace import targeting
from kerasutils.testing._case import Case, perturb
from kerasutils.testing._checks.base import Advice, Failure, Needs, Skip, check, stage
from kerasutils.testing._checks.shapes import compare_specs
from kerasutils.testing._example import Example
from kerasutils.testing.portable import FlatFunction, harness

_UNKNOWN = Advice(
    "a size that is read from `x.shape`, or kept from `build`, is not known yet.",
    "read sizes in `call` with `kerasutils.shape_list`, or reshape with `kerasutils.rearrange`.",
)
_UNKNOWN_SIGN = r"None|[Ss]ymbolic dim|InconclusiveDimension|partially known|concrete values"
_BAKED_IN = Advice(
    "a size is written into the code, or kept from `build` or from the first call.",
    "read sizes in each call, with `kerasutils.shape_list`. If an input has no batch axis, say so "
    "in `dynamic_axes`.",
)
_MISFIT_SIGN = r"[Ss]hape|broadcast|size of tensor"
_FROZEN_IF = Advice(
    "a Python `if` tests a dynamic size, or a loop counts up to one. An export runs the Python "
    "once, and is frozen with that one way for every size.",
    "branch with `kerasutils.smart_cond(kerasutils.dim_size(x, axis) > limit, ...)`. Or read the "
    "size with `dim_size`, and decorate `call` with `kerasutils.autograph`.",
)
_LARGEST_TO_RUN = 1100  # Attention over a longer axis could fill the memory.


@check(Needs.CALL | Needs.DETERMINISTIC | Needs.SHAPES | Needs.WEIGHTS, may_break=Needs.OPEN_SIZES)
def dynamic_sizes(case: Case) -> None:
    if not case.example.batch.axes:
        raise Skip("no axis is dynamic")
    for example in case.examples:
        check_size_branches(case, example)
        layer = case.new_layer()
        with stage("in a functional model with unknown sizes", _UNKNOWN, _UNKNOWN_SIGN):
            inferred = example.flat_call(layer, example.symbolic())
        perturb(layer, np.random.default_rng(case.seed))
        batch = example.batch
        for axis in batch.axes:
            check_axis = _check_batch_size if axis.name == "batch" else _check_length
            check_axis(case, example, layer, inferred, batch, axis)
        _check_trace(case, example, layer)


def works(example: Example, layer: keras.Layer, batch: Batch) -> bool:
    with contextlib.suppress(Exception):
        example.run(layer, batch=batch)
        return True
    return False


def _probe(example: Example, layer: keras.Layer, probe: Batch, where: str) -> list[np.ndarray]:
    with stage(where, _BAKED_IN, _MISFIT_SIGN):
        example.run(layer, training=True, batch=probe)
        return example.run(layer, batch=probe)


def _check_batch_size(
    case: Case, example: Example, layer: keras.Layer, inferred: list, batch: Batch, axis: Axis
) -> None:
    size = batch.size(axis)
    others = [2 * size + 1] + [1] * (size > 1 and batch.can_shrink(axis))
    if size > 1 and not batch.can_shrink(axis):
        case.notes.append(f"{batch.describe(axis)} was not cut, since other inputs may index it")
    shapes = {size: [y.shape for y in example.run(layer)]}
    built_on_example = case.built_layer()
    for other in others:
        where = f"when {batch.describe(axis)} has size {other}"
        probe = batch.resized(axis, other)
        outputs = _probe(example, layer, probe, where)
        compare_specs(layer, inferred, outputs, where)
        shapes[other] = [y.shape for y in outputs]
        with stage(f"{where}, having been built for {size}", _BAKED_IN, _MISFIT_SIGN):
            built_on_example.set_weights(layer.get_weights())
            again = example.run(built_on_example, batch=probe)
        if found := _repeatable_difference(case, example, layer, probe, outputs, again):
            raise Failure(
                f"A layer built for size {size} answers differently {where}: {found}.", _BAKED_IN
            )
    for position, by_size in enumerate(zip(*shapes.values(), strict=True)):
        on_example, larger, *_ = by_size
        if on_example[:1] == larger[:1] == (size,) and len(set(by_size)) > 1:
            raise Failure(
                f"Output {position} keeps the example's batch size: its shape is {larger} for a "
                f"batch of {others[0]}.",
                _BAKED_IN,
            )


def _check_length(
    case: Case, example: Example, layer: keras.Layer, inferred: list, batch: Batch, axis: Axis
) -> None:
    probe, outputs = _other_length(case, example, layer, axis)
    where = f"when {batch.describe(axis)} has size {probe.size(axis)}"
    compare_specs(layer, inferred, outputs, where)
    # An unknown size fits any output, so a wrong rule shows only when the size is known.
    with stage(f"in shape inference, {where}"):
        declared = example.flat_call(layer, example.symbolic(dynamic=False, batch=probe))
    compare_specs(layer, declared, outputs, where)
    with stage(f"{where}, having been built for that size"):
        built_on_probe = case.built_layer(example, probe)
    if [w.shape for w in built_on_probe.weights] != [w.shape for w in layer.weights]:
        case.notes.append(f"the layer sizes its weights by {batch.describe(axis)}, if it is known")
        return
    built_on_probe.set_weights(layer.get_weights())
    again = example.run(built_on_probe, batch=probe)
    if found := _repeatable_difference(case, example, layer, probe, outputs, again):
        raise Failure(
            f"The output {where} depends on the size that the layer saw first: {found}.", _BAKED_IN
        )


def other_lengths(batch: Batch, axis: Axis) -> list[int]:
    """Give the lengths to try, in order. A layer may rightly have a limit or need a divisor."""
    size = batch.size(axis)
    # A length of 1 is never tried, since it would broadcast against a baked-in length.
    shorter = [size - d for d in range(1, size - 1) if size % d == 0 and batch.can_shrink(axis)]
    return list(dict.fromkeys([2 * size + 1, 2 * size, size + 1, *shorter]))


def _other_length(
    case: Case, example: Example, layer: keras.Layer, axis: Axis
) -> tuple[Batch, list[np.ndarray]]:
    """Find another length that the layer takes."""
    batch, on_example = example.batch, example.run(layer)
    name, refused = batch.describe(axis), {}
    for other in other_lengths(batch, axis):
        probe = batch.resized(axis, other)
        try:
            outputs = _probe(example, layer, probe, f"when {name} has size {other}")
        except Failure as failure:
            refused[other] = failure
            continue
        if not refused:
            return probe, outputs
        if not _is_folded(on_example, outputs, axis.members[0][1], batch.size(axis)):
            sizes = ", ".join(map(str, refused))
            case.notes.append(f"on {name}, the layer refuses size {sizes} and takes {other}")
            return probe, outputs
    first = next(iter(refused.values()))
    first.seen += " No other length that was tried works either."
    raise first


def _is_folded(before: list[np.ndarray], after: list[np.ndarray], axis: int, size: int) -> bool:
    """Whether a `-1` in a reshape took up the change, beside a length that is baked in."""
    return any(
        a.shape != b.shape and a.shape[axis : axis + 1] == b.shape[axis : axis + 1] == (size,)
        for a, b in zip(before, after, strict=False)
    )


def _repeatable_difference(
    case: Case, example: Example, layer: keras.Layer, probe: Batch, outputs: list, others: list
) -> str:
    """Say how `others` differ from the layer's `outputs`, unless it cannot repeat them itself."""
    found = difference(others, outputs, case.tolerance(layer))
    if found and difference(example.run(layer, batch=probe), outputs, 1e-5):
        case.untested.append('inference changes from call to call; see "outputs"')
        return ""
    return found


def _check_trace(case: Case, example: Example, layer: keras.Layer) -> None:
    """`compute_output_shape` spares `call` from unknown sizes only until it is compiled."""

    def traced(inputs: list) -> list[np.ndarray]:
        for training in (True, False):
            call = functools.partial(example.flat_call, layer, training=training)
            outputs = harness().with_open_sizes(call, inputs)(example.tensors())
        return flat_arrays(outputs)

    try:
        with stage("when traced with unknown sizes", _UNKNOWN, _UNKNOWN_SIGN):
            actual = traced(example.batch.inputs)
        expected = example.run(layer)
        tolerance = case.tolerance(layer, at_least=1e-3)
        if found := difference(actual, expected, tolerance):
            raise Failure(f"Traced with unknown sizes, the layer differs: {found}.", _UNKNOWN)
    except Failure as failure:
        with contextlib.suppress(Exception):
            fixed = traced([x._replace(symbols={}) for x in example.batch.inputs])
            is_by_size = not difference(fixed, example.run(layer), case.tolerance(layer, 1e-3))
            failure.breaks = Needs.OPEN_SIZES if is_by_size else None
        if failure.breaks is None:
            raise Skip('a trace goes wrong with known sizes too; see "compiled"') from None
        raise


def check_size_branches(case: Case, example: Example) -> None:
    """Follow the layer's Python at many sizes. The tensors hold no data, so any size is cheap."""
    layer = case.built_layer(example)
    with following() as eager:
        example.run(layer)
    if not (eager.may_fork and example.batch.axes):
        return

    def call(inputs: list) -> None:
        with case.seeded():
            example.call(layer, inputs, training=False)

    forks = SizeForks(layer, call, example.batch, [x.dtype for x in example.tensors()])
    if forks.error is not None:
        case.untested.append(
            "the layer cannot run without data, so its Python was not followed to other sizes "
            f"({reason_of(forks.error)})"
        )
        return
    trace = functools.cache(lambda: _python_of_trace(case, example, forks.usual.tests))
    for fork in forks.search(near=True):
        own = example.batch.size(fork.axis)
        for sizes in fork.beyond(example.batch):
            if all(n <= max(_LARGEST_TO_RUN, 2 * example.batch.size(a)) for a, n in sizes.items()):
                found = _frozen_error(case, example, sizes, forks.usual.tests, fork.is_frozen)
            elif fork.is_frozen or ((path := trace()) and not fork.is_kept_by(path)):
                found = "A trace for all sizes would keep only one of the two."
            else:
                continue
            if found:
                raise Failure(
                    f"Python goes one way when {example.batch.describe(fork.axis)} has size {own}, "
                    f"and another at size {sizes[fork.axis]}. {found}\nAt {fork.place}",
                    _FROZEN_IF,
                    Needs.OPEN_SIZES,
                )
    # Past those limits, code is safe only if it cannot tell an unknown size from a known one.
    usual = forks.usual, list(map(example.batch.size, example.batch.axes))
    is_open = forks.limits and (path := trace()) and path.test_of_unknown(*usual)
    (case.untested if is_open else case.notes).extend(forks.limits.values())


def _traced_for_all_sizes(example: Example, call: FlatFunction) -> FlatFunction:
    with keras.StatelessScope(), targeting(is_export=True):
        return harness().as_exported(call, example.batch.inputs)


def _python_of_trace(case: Case, example: Example, tests: set[Place]) -> PythonPath | None:
    """Follow a trace for all sizes, to its end or to one of `tests` that it cannot decide."""
    layer, paths = case.built_layer(example), []

    def call(inputs: list) -> list:
        with following() as path:
            paths.append(path)
            return example.flat_call(layer, inputs, training=False)

    try:
        _traced_for_all_sizes(example, call)
    except Exception as error:
        if place_of(error) not in tests:
            case.untested.append(f"it could not be traced for all sizes ({reason_of(error)})")
            return None
    return paths[0]


def _frozen_error(
    case: Case, example: Example, sizes: Sizes, tests: set[Place], is_frozen: bool
) -> str:
    """Say what one trace for all sizes gets wrong. Both sides of a shortcut give one answer."""
    size = " and ".join(map(str, sizes.values()))
    probe, layer = example.batch.at(sizes), case.perturbed_layer(example)
    try:
        expected = example.run(layer, batch=probe)
    except Exception as error:  # The values may be at fault, such as indices past a cut.
        case.untested.append(
            f"its Python goes another way at size {size}, where {reason_of(error)}"
        )
        return ""
    layer = case.perturbed_layer(example)
    call = functools.partial(example.flat_call, layer, training=False)
    try:
        actual = flat_arrays(_traced_for_all_sizes(example, call)(example.tensors(probe)))
    except Exception as error:
        if place_of(error) in tests:
            return f"A trace for all sizes fails with {reason_of(error)}"
        # With no `if`, it is only a size that is handed on, as in a slice of a table.
        (case.untested if is_frozen else case.notes).append(
            f"its Python goes another way at size {size}, and a trace for all sizes could not "
            f"show whether that matters ({reason_of(error)})"
        )
        return ""
    found = difference(actual, expected, case.tolerance(layer, at_least=1e-3))
    return found and f"A trace for all sizes is wrong there: {found}."
