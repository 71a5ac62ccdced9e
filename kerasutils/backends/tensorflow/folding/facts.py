"""What is known of a tensor: all of it (an eager tensor), part of it, or nothing."""

from typing import NamedTuple, TypeAlias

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
