import contextlib
import functools
import math
import numbers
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
    in_shape_inference,
    no_nodes_left,
    set_mask,
    stored_value,
    without_cudnn,
)
from kerasutils._compat.trainer_internals import forward_pass_state
from kerasutils._compat.upstream import ignoring_warnings
from kerasutils._core.arguments import as_int, as_several, dtype_of, summarize, to_numpy
from kerasutils._core.masks import all_true, spread, with_trailing_axes
from kerasutils._trace.checks import check
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor
from kerasutils.layers._wrapper import (
    Wrapper,
    call_with_mask,
    check_layer_argument,
    check_single_input,
    on_default_device,
    takes_mask,
)
from kerasutils.utils import pad_to_multiple, rearrange, shape_list

# For each `Windowed` and each value of `training`, whether the padding changes real positions.
_sees_padding: weakref.WeakKeyDictionary[keras.Layer, dict] = weakref.WeakKeyDictionary()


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
    If it takes no mask, it sees zeros there. It is tried once on made-up windows. If the padding
    changes its outputs at real positions, a size that needs padding fails as `error_if` does.

    Args:
        layer: A layer or model that takes and gives shapes `(windows, *window_size, ...)`.
        window_size: The length of a window, or a tuple such as `(height, width)` for images.
        shift: Where the first whole window starts, as one int or one for each axis. What lies
            before it is a window of its own, so no window joins opposite edges.
        check_padding: If false, the padding may change real positions.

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
        check_padding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.check_padding = check_padding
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
            run = functools.partial(self._on_windows, x, mask, None if fits else lengths)
            y = self._by_phase(run, training)
        set_mask(y, None)
        y = rearrange(y, " -> ".join(reversed(sides)), b=batch, **sizes)
        for axis, length, lead in zip(axes, lengths, self._leads, strict=True):
            y = y if fits else backend.ops.crop_axis(y, axis, length, lead)
        set_mask(y, incoming)
        return y

    def _on_windows(self, x: Tensor, mask: Any, lengths: Any, training: bool | None) -> Tensor:
        """Call the layer. `lengths` are the sizes before padding, if there may have been any."""
        y = call_with_mask(self.layer, x, mask, training)
        if lengths is None or not self.check_padding or in_shape_inference():
            return y
        verdicts = _sees_padding.setdefault(self, {})
        if training not in verdicts:
            shape = tuple(n if type(n) is int else 2 for n in shape_list(x)[1:])
            arguments = self.layer, shape, self._leads, dtype_of(x), training
            # Each framework traces for one thread, so another one runs eagerly.
            with ThreadPoolExecutor(1) as pool, ignoring_warnings("Layer .* with a mask attached"):
                trial = pool.submit(_padding_matters, *arguments)
                verdicts[training] = trial.exception() is not None or trial.result()
        if not verdicts[training]:
            return y
        sizes = (n if type(n) is int else backend.ops.to_scalar(n) for n in lengths)
        rest = sum(length % size for length, size in zip(sizes, self._sizes, strict=True))
        message = (
            f"The padding that `Windowed` adds changes the outputs of `{self.layer.name}` at real "
            f"positions. Have that layer use its mask, or give it sizes that are multiples of "
            f"{self.window_size} and no shift. To accept the change, pass `check_padding=False`."
        )
        return check([y], any(self._leads) or rest > 0, message)[0]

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
        names = ("window_size", "shift", "check_padding")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Wrapper:
        # A model that was saved without this key was trained with whatever its padding does.
        return super().from_config({"check_padding": False, **config})


def _read(value: Any, name: str, minimum: int) -> int | tuple[int, ...]:
    sizes = tuple(as_int(size, name, minimum) for size in as_several(value))
    return sizes[0] if isinstance(value, numbers.Integral) else sizes


def _padding_matters(
    layer: keras.Layer, shape: tuple, leads: tuple, dtype: str, training: bool | None
) -> bool:
    """Whether padding changes what `layer` gives at the real positions of made-up windows."""
    rng = np.random.default_rng(0)
    # Not its own weights, which may not exist yet, or may start as zeros that hide the padding.
    state = set(map(id, forward_pass_state(layer)))
    weights = [(v, _known(v) if id(v) in state else _stand_in(v, rng)) for v in layer.variables]
    x, filler = np.ones((1, *shape)), 1
    if "float" in dtype:  # Against a maximum or a threshold, a zero shows only beside some values.
        noise, large = rng.normal(size=shape), 4 if "16" in dtype else 30
        x = np.stack(
            [noise / large, *(y * n for y in (noise, abs(noise), -abs(noise)) for n in (1, large))]
        )
        filler = 3 * x[:, ::-1] * rng.choice([-1, 1], shape)

    def run(x: np.ndarray, is_real: np.ndarray | None, training: bool | None) -> np.ndarray:
        inputs = ops.convert_to_tensor(x.astype(dtype))
        mask = None if is_real is None else ops.convert_to_tensor(is_real)
        restore_generator = backend.runtime.random_state()  # Each run must draw the same numbers.
        try:
            with keras.StatelessScope(weights, initialize_variables=False), as_inner_calls():
                return to_numpy(call_with_mask(layer, inputs, mask, training))
        finally:
            restore_generator()

    def matters(part: tuple[slice, ...]) -> bool:
        is_real = np.zeros(x.shape[: len(leads) + 1], bool)
        is_real[part] = True
        padded = [np.where(with_trailing_axes(is_real, x.ndim), x, y) for y in (0, filler)]
        is_read = not _are_close(*(run(y, is_real, training)[part] for y in padded))
        if part[-1].start and not is_read:  # A shift moves the positions, as it is meant to.
            return False
        # Zeros are right for a layer that would add them itself, as one convolution does. Dropout
        # would draw other numbers for a shorter window, but statistics need the training phase.
        phase = bool(is_read and training and layer.non_trainable_weights)
        whole = run(padded[0], is_real, phase)[part]
        try:
            return not _are_close(whole, run(x[part], None, phase).reshape(whole.shape))
        except Exception:  # It takes only whole windows.
            return is_read

    # The real part of a window: the shortest and the longest, along one axis at a time.
    return any(
        matters((*[slice(None)] * axis, slice(start, end)))
        for axis, (size, lead) in enumerate(zip(shape, leads, strict=False), start=1)
        for start, end in sorted({(0, 1), (0, size - 1), (lead, size)})
        if 0 < end - start < size
    )


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Compare windows, each to within the rounding of its own largest entry."""
    rounding, (a, b) = 1e-4 if a.itemsize > 2 else 2e-2, (x.astype(float) for x in (a, b))
    scale = np.abs(np.nan_to_num(a, posinf=0, neginf=0)).max(tuple(range(1, a.ndim)), keepdims=True)
    return np.isfinite(a).any() and np.isclose(a, b, 0, rounding * scale, equal_nan=True).all()


def _known(variable: keras.Variable) -> np.ndarray:
    """Give a table, such as a causal mask, as it is. Zeros might hide the padding."""
    value = None if (stored := stored_value(variable)) is None else to_numpy(stored)
    return (
        value.copy()
        if value is not None and value.any()
        else np.ones(variable.shape, variable.dtype)
    )


def _stand_in(variable: keras.Variable, rng: np.random.Generator) -> np.ndarray:
    if "float" not in variable.dtype:
        return np.ones(variable.shape, variable.dtype)
    scale = math.prod(variable.shape[:-1]) ** -0.5
    return np.asarray(scale * rng.standard_normal(variable.shape, "float32"), variable.dtype)
