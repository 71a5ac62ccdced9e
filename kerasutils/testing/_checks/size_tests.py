"""Whether a Python `if` depends on a dynamic size. A trace for all sizes keeps only one side."""

import functools

import keras
import numpy as np

from kerasutils._probing.batches import Axis
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.errors import Place, place_of, reason_of
from kerasutils._probing.python_paths import PythonPath, following
from kerasutils.backends.trace import targeting
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Advice, Failure, Needs
from kerasutils.testing._example import Example, abstract_eval
from kerasutils.testing.portable import harness

_FROZEN_IF = Advice(
    "a Python `if` tests a dynamic size, or a loop counts up to one. An export runs the Python "
    "once, and is frozen with that one way for every size.",
    "branch with `kerasutils.smart_cond(kerasutils.dim_size(x, axis) > limit, ...)`. Or read the "
    "size with `dim_size`, and decorate `call` with `kerasutils.autograph`.",
)
_LONG, _VERY_LONG = 960, 960_000  # Multiples of most strides and windows.
_LARGEST, _LARGEST_WITH_NUMPY = 2**31 - 1, 2**13  # NumPy really fills an array of that size.
_LARGEST_TO_RUN = 1100  # Attention over a longer axis could fill the memory.


def check_size_tests(case: Case, example: Example) -> None:
    """Follow the layer's Python at many sizes. The tensors hold no data, so any size is cheap."""
    layer = case.built_layer(example)
    with following() as eager:
        example.run(layer)
    if not eager.has_tests or not example.batch.axes:
        return
    usual, error = _follow(case, example, {})
    if error is not None:
        case.untested.append(
            "the layer cannot run without data, so its Python was not followed to other sizes "
            f"({reason_of(error)})"
        )
        return
    for axis in example.batch.axes:
        _check_axis(case, example, axis, usual)


def _check_axis(case: Case, example: Example, axis: Axis, usual: PythonPath) -> None:
    own, name = example.batch.size(axis), example.batch.describe(axis)
    largest = _LARGEST_WITH_NUMPY if usual.uses_numpy else _LARGEST
    if usual.uses_numpy:
        case.notes.append(f"the layer uses NumPy, so its Python was followed up to size {largest}")
    most_calls = 20 * usual.calls

    @functools.cache
    def follow(size: int) -> tuple[PythonPath, Exception | None]:
        return _follow(case, example, {axis: size}, most_calls)

    def is_usual(size: int) -> bool:
        path, error = follow(size)
        return error is None and not path.forks_from(usual)

    far = [_LONG, min(max(_VERY_LONG, max(usual.numbers, default=0) + 1), largest)]
    sizes = {1, own + 1, *usual.exact_numbers, *far}
    # A limit shows at the far sizes. Only then is it worth looking for.
    if not all(map(is_usual, far)):
        sizes |= {n + step for n in usual.numbers for step in (0, 1)}
    refused: list[int] = []
    harmless: list[list[Place]] = []
    for size in sorted({min(n, largest) for n in sizes if n > 0} - {own}):
        path, error = follow(size)
        if path.calls > most_calls:
            case.notes.append(f"its Python loops over {name}, and was not followed to size {size}")
            break
        if error is not None:  # A size that the layer refuses is none that an export has to serve.
            refused.append(size)
        if error is not None or not (forks := path.forks_from(usual)):
            continue
        if size <= max(_LARGEST_TO_RUN, 2 * own):
            found = _harm(case, example, axis, size, usual.tests)
        elif forks in harmless or path.only_warns(usual):
            continue
        else:
            found = "A trace for all sizes would keep only one of the two."
        if found:
            raise Failure(
                f"Python goes one way when {name} has size {own}, and another at size {size}. "
                f"{found}\nAt {forks[0]}",
                _FROZEN_IF,
                Needs.OPEN_SIZES,
            )
        harmless.append(forks)
    if refused:
        case.notes.append(f"on {name}, the layer cannot be traced at the sizes {refused}")


def _follow(
    case: Case, example: Example, sizes: dict[Axis, int], most_calls: float = np.inf
) -> tuple[PythonPath, Exception | None]:
    layer, paths = case.built_layer(example), []
    shapes = [list(x.shape) for x in example.batch.arrays]
    for axis, size in sizes.items():
        for position, own in axis.members:
            shapes[position][own] = size

    def call(inputs: list) -> None:
        with case.seeded(), following(most_calls) as path:
            paths.append(path)
            example.call(layer, inputs, training=False)

    dtypes = [x.dtype for x in example.tensors()]
    error = abstract_eval(call, list(map(keras.KerasTensor, shapes, dtypes)))
    return paths[0], error


def _harm(case: Case, example: Example, axis: Axis, size: int, tests: set[Place]) -> str:
    """Say what one trace for all sizes gets wrong. Both sides of a shortcut give one answer."""
    probe, layer = example.batch.resized(axis, size), case.perturbed_layer(example)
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
