import contextlib
import functools
import math
import numbers
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import (
    as_inner_calls,
    call_context_restored,
    get_mask,
    no_nodes_left,
    set_mask,
    without_cudnn,
)
from kerasutils._core.arguments import as_int, as_several, dtype_of, summarize, to_numpy
from kerasutils._core.masks import all_true, spread, with_trailing_axes
from kerasutils._trace.effect import only_shapes_matter
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor
from kerasutils.layers._shared.calling import call_with_mask, on_default_device, takes_mask
from kerasutils.layers._shared.wrapper import Wrapper, check_layer_argument, check_single_input
from kerasutils.utils import pad_to_multiple, rearrange, shape_list

# For each `Windowed`, the values of `training` with which its layer has been tried on padding.
_tried: weakref.WeakKeyDictionary[keras.Layer, set] = weakref.WeakKeyDictionary()


@keras.saving.register_keras_serializable(package="kerasutils")
class Windowed(Wrapper):
    """Applies a layer to each window of a sequence or an image, of any size.

    >>> local = layers.Windowed(keras.layers.GRU(8, return_sequences=True), window_size=4)
    >>> local(keras.Input((None, 3))).shape
    (None, None, 8)
    >>> layers.Windowed(keras.layers.Dense(8), (7, 7), shift=3)(keras.Input((None, 30, 3))).shape
    (None, None, 30, 8)

    The axes after the batch are padded with zeros, cut into windows that do not overlap, and put
    together again. `layer` gets a mask that hides the padding and whatever the incoming mask hides.
    If it takes no mask, it sees zeros there, and Keras warns. If it takes one and still lets the
    padding change real positions, this layer finds that out on a trial window, and warns.

    Args:
        layer: A layer or model that takes and gives shapes `(windows, *window_size, ...)`.
        window_size: The length of a window, or a tuple such as `(height, width)` for images.
        shift: Where the first whole window starts, as one int or one for each axis. What lies
            before it is a window of its own, so no window joins opposite edges.

    Call arguments:
        inputs: A tensor of shape `(batch, length, ...)`, or `(batch, height, width, ...)`.
        training: A bool or a tensor, passed on to `layer`.
        mask: A mask of shape `(batch, length)` or `(batch, height, width)`, which the output keeps.
    """

    _layer_arguments = ("layer",)

    def __init__(
        self,
        layer: keras.Layer,
        window_size: int | Sequence[int],
        *,
        shift: int | Sequence[int] = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.layer = check_layer_argument(layer, "layer")
        self.window_size, self.shift = (
            _read(window_size, "window_size", 1),
            _read(shift, "shift", 0),
        )
        self._sizes = tuple(as_several(self.window_size))
        shifts = [self.shift] * len(self._sizes) if isinstance(self.shift, int) else self.shift
        if (
            not self._sizes
            or len(shifts) != len(self._sizes)
            or any(map(int.__ge__, shifts, self._sizes))
        ):
            raise ValueError(
                "`window_size` needs at least one size, and `shift` must be below it on each axis. "
                f"Received: window_size={window_size} and shift={shift}."
            )
        self._leads = tuple(-shift % size for shift, size in zip(shifts, self._sizes, strict=True))

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        inputs, mask = on_default_device((inputs, mask))
        incoming = get_mask(inputs) if mask is None else mask
        axes = tuple(range(1, len(self._sizes) + 1))
        batch, *lengths = outer = shape_list(inputs)[: len(axes) + 1]
        fits = not any(self._leads) and all(
            size == 1 or (type(length) is int and length % size == 0)
            for length, size in zip(lengths, self._sizes, strict=True)
        )
        mask = None if fits else all_true(outer)
        x = inputs if get_mask(inputs) is None else ops.copy(inputs)  # The copy has no mask.
        if incoming is not None:
            mask = spread(incoming, outer)
            if not takes_mask(self.layer):
                x = ops.where(with_trailing_axes(mask, len(x.shape)), x, ops.zeros((), x.dtype))

        whole = " ".join(f"(n{axis} w{axis})" for axis in axes)
        counts, windows = (" ".join(f"{letter}{axis}" for axis in axes) for letter in "nw")
        sides = [f"b {whole} ...", f"(b {counts}) {windows} ..."]
        sizes: dict[str, Size] = {f"w{axis}": self._sizes[axis - 1] for axis in axes}
        x = self._padded(x, axes)
        sizes |= {f"n{axis}": shape_list(x)[axis] // sizes[f"w{axis}"] for axis in axes}
        x = rearrange(x, " -> ".join(sides), **sizes)
        if mask is not None:  # As integers, since some runtimes move no bools.
            mask = self._padded(ops.cast(mask, "int32"), axes)
            mask = ops.cast(rearrange(mask, " -> ".join(sides), **sizes), "bool")
        # An incoming mask may hide a whole window, and a shift the start of one. cuDNN's recurrent
        # kernels refuse both.
        is_plain = incoming is None and not any(self._leads)
        with contextlib.nullcontext() if is_plain else without_cudnn(self.layer):
            y = self._by_phase(functools.partial(self._on_windows, x, mask, not fits), training)
        set_mask(y, None)
        y = rearrange(y, " -> ".join(reversed(sides)), b=batch, **sizes)
        for axis, length, lead in zip(axes, lengths, self._leads, strict=True):
            y = y if fits else backend.ops.crop_axis(y, axis, length, lead)
        set_mask(y, incoming)
        return y

    def _on_windows(self, x: Tensor, mask: Any, is_padded: bool, training: bool | None) -> Tensor:
        y = call_with_mask(self.layer, x, mask, training)
        if (
            is_padded
            and training not in _tried.setdefault(self, set())
            and not only_shapes_matter()
        ):
            _tried[self].add(training)
            self._announce_padding(x, training)
        return y

    def _announce_padding(self, x: Tensor, training: bool | None) -> None:
        shape = (1, *(n if type(n) is int else 2 for n in shape_list(x)[1:]))
        # Keras itself warns of a layer that takes no mask.
        if takes_mask(self.layer) and sees_padding(
            self.layer, shape, len(self._sizes) + 1, dtype_of(x), training
        ):
            warnings.warn(
                f"The layer `{self.layer.name}` accepts the mask that `Windowed` gives it, but the "
                "padding under that mask can still change its outputs at real positions. Have it "
                f"use the mask, or give it sizes that are multiples of {self.window_size}.",
                stacklevel=1,
            )

    def _padded(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if any(self._leads):
            leads = [0, *self._leads, *[0] * (len(x.shape) - len(axes) - 1)]
            x = ops.pad(x, [(lead, 0) for lead in leads])
        return pad_to_multiple(x, axes, self._sizes)

    def _output_spec(self, inputs: Any) -> Any:
        check_single_input(self, inputs)
        rank = len(self._sizes) + 1
        if len(inputs.shape) < rank:
            lengths = "length" if rank == 2 else f"{rank - 1} axes to cut into windows"
            raise ValueError(
                f"`Windowed` takes a tensor of shape (batch, {lengths}, ...). Received: "
                f"{summarize(inputs)}."
            )
        windows = keras.KerasTensor((None, *self._sizes, *inputs.shape[rank:]), inputs.dtype)
        mask = keras.KerasTensor(windows.shape[:rank], "bool") if takes_mask(self.layer) else None
        with no_nodes_left(self.layer), call_context_restored(training=None):
            y = call_with_mask(self.layer, windows, mask, None)
        if (
            keras.tree.is_nested(y)
            or len(y.shape) < rank
            or any(
                size not in (own, None) for size, own in zip(y.shape[1:], self._sizes, strict=False)
            )
        ):
            raise ValueError(
                f"`layer` must give one tensor with an entry for each of the {self.window_size} "
                f"positions of a window. It gave {keras.tree.map_structure(summarize, y)} for "
                f"{summarize(windows)}. A recurrent layer needs `return_sequences=True`."
            )
        return keras.KerasTensor((*inputs.shape[:rank], *y.shape[rank:]), y.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "window_size": self.window_size, "shift": self.shift}


def _read(value: Any, name: str, minimum: int) -> int | tuple[int, ...]:
    sizes = tuple(as_int(size, name, minimum) for size in as_several(value))
    return sizes[0] if isinstance(value, numbers.Integral) else sizes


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
