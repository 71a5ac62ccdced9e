import contextlib
import functools
from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_int, summarize
from kerasutils._core.recurrent import without_cudnn
from kerasutils.backends.keras_internals import (
    call_context_restored,
    get_mask,
    no_nodes_left,
    set_mask,
)
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.calling import on_default_device
from kerasutils.layers._shared.masks import call_with_mask, takes_mask
from kerasutils.layers._shared.wrapper import Wrapper, check_layer_argument, check_single_input
from kerasutils.utils import (
    constant_value,
    crop_like,
    dim_size,
    merge_dims,
    pad_to_multiple,
    shape_list,
    split_dim,
)


@keras.saving.register_keras_serializable(package="kerasutils")
class Windowed(Wrapper):
    """Applies a layer to each window of a sequence of any length.

    >>> local = layers.Windowed(keras.layers.GRU(8, return_sequences=True), window_size=4)
    >>> local(keras.Input((None, 3))).shape
    (None, None, 8)

    Axis 1 is padded with zeros to a multiple of `window_size`, cut into windows that do not
    overlap, and put together again. `layer` gets a mask that hides the padding and whatever the
    incoming mask hides. If it takes no mask, it sees zeros there, and Keras warns.

    Args:
        layer: A layer or model from `(batch, window_size, ...)` to `(batch, window_size, ...)`.
        window_size: The length of a window.

    Call arguments:
        inputs: A tensor of shape `(batch, length, ...)`.
        training: A bool or a tensor, passed on to `layer`.
        mask: A mask of shape `(batch, length)`, passed on to the output.
    """

    _layer_arguments = ("layer",)

    def __init__(self, layer: keras.Layer, window_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = check_layer_argument(layer, "layer")
        self.window_size = as_int(window_size, "window_size", minimum=1)

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        inputs, mask = on_default_device((inputs, mask))
        incoming = mask = get_mask(inputs) if mask is None else mask
        batch, length, *_ = shape_list(inputs)
        known = constant_value(dim_size(inputs, 1))
        fits = self.window_size == 1 or (known is not None and known % self.window_size == 0)
        x = inputs
        if mask is not None:
            mask = ops.cast(mask, "bool")
            if not takes_mask(self.layer):
                trailing = (None,) * (len(x.shape) - len(mask.shape))
                x = ops.where(mask[(..., *trailing)], x, ops.zeros((), x.dtype))
        elif not fits:
            mask = ops.ones((batch, length), "bool")

        windows = self._to_windows(x)
        count = shape_list(windows)[1]
        windows = merge_dims(windows, 0, 1)
        if mask is not None:
            # As integers, since ONNX runtimes pad no bools.
            mask = ops.cast(merge_dims(self._to_windows(ops.cast(mask, "int32")), 0, 1), "bool")
        # An incoming mask may hide a whole window, which cuDNN's recurrent kernels refuse.
        with contextlib.nullcontext() if incoming is None else without_cudnn(self.layer):
            y = self._by_phase(
                functools.partial(call_with_mask, self.layer, windows, mask), training
            )
        y = merge_dims(split_dim(y, 0, (batch, count)), 1, 2)
        y = y if fits else crop_like(y, 1, inputs)
        set_mask(y, incoming)
        return y

    def _to_windows(self, x: Tensor) -> Tensor:
        return split_dim(pad_to_multiple(x, 1, self.window_size), 1, (-1, self.window_size))

    def _output_spec(self, inputs: Any) -> Any:
        check_single_input(self, inputs)
        if len(inputs.shape) < 2:
            raise ValueError(
                f"`Windowed` takes a tensor of shape (batch, length, ...). Received: "
                f"{summarize(inputs)}."
            )
        windows = keras.KerasTensor((None, self.window_size, *inputs.shape[2:]), inputs.dtype)
        mask = keras.KerasTensor(windows.shape[:2], "bool") if takes_mask(self.layer) else None
        with no_nodes_left(self.layer), call_context_restored(training=None):
            y = call_with_mask(self.layer, windows, mask, None)
        if keras.tree.is_nested(y) or y.shape[1:2] not in ((self.window_size,), (None,)):
            raise ValueError(
                f"`layer` must give one tensor with an entry for each of the {self.window_size} "
                f"positions of a window. It gave {keras.tree.map_structure(summarize, y)} for "
                f"{summarize(windows)}. A recurrent layer needs `return_sequences=True`."
            )
        return keras.KerasTensor((*inputs.shape[:2], *y.shape[2:]), y.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "window_size": self.window_size}
