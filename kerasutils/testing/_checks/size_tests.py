"""Whether a Python `if` depends on a dynamic size. A trace for all sizes keeps only one side."""

import functools

import keras

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.errors import Place, place_of, reason_of
from kerasutils._probing.python_paths import following
from kerasutils._probing.size_forks import SizeForks, Sizes
from kerasutils.backends.trace import targeting
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Advice, Failure, Needs
from kerasutils.testing._example import Example
from kerasutils.testing.portable import harness

_FROZEN_IF = Advice(
    "a Python `if` tests a dynamic size, or a loop counts up to one. An export runs the Python "
    "once, and is frozen with that one way for every size.",
    "branch with `kerasutils.smart_cond(kerasutils.dim_size(x, axis) > limit, ...)`. Or read the "
    "size with `dim_size`, and decorate `call` with `kerasutils.autograph`.",
)
_LARGEST_TO_RUN = 1100  # Attention over a longer axis could fill the memory.


def check_size_tests(case: Case, example: Example) -> None:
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
    for fork in forks.search(near=True):
        own = example.batch.size(fork.axis)
        for sizes in fork.beyond(example.batch):
            if all(n <= max(_LARGEST_TO_RUN, 2 * example.batch.size(a)) for a, n in sizes.items()):
                found = _harm(case, example, sizes, forks.usual.tests)
            elif fork.is_frozen and sizes == fork.sizes:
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
    case.notes += forks.limits


def _harm(case: Case, example: Example, sizes: Sizes, tests: set[Place]) -> str:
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
        with keras.StatelessScope(), targeting(is_export=True):
            traced = harness().as_exported(call, example.batch.inputs)
        actual = flat_arrays(traced(example.tensors(probe)))
    except Exception as error:
        if place_of(error) in tests:
            return f"A trace for all sizes fails with {reason_of(error)}"
        case.untested.append(
            f"its Python goes another way at size {size}, and a trace for all sizes could not "
            f"show whether that matters ({reason_of(error)})"
        )
        return ""
    found = difference(actual, expected, case.tolerance(layer, at_least=1e-3))
    return found and f"A trace for all sizes is wrong there: {found}."
