"""Finding out whether a layer that accepts a mask also heeds it."""

import math
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import as_inner_calls
from kerasutils._core.arguments import to_numpy
from kerasutils.layers._shared.masks import call_with_mask


def sees_padding(
    layer: keras.Layer, shape: tuple[int, ...], rank: int, dtype: str, training: bool | None
) -> bool:
    """Whether the values under a mask of this `rank` may change the outputs that it keeps."""
    # Each framework traces for one thread, so another one runs eagerly whatever this one is doing.
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(_differs, layer, shape, rank, dtype, training)
        return trial.exception() is not None or trial.result()


def _differs(
    layer: keras.Layer, shape: tuple[int, ...], rank: int, dtype: str, training: bool | None
) -> bool:
    rng = np.random.default_rng(0)
    # Not its own weights, which may not exist yet, or may start as zeros that hide the padding.
    weights = [(v, _stand_in(v, rng)) for v in layer.variables]
    is_real = np.ones(shape[:rank], bool)
    is_real.flat[-1] = False
    x = rng.normal(size=shape) if "float" in dtype else np.ones(shape)
    outputs = []
    for padding in (0, 3 * x if "float" in dtype else x):
        padded = x.copy()
        padded[~is_real] = np.broadcast_to(padding, shape)[~is_real]
        with keras.StatelessScope(weights, initialize_variables=False), as_inner_calls():
            inputs = ops.convert_to_tensor(padded.astype(dtype))
            y = call_with_mask(layer, inputs, ops.convert_to_tensor(is_real), training)
        outputs.append(to_numpy(y)[is_real].astype(float))
    return not np.allclose(outputs[0], outputs[1], rtol=1e-4, atol=1e-6)


def _stand_in(variable: keras.Variable, rng: np.random.Generator) -> np.ndarray:
    if not (variable.trainable and "float" in variable.dtype):
        return np.ones(variable.shape, variable.dtype)
    scale = math.prod(variable.shape[:-1]) ** -0.5
    return np.asarray(scale * rng.standard_normal(variable.shape, "float32"), variable.dtype)
