"""Custom layers inside `tf.data`, on any backend."""

from collections.abc import Callable
from typing import Any

import keras

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import summarize
from kerasutils._trace import recording
from kerasutils._trace.effect import Draw, Loss

__all__ = ["for_tf_data"]


def for_tf_data(layer: keras.Layer, /, **call_arguments: Any) -> Callable[..., Any]:
    """Return a function that runs `layer` in `Dataset.map`, whichever backend is active.

    >>> import tensorflow as tf
    >>> noise = layers.StochasticDepth(keras.layers.GaussianNoise(0.1), rate=0.5)
    >>> batches = tf.data.Dataset.from_tensor_slices(np.ones((5, 3), "float32")).batch(2)
    >>> batches.map(ku.for_tf_data(noise, training=True)).element_spec.shape.as_list()
    [None, 3]

    The layer's random draws are fresh for every batch, with parallel calls too. On TensorFlow its
    ops join the pipeline. On JAX and torch each batch is handed to Python, where the layer runs
    eagerly, so such a dataset cannot be serialized or sent to another process.

    Args:
        layer: Any layer or model. It is given the whole element, in any nesting.
        **call_arguments: Passed to every call, such as `training=True`.
    """
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"`layer` must be a Keras layer or model. Received: {summarize(layer)}.")
    from kerasutils.backends.tensorflow import pipeline  # Only now is TensorFlow needed.

    def call(inputs: Any, seeds: list[tuple[keras.Variable, Any]]) -> Any:
        if not seeds:
            return layer(inputs, **call_arguments)
        # Each batch has seed states of its own, and what its draws make of them is dropped.
        own: dict[Any, Any] = {Draw(v): keras.ops.convert_to_tensor(x, v.dtype) for v, x in seeds}
        outcome = recording.record(lambda: layer(inputs, **call_arguments), own)
        kept = {
            effect: x
            for effect, x in outcome.effects.items()
            if effect not in own and not isinstance(effect, Loss)
        }
        return recording.apply(outcome._replace(effects=kept))

    run = pipeline.runner(layer, call)
    return plain_python(lambda *element: run(element[0] if len(element) == 1 else element))
