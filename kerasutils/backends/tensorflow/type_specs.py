"""TensorFlow's own tensor specs."""

from typing import Any

import tensorflow as tf

from kerasutils.backends.tensorflow.internals import EagerTensor
from kerasutils.backends.types import Description

_COMPOSITE = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices, tf.experimental.ExtensionType)


def make_spec(description: Description, name: str | None) -> tf.TypeSpec:
    shape, dtype, sparse, ragged = description
    if sparse:
        return tf.SparseTensorSpec(shape, dtype)
    if ragged:
        inner = enumerate(shape or ())
        rank = max((axis for axis, size in inner if size is None), default=1)
        return tf.RaggedTensorSpec(shape, dtype, ragged_rank=max(rank, 1))
    return tf.TensorSpec(shape, dtype, name)


def native_spec(x: Any, dynamic_batch: bool, name: str | None) -> tf.TypeSpec | None:
    """Keep what a `Description` cannot hold: ragged ranks, names and extension types."""
    if type(x) is EagerTensor or isinstance(x, tf.Tensor | tf.Variable):
        return tf.TensorSpec(_shape(x, dynamic_batch), x.dtype, name)
    if isinstance(x, tf.TypeSpec):
        spec = x
    elif isinstance(x, _COMPOSITE):
        spec = tf.type_spec_from_value(x)
    else:
        return None
    if isinstance(spec, tf.TensorSpec):
        name = spec.name if name is None else name
        return tf.TensorSpec(_shape(spec, dynamic_batch), spec.dtype, name)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(_shape(spec, dynamic_batch), spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        layout = (spec.ragged_rank, spec.row_splits_dtype, spec.flat_values_spec)
        return tf.RaggedTensorSpec(_shape(spec, dynamic_batch), spec.dtype, *layout)
    return spec


def _shape(x: Any, dynamic_batch: bool) -> Any:
    shape = x.shape
    if not (dynamic_batch and shape.rank):
        return shape
    sizes = shape.as_list()
    sizes[0] = None
    return sizes
