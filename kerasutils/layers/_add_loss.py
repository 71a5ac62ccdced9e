import math
import numbers
from typing import Any

import keras

from kerasutils._compat.keras_internals import LayerWithLosses
from kerasutils._core.arguments import dtype_of, summarize
from kerasutils._core.sizes import product, sizes_of
from kerasutils._shapes.arranging import reduced
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor


@keras.saving.register_keras_serializable(package="kerasutils")
class AddLoss(LayerWithLosses):
    """Returns its first input and adds the mean of its second to the model's loss.

    >>> inputs = keras.Input((2,))
    >>> model = keras.Model(inputs, layers.AddLoss(0.5)(inputs, keras.ops.square(inputs)))
    >>> outputs = model(np.float32([[1, 3]]))
    >>> float(model.losses[0])
    2.5

    This is what `model.add_loss(tensor)` did in Keras 2. Go on with what the layer returns, since
    a functional model holds only the layers that lead to its outputs.

    Args:
        weight: A factor for the loss.

    Call arguments:
        x: Tensors, in any nesting. They keep their dtypes and masks.
        loss: A tensor of any shape. Every element counts, so pool a padded one with `reduce` first.
    """

    def __init__(self, weight: float = 1.0, **kwargs: Any) -> None:
        # Under mixed precision, Keras would round the loss and change the dtype of `x`.
        super().__init__(**{"autocast": False, **kwargs})
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"`weight` must be a float. Received: {summarize(weight)}.")
        if not math.isfinite(weight):
            raise ValueError(f"`weight` must be finite. Received: {weight}.")
        self.weight: float = float(weight)
        self.supports_masking = True

    def call(self, x: Any, loss: Tensor) -> Any:
        _check_loss(loss)
        loss = backend.ops.cast(loss, "float64" if dtype_of(loss) == "float64" else "float32")
        # An empty batch adds 0, where a plain mean would be NaN.
        count = backend.ops.cast(backend.ops.to_scalar(product(sizes_of(loss))), dtype_of(loss))
        total = reduced(loss, tuple(range(len(loss.shape))), "sum")
        self.add_loss(self.weight * total / backend.ops.where(count > 0, count, 1))
        return x

    def compute_output_spec(self, x: Any, loss: Tensor) -> Any:
        _check_loss(loss)
        return keras.tree.map_structure(
            lambda each: keras.KerasTensor(each.shape, each.dtype, getattr(each, "sparse", False)),
            x,
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "weight": self.weight}


def _check_loss(loss: Any) -> None:
    if not owner_of(loss).is_tensor(loss):
        raise TypeError(
            f"`loss` must be one tensor. Received: {summarize(loss)}. Call the layer once for each."
        )
