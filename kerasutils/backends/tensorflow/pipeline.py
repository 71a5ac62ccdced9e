"""Running a layer inside `tf.data`, whose calls may run side by side."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from kerasutils._compat.keras_internals import is_seed_state, no_nodes_left, stored_value
from kerasutils.backends import backend, owner_of

Call = Callable[[Any, list[tuple[keras.Variable, Any]]], Any]  # From inputs and seed states.

_SEEDS = 2**31 - 2  # Every backend takes a seed below this.
_WIDE_INTEGERS = ("int64", "uint64")


def runner(layer: keras.Layer, call: Call) -> Callable[[Any], Any]:
    return (_in_graph if backend.folder == "tensorflow" else _through_python)(layer, call)


def _in_graph(layer: keras.Layer, call: Call) -> Callable[[Any], Any]:
    """On TensorFlow, the layer's own ops are the pipeline's."""
    with tf.init_scope():
        lock = tf.CriticalSection()

    def reserve(state: keras.Variable) -> Any:
        # Two calls that read a state before either has advanced it would draw the same numbers.
        counted = lock.execute(lambda: state.value.assign_add([0, 1]).read_value())
        return tf.stack([(counted[0] + counted[1] * 1_000_003) % _SEEDS, 0 * counted[1]])

    def run(inputs: Any) -> Any:
        if not layer.built and all(isinstance(x, tf.Tensor) for x in keras.tree.flatten(inputs)):
            _output_specs(layer, call, inputs)
        return call(inputs, [(v, reserve(v)) for v in layer.variables if is_seed_state(v)])

    return run


def _through_python(layer: keras.Layer, call: Call) -> Callable[[Any], Any]:
    """On another backend, the pipeline hands each batch to Python."""
    lock = threading.Lock()

    def run(inputs: Any) -> Any:
        given = {x.dtype.name for x in map(_checked, keras.tree.flatten(inputs))}
        with _room_for(given):
            outputs = _output_specs(layer, call, inputs)
        # A 64-bit dtype that no input has is only a side effect of making room.
        found = [y.dtype for y in keras.tree.flatten(outputs) if y is not None]
        dtypes = [name if name in given else backend.runtime.nearest_dtype(name) for name in found]
        layout = keras.tree.map_structure(lambda _: 0, inputs)
        states = [(v, _fork(v)) for v in layer.variables if is_seed_state(v)]
        has_other_state = len(layer.non_trainable_variables) > len(states)
        batches = itertools.count()

        def on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            batch = next(batches)
            seeds = [
                (v, np.random.default_rng([*key, batch]).integers(_SEEDS, size=2) // 2)
                for v, key in states
            ]
            with lock if has_other_state else contextlib.nullcontext(), _room_for(given):
                tensors = [ops.convert_to_tensor(np.array(x), x.dtype.name) for x in arrays]
                results = call(keras.tree.pack_sequence_as(layout, tensors), seeds)
            ys = [owner_of(y).to_numpy(y) for y in keras.tree.flatten(results) if y is not None]
            _refuse_if_cut(arrays, ys)
            return [y.astype(dtype, copy=False) for y, dtype in zip(ys, dtypes, strict=True)]

        results = iter(
            tf.nest.flatten(tf.numpy_function(on_host, keras.tree.flatten(inputs), dtypes))
        )
        return keras.tree.map_structure(
            lambda y: None if y is None else tf.ensure_shape(next(results), y.shape), outputs
        )

    return run


def _checked(x: Any) -> tf.Tensor:
    if not isinstance(x, tf.Tensor) or x.dtype == tf.string or x.shape.rank is None:
        raise TypeError(
            "On this backend, `for_tf_data` takes dense tensors of numbers, of known rank. "
            f"Received: {x!r}. Pass only those parts of the element to it."
        )
    return x


def _room_for(dtypes: set[str]) -> contextlib.AbstractContextManager:
    """Let this thread hold 64-bit values, if there are any. Only JAX needs telling."""
    if backend.folder != "jax" or dtypes.isdisjoint([*_WIDE_INTEGERS, "float64", "complex128"]):
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64()


def _refuse_if_cut(inputs: Sequence[np.ndarray], outputs: list[np.ndarray]) -> None:
    """Refuse an integer that needs 64 bits, where Keras's ops have 32 and seem to have read it."""
    for x in (x for x in inputs if x.dtype.name in _WIDE_INTEGERS):
        narrow = keras.backend.result_type(x.dtype.name, x.dtype.name)
        if not (lost := x[x.astype(narrow) != x]).size:
            continue
        is_kept = any(y.dtype == x.dtype for y in outputs)
        narrowed = (y for y in outputs if y.dtype == narrow)
        if not is_kept or any(all(not np.array_equal(y, z) for z in inputs) for y in narrowed):
            raise ValueError(
                f"The integer {lost[0]} needs 64 bits, and the layer's ops cut it to 32. Call "
                '`keras.config.set_x64_mode("explicit_x64")` first, or keep it out of the layer.'
            )


def _fork(state: keras.Variable) -> list[int]:
    """Take a key from a seed generator. While `fit` runs on JAX, its variable may be empty."""
    with tf.init_scope():
        key = owner_of(stored_value(state)).to_numpy(stored_value(state)).copy()
        state.assign(key + np.array([0, 1], key.dtype))
    return [int(part) % 2**32 for part in key]


def _output_specs(layer: keras.Layer, call: Call, inputs: Any) -> Any:
    """Build the layer, and give its outputs as `KerasTensor`s."""
    specs = keras.tree.map_structure(
        lambda x: keras.KerasTensor(_checked(x).shape.as_list(), x.dtype.name), inputs
    )
    # Outside the graph, where Keras's own preprocessing layers would switch to TensorFlow's ops.
    with tf.init_scope(), no_nodes_left(layer):
        return call(specs, [])
