"""The arguments and output shapes of a `keras.ops` function that is given run-time sizes.

Keras can infer shapes only from ints. So each unknown size is tried at several numbers, and a size
of the output is known if none of them changes it.
"""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import global_state_restored
from kerasutils._core.arguments import as_tensor
from kerasutils._core.operations import is_keras_tensor
from kerasutils._core.sizes import is_rest
from kerasutils._shapes.expressions import ARITHMETIC, Expression, decode, evaluate, usable_sizes
from kerasutils.backends import owner_of

# The argument of each op that holds sizes.
_SIZES = {
    **dict.fromkeys(
        (ops.broadcast_to, ops.empty, ops.full, ops.ones, ops.slice, ops.zeros), "shape"
    ),
    ops.image.resize: "size",
    ops.pad: "pad_width",
    ops.reshape: "newshape",
    ops.tile: "repeats",
}
_signature = functools.cache(inspect.signature)


def with_plain_sizes(op: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Keras takes one int for a tuple of one, but does not know a run-time size for an int."""
    if not inspect.isfunction(op) or (name := _SIZES.get(op)) is None:
        return args, kwargs
    call = _signature(op).bind(*args, **kwargs)
    sizes = call.arguments[name]
    if op is ops.pad:
        sizes = (sizes, sizes) if _is_one_size(sizes) else sizes
        if isinstance(sizes, list | tuple) and len(sizes) == 2 and _is_one_size(sizes[0]):
            sizes = (tuple(sizes),) * len(as_tensor(call.arguments["x"], "x").shape)
    elif isinstance(sizes, list | tuple):
        if any(size is None for size in sizes):
            raise ValueError(
                f"`{name}` holds None, as the shape of a `KerasTensor` does for a size that is not "
                f"known. Received: {sizes}. Use `dim_size(x, axis)` in its place."
            )
        if op is not ops.slice or not any(map(is_rest, sizes)):
            return args, kwargs
        # On torch, -1 would cut one entry off.
        whole = usable_sizes(as_tensor(call.arguments["inputs"], "inputs"))
        starts = call.arguments["start_indices"]
        sizes = [whole[i] - starts[i] if is_rest(n) else n for i, n in enumerate(sizes)]
    elif _is_one_size(sizes):
        sizes = [sizes] if op is ops.tile else (sizes,)  # Keras 3.12 adds `repeats` to a list.
    call.arguments[name] = sizes
    return call.args, call.kwargs


def _is_one_size(value: Any) -> bool:
    if isinstance(value, numbers.Integral) or owner_of(value).is_symbolic_size(value):
        return True
    description = owner_of(value).describe(value)
    return description is not None and description.shape == ()


Guess = Callable[[str], int]  # From the name of an unknown size to a number.

# Through these, a few numbers tell whether a result is constant. `n % 8` or `min(n, 8)` can look
# constant and not be, so any other arithmetic counts as an unknown of its own.
_POLYNOMIAL = ("Add", "Subtract", "Multiply")
_LARGEST_GUESS = 2**20


class _Output(keras.KerasTensor):
    """Takes `[None]`, which so often follows `arange`. Keras takes None only inside a tuple."""

    def __getitem__(self, key: Any) -> keras.KerasTensor:
        return super().__getitem__((None,) if key is None else key)


def output_spec(op: Callable[..., Any], call: Any, inputs: Sequence[keras.KerasTensor]) -> Any:
    """`call` holds the positional and the named arguments, as `encode` wrote them."""
    unknown: dict[str, int] = {}
    arguments = _arguments(call, inputs, lambda name: unknown.setdefault(name, 1), tied=())
    numbers = _numbers_to_try(arguments)

    def attempt(guesses: dict[str, int]) -> Any:
        return _spec_of(op, *_arguments(call, inputs, guesses.__getitem__, tied=guesses))

    with global_state_restored():  # The attempts must not use up names such as `reshape_1`.
        guesses, spec = _first_fit(attempt, list(unknown), numbers)
        for other in _variations(attempt, guesses, numbers):
            spec = _common(spec, other)
    return _common(spec, spec)


def _arguments(call: Any, inputs: Sequence[Any], guess: Guess, tied: Any) -> Any:
    """Put numbers in the place of unknown sizes, and also on the axes that `tied` names."""

    def size(expression: Expression) -> int:
        if (known := evaluate(expression, inputs)) is not None:
            return known
        name, left, right = expression
        if name in _POLYNOMIAL:
            return ARITHMETIC[name](size(left), size(right))
        return guess(repr([name, left, right]))

    def tensor(position: int) -> Any:
        x = inputs[position]
        if x.shape == () and "int" in x.dtype:  # It may be a size that depends on data.
            number = guess(repr(position))
            return number if x.dtype == "int32" else np.array(number).astype(x.dtype)[()]
        names = [repr(["size", position, axis]) for axis in range(len(x.shape))]
        shape = [guess(name) if name in tied else n for name, n in zip(names, x.shape, strict=True)]
        return keras.KerasTensor(shape, x.dtype, sparse=x.sparse)

    return decode(call, tensor, size)


def _numbers_to_try(arguments: Any) -> list[int]:
    """Give one beyond every number in sight, the smallest ones, and the sizes that may fit."""
    leaves = keras.tree.flatten(arguments)
    sizes = {n for x in leaves for n in getattr(x, "shape", ()) if n}
    largest = max([3, *sizes, *(abs(x) for x in leaves if type(x) is int)])
    return [min(2 * largest + 1, _LARGEST_GUESS), *sorted(sizes | {1, 2, 3})]


def _first_fit(attempt: Callable, unknown: list[str], numbers: list[int]) -> tuple[dict, Any]:
    errors = []
    for number in numbers if unknown else numbers[:1]:
        guesses = dict.fromkeys(unknown, number)
        try:
            return guesses, attempt(guesses)
        except Exception as error:  # Each framework has its own types.
            errors.append(error)
    raise errors[0]


def _variations(attempt: Callable, guesses: dict[str, int], numbers: list[int]) -> Iterator[Any]:
    """Change one size at a time, and then all of them, which an op may need to be equal."""
    groups = [[name] for name in guesses] + [list(guesses)] * (len(guesses) > 1)
    for names in groups:
        for number in {*numbers, guesses[names[0]] + 1} - {guesses[names[0]]}:
            with contextlib.suppress(Exception):  # The op does not take this size.
                yield attempt(guesses | dict.fromkeys(names, number))


def _spec_of(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_keras_tensor(*keras.tree.flatten((args, kwargs))):
        return op(*args, **kwargs)
    return traced_spec(lambda: op(*args, **kwargs))


def traced_spec(function: Callable[..., Any], *inputs: keras.KerasTensor) -> Any:
    """Infer the outputs of `function` as Keras does those of a layer, without computing them."""
    operation = keras.Operation(name="traced")
    operation.call = function
    try:
        return operation.compute_output_spec(*inputs)
    except Exception as error:
        raise error.__context__ or error from None  # Keras rewords it as a fault of `operation`.


def _common(spec: Any, other: Any) -> Any:
    """Give fresh `KerasTensor`s, with None for each size on which two specs differ."""

    def common(x: Any, y: Any) -> keras.KerasTensor:
        if not is_keras_tensor(x):
            raise TypeError(f"The function must give tensors. It gives {x!r}: call it directly.")
        shape = [a if a == b else None for a, b in zip(x.shape, y.shape, strict=True)]
        return _Output(shape, x.dtype, sparse=x.sparse)

    ranks = [[len(getattr(x, "shape", ())) for x in keras.tree.flatten(s)] for s in (spec, other)]
    if ranks[0] != ranks[1]:
        raise ValueError(
            "The number or the rank of the outputs depends on a size that is not known yet, and a "
            "functional model must know both. Pass an int for that argument."
        )
    return keras.tree.map_structure(common, spec, other)
