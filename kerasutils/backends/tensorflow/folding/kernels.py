"""What is known of a tensor, and running one op of a graph eagerly within the size limit."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from kerasutils.backends.types import Unknown

# No tensor with more elements than this is computed, as a result or on the way to one.
MAX_ELEMENTS = 100_000

TOO_LARGE = Unknown(f"it needs a tensor of more than {MAX_ELEMENTS:,} elements")


class Partial(NamedTuple):
    """A tensor of known shape, with some known elements.

    `reasons` holds empty bytes where an element is known, and elsewhere why it is not. There,
    `values` holds a harmless stand-in.
    """

    values: tf.Tensor
    reasons: np.ndarray


Fact: TypeAlias = tf.Tensor | Partial | Unknown


def static_size(tensor: tf.Tensor) -> int | None:
    return tensor.shape.num_elements()


def as_unknown(fact: Fact) -> Unknown | None:
    """Give the first reason why `fact` is not wholly known, or None if it is."""
    if isinstance(fact, Partial):
        return Unknown(next(reason for reason in fact.reasons.flat if reason).decode())
    return fact if isinstance(fact, Unknown) else None


def as_partial(fact: Fact, shape: tf.TensorShape, dtype: tf.DType) -> Partial | None:
    """Spell `fact` out by element. None if it is unknown and its shape is too, or too large."""
    if isinstance(fact, Partial):
        return fact
    if not isinstance(fact, Unknown):
        return Partial(fact, np.full(fact.shape, b"", object))
    size = shape.num_elements()
    if size is None or size > MAX_ELEMENTS or not (dtype.is_numeric or dtype.is_bool):
        return None
    return Partial(tf.ones(shape, dtype), np.full(shape, fact.reason.encode(), object))


def simplest(values: tf.Tensor, reasons: np.ndarray) -> Fact:
    """Make the plainest fact that says the same."""
    unknown = is_unknown(reasons)
    if not unknown.any():
        return values
    if unknown.all() and len(set(reasons.flat)) == 1:
        return Unknown(reasons.flat[0].decode())
    if values.dtype.is_integer and not values.dtype.is_unsigned:
        # Unknown elements hold a stand-in, which must not be zero or a later division would fail.
        values = tf.where(unknown, tf.ones_like(values), values)
    return Partial(values, reasons)


def is_unknown(reasons: np.ndarray) -> np.ndarray:
    return np.asarray(reasons != b"")


# Ops that TensorFlow calls stateless, but whose result depends on more than their inputs. Seeded
# random ops are among them: XLA draws other numbers than the kernels do.
_IMPURE_PREFIXES = ("Stateless", "PyFunc", "EagerPyFunc", "Placeholder", "Xla", "TPU", "Fake")
_IMPURE_PARTS = ("Random", "Stochastic", "Replica", "Collective", "File", "Sampler", "Fractional")
_IMPURE_OPS = frozenset({"AllToAll", "DeviceIndex", "ImmutableConst"})
_LOOP_OPS = frozenset({"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"})

# Ops whose output size depends on the data, but is bounded by the inputs' own sizes.
_BOUNDED_PREFIXES = ("Unique", "Where", "ListDiff", "DynamicPartition")

# The endings of the names of inputs whose values never set a size.
_DATA_INPUTS = ("data", "params", "set1", "set2", "_values", "updates", "weights")


class NotFoldable(Exception):
    """An op cannot be evaluated; `args[0]` is the `Unknown` that stands for its outputs."""


class _Kernel(NamedTuple):
    function: Callable[..., Any]
    # The op's attributes, by `tf.raw_ops` parameter name, without those that the inputs imply.
    inputs: dict[str, Any]
    attrs: dict[str, str]


_kernels: dict[str, _Kernel | Unknown] = {}


def find_kernel(op: tf.Operation) -> _Kernel:
    """Look up the eager function of a pure op, and raise `NotFoldable` for any other."""
    kind = op.type
    if kind not in _kernels:
        _kernels[kind] = _inspect(op)
    kernel = _kernels[kind]
    if isinstance(kernel, Unknown):
        raise NotFoldable(kernel)
    return kernel


def _inspect(op: tf.Operation) -> _Kernel | Unknown:
    kind, op_def = op.type, op.op_def
    if kind in _LOOP_OPS or any("func" in attr.type for attr in op_def.attr):
        return Unknown(f"it comes out of the control flow op `{kind}`")
    impure = kind.startswith(_IMPURE_PREFIXES) and not kind.startswith("FakeQuant")
    impure = impure or kind in _IMPURE_OPS or any(part in kind for part in _IMPURE_PARTS)
    function = getattr(tf.raw_ops, kind, None)
    if op_def.is_stateful or impure or function is None:
        return Unknown(f"it depends on `{kind}`, which may give another result at each run")
    implied = {n for a in op_def.input_arg for n in (a.type_attr, a.number_attr, a.type_list_attr)}
    attrs = [attr.name for attr in op_def.attr if attr.name not in implied]
    names = [argument.name for argument in op_def.input_arg] + attrs
    parameters = [name for name in inspect.signature(function).parameters if name != "name"]
    # `tf.raw_ops` renames some inputs (`reduction_indices` is `axis`), so they are paired in order.
    renamed = iter(name for name in parameters if name not in names)
    parameter = {name: name if name in parameters else next(renamed, name) for name in names}
    inputs = {parameter[argument.name]: argument for argument in op_def.input_arg}
    return _Kernel(function, inputs, {parameter[name]: name for name in attrs})


def run(op: tf.Operation, inputs: Sequence[tf.Tensor], bounded: bool = False) -> list[tf.Tensor]:
    """Compute `op`'s outputs from eager inputs, unless they would be too large.

    `bounded` says that the caller has checked their size already.
    """
    if not bounded and any(static_size(output) is None for output in op.outputs):
        _check_inferred_size(op, inputs)
    try:
        outputs = _call(op, inputs)
    except (tf.errors.OpError, TypeError, ValueError) as error:
        raise NotFoldable(Unknown(f"`{op.name}` fails on its constant inputs")) from error
    if any(output.shape.num_elements() > MAX_ELEMENTS for output in outputs):
        raise NotFoldable(TOO_LARGE)
    return outputs


def _call(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    kernel = find_kernel(op)
    arguments = {parameter: op.get_attr(name) for parameter, name in kernel.attrs.items()}
    remaining = iter(inputs)
    for parameter, argument in kernel.inputs.items():
        if argument.number_attr:
            value = [next(remaining) for _ in range(op.get_attr(argument.number_attr))]
        elif argument.type_list_attr:
            value = [next(remaining) for _ in op.get_attr(argument.type_list_attr)]
        else:
            value = next(remaining)
        arguments[parameter] = value
    outputs = kernel.function(**arguments)
    return [outputs] if isinstance(outputs, tf.Tensor) else tf.nest.flatten(outputs)


def _check_inferred_size(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> None:
    """Bound outputs whose shapes the graph does not know, before allocating them."""
    if op.type.startswith(_BOUNDED_PREFIXES):
        return
    sizes = [x.shape.num_elements() for x in inputs]
    arguments = op.op_def.input_arg
    names = [a.name for a in arguments] if len(arguments) == len(inputs) else [""] * len(inputs)
    integers = [
        x.numpy()
        for x, name in zip(inputs, names, strict=True)
        if x.dtype.is_integer and not name.endswith(_DATA_INPUTS)
    ]
    try:
        with tf.Graph().as_default():
            outputs = _call(op, [tf.constant(x.numpy(), x.dtype) for x in inputs])
    except (TypeError, ValueError, OverflowError) as error:
        raise NotFoldable(Unknown(f"`{op.name}` fails on its constant inputs")) from error
    # Where even constant inputs leave a size open, an integer input may be what sets it.
    largest = max((int(np.abs(x).max(initial=0)) for x in integers), default=0) + 1
    for output in outputs:
        if output.shape.rank is None:
            size = largest * max(sizes, default=1)
        else:
            size = math.prod(size for size in output.shape if size is not None)
            size *= 1 if output.shape.is_fully_defined() else max([largest, *sizes])
        if size > MAX_ELEMENTS:
            raise NotFoldable(TOO_LARGE)
