"""Making tensors."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import layer_methods
from kerasutils._compat.keras_internals import (
    current_scope,
    forget_global_seed_generator,
    in_shape_inference,
)
from kerasutils._core.arguments import as_int, as_tensor, summarize
from kerasutils._core.sizes import read_size
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.torchlike._conventions import (
    NUMBERS,
    cast,
    deliver,
    kind_of,
    read_dtype,
    real_dtype,
)
from kerasutils.torchlike.portable import Torchlike
from kerasutils.utils import constant_value, is_symbolic_tensor

_NO_VARIABLE_HERE = (
    "`requires_grad=True` makes a variable, which cannot be done in a functional model or a "
    "traced `call`. Make it in the layer's `__init__` or `build`, as an attribute."
)


def zeros(
    *sizes: Any,
    size: Any = None,
    out: Any = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return zeros. The sizes come loose or as one sequence, as for `ones` and `randn`.

    >>> torchlike.zeros(2, 3, requires_grad=True).trainable
    True

    Args:
        *sizes: Ints, or inside a layer run-time sizes from `shape_list`.
        size: The sizes, by keyword.
        out: A `keras.Variable` to assign and return.
        dtype: A dtype of Keras's, NumPy's or torch's.
        device: A name such as "cpu", "cuda" or "gpu:0", or a `torch.device`.
        requires_grad: Whether to return a trainable `keras.Variable`, as in a layer's `__init__`
            or `build`. Not inside a traced `call`.
    """
    return _create(ops.zeros, _read_sizes(sizes, size), out, dtype, device, requires_grad)


def ones(
    *sizes: Any,
    size: Any = None,
    out: Any = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return ones. The arguments are those of `zeros`.

    >>> tuple(torchlike.ones((2, 3), dtype="int32").shape)
    (2, 3)
    """
    return _create(ops.ones, _read_sizes(sizes, size), out, dtype, device, requires_grad)


def full(
    size: Any,
    fill_value: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of one number, whose type sets the dtype. The options are those of `zeros`.

    >>> ku.constant_value(torchlike.full((2,), True)).tolist()
    [True, True]
    """
    if isinstance(fill_value, np.generic | np.ndarray) and not fill_value.shape:
        fill_value = fill_value.item()
    is_number = type(fill_value) in NUMBERS
    if not is_number:
        if not owner_of(fill_value).is_tensor(fill_value) or len(fill_value.shape):
            raise TypeError(
                "`fill_value` must be a number or a tensor of rank 0. Received: "
                f"{summarize(fill_value)}."
            )
        fill_value = as_tensor(fill_value, "fill_value")
        _refuse_unrecorded(fill_value, device, requires_grad)
        if requires_grad and is_symbolic_tensor(fill_value):
            raise TypeError("With `requires_grad=True`, `fill_value` must have a value already.")
    if dtype is None and out is None and kind_of(fill_value) < 2:
        dtype = int if kind_of(fill_value) else bool

    def fill(shape: tuple, dtype: str) -> Tensor:
        if not is_number:  # Copied, since on torch a broadcast shares one element's memory.
            return cast(ops.copy(ops.broadcast_to(cast(fill_value, dtype), shape)), dtype)
        convert: Any = float if "float" in dtype else int if "int" in dtype else bool
        return ops.full(shape, convert(fill_value), dtype)

    return _create(fill, _read_sizes((size,), None), out, dtype, device, requires_grad)


def zeros_like(
    input: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return zeros in the shape of `input`, and its dtype by default. See `zeros` for the options.

    >>> torchlike.zeros_like(keras.Input((3,))).shape
    (None, 3)
    """
    return _like(ops.zeros, ops.zeros_like, input, dtype, device, requires_grad)


def ones_like(
    input: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return ones in the shape of `input`, and its dtype by default. See `zeros` for the options.

    >>> torchlike.ones_like(keras.Input((3,))).shape
    (None, 3)
    """
    return _like(ops.ones, ops.ones_like, input, dtype, device, requires_grad)


def _like(
    by_sizes: Callable,
    by_tensor: Callable,
    input: Any,
    dtype: Any,
    device: Any,
    requires_grad: bool,
) -> Tensor:
    x = as_tensor(input, "input")
    _refuse_unrecorded(x, device, requires_grad)
    make, like = (by_sizes, tuple(x.shape)) if requires_grad else (by_tensor, x)
    return _create(make, like, None, dtype or real_dtype(x), device, requires_grad)


def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    out: Any = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return the numbers from `start` up to `end`, or from 0 up to a lone argument.

    >>> ku.constant_value(torchlike.arange(1, 6, 2)).tolist()
    [1, 3, 5]

    Inside a layer, `start` and `end` may be sizes from `shape_list`. See `zeros` for the options.
    """
    start, end = (0, start) if end is None else (start, end)
    bounds = [x if (known := constant_value(x)) is None else known for x in (start, end, step)]
    start, end, step = (x if type(x) is float or type(x) is int else _read_size(x) for x in bounds)
    is_known = all(type(x) in NUMBERS for x in (start, end))
    if type(step) not in NUMBERS or not step or (is_known and (end - start) * step < 0):
        raise ValueError(
            f"`step` must be a number that leads from {start} to {end}. Received: {step}."
        )
    if dtype is None and out is None and float not in map(type, bounds):
        dtype = int

    def count_up(sizes: tuple, dtype: str) -> Tensor:
        if is_known:
            return cast(
                ops.convert_to_tensor(np.arange(start, end, step).astype(dtype), dtype), dtype
            )
        first = start if type(start) in NUMBERS else cast(backend.ops.to_scalar(start), dtype)
        return cast(cast(backend.ops.range(sizes[0]), dtype) * step + first, dtype)

    if is_known:
        count = len(np.arange(start, end, step))
    elif float in map(type, bounds):
        raise TypeError("With a size that is not known yet, `arange` takes only integers.")
    else:
        count = end - start if step == 1 else -((start - end) // step)
    return _create(count_up, (count,), out, dtype, device, requires_grad)


def _refuse_unrecorded(x: Tensor, device: Any, requires_grad: bool) -> None:
    if not isinstance(x, keras.KerasTensor):
        return
    if device is not None:
        raise TypeError("A functional model cannot record `device`. Run it under `keras.device`.")
    if requires_grad:
        raise TypeError(_NO_VARIABLE_HERE)


def randn(
    *sizes: Any,
    size: Any = None,
    generator: Any = None,
    out: Any = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return draws from the standard normal distribution. See `zeros` for the other arguments.

    >>> tuple(torchlike.randn(2, 3, generator=keras.random.SeedGenerator(0)).shape)
    (2, 3)

    Args:
        generator: A `keras.random.SeedGenerator`. Inside a layer, keep one as an attribute and
            pass it: without one, a call that could not be fresh at each step is refused.
    """
    if not isinstance(generator, keras.random.SeedGenerator | None):
        raise TypeError(
            f"`generator` must be a `keras.random.SeedGenerator`. Received: {summarize(generator)}."
        )

    def draw(shape: tuple, dtype: str) -> Tensor:
        if "float" not in dtype:
            raise TypeError(f"`randn` makes floats. Received: dtype={dtype!r}.")
        is_stateless = current_scope() is not None and not in_shape_inference()
        if generator is None and (is_stateless or backend.part(Torchlike).freezes_state()):
            raise ValueError(
                "Here `randn` would give the same numbers at every step. Set `self.generator = "
                "keras.random.SeedGenerator()` in the layer's `__init__`, and pass "
                "`generator=self.generator`."
            )
        return keras.random.normal(shape, dtype=dtype, seed=generator)

    return _create(draw, _read_sizes(sizes, size), out, dtype, device, requires_grad)


def manual_seed(seed: int) -> keras.random.SeedGenerator:
    """Seed `randn` and Keras's initializers, and return a generator with that seed.

    >>> _ = torchlike.manual_seed(0)

    Keras draws its seeds from Python's generator, so this seeds that, and NumPy's, too.
    """
    seed = as_int(seed, "seed") % 2**31
    keras.utils.set_random_seed(seed)
    forget_global_seed_generator()
    return keras.random.SeedGenerator(seed)


def _create(
    make: Callable, like: Any, out: Any, dtype: Any, device: Any, requires_grad: bool
) -> Tensor:
    if dtype is not None:
        dtype = read_dtype(dtype)
    else:
        dtype = out.dtype if isinstance(out, keras.Variable) else keras.config.floatx()
    if requires_grad and (out is not None or "float" not in dtype):
        raise TypeError(
            "`requires_grad=True` makes a new float variable: it takes no `out` and no other dtype."
        )
    if requires_grad:
        return _variable(make, like, dtype, None if device is None else _read_device(device))
    if device is not None:
        with keras.device(_read_device(device)):
            return _create(make, like, out, dtype, None, False)
    result = make(like, dtype)
    return result if out is None else deliver(result, out)


def _variable(make: Callable, sizes: tuple, dtype: str, device: str | None) -> keras.Variable:
    is_deferred = current_scope() is not None
    if (is_deferred or is_symbolic_tensor(ops.zeros(()))) and not _is_building():
        raise TypeError(_NO_VARIABLE_HERE)
    if is_deferred and device not in (
        None,
        backend.part(Torchlike).gpu_name("gpu", None) or "cpu:0",
    ):
        raise ValueError(
            f"Keras is building this layer itself, and will not put its variables on {device!r}. "
            "Leave `device` out, or call the layer's `build` first."
        )

    def initialize(shape: tuple, dtype: str) -> Tensor:
        # Until the scope ends, Keras asks only for stand-ins, which must not use up random draws.
        return (make if current_scope() is None else ops.zeros)(shape, dtype)

    with (
        backend.runtime.outside_trace(),
        keras.device(device) if device else contextlib.nullcontext(),
    ):
        return keras.Variable(initialize, tuple(map(int, sizes)), dtype)


def _is_building() -> bool:
    """Whether the innermost layer is in `build`. Keras runs that and `call` in the same scopes."""
    return next((method for _, method in layer_methods()), None) == "build"


def _read_sizes(sizes: tuple, keyword: Any) -> tuple:
    if (keyword is None) == (not sizes):
        raise TypeError("Give the sizes once: loose, as one sequence, or as `size=`.")
    if keyword is not None:
        sizes = tuple(keyword)
    elif len(sizes) == 1 and hasattr(sizes[0], "__iter__") and getattr(sizes[0], "shape", 1) != ():
        sizes = tuple(sizes[0])
    for size in sizes:
        if type(size) is not int or size < 0:
            return tuple(map(_read_size, sizes))
    return sizes


def _read_size(size: Any) -> Any:
    if size is None or isinstance(size, keras.KerasTensor):
        raise TypeError(
            "A size is not known yet. Use `zeros_like`, or inside a layer's `call` read the sizes "
            "with `kerasutils.shape_list`."
        )
    return size if ops.is_tensor(size) else read_size(size, "size")


def _read_device(device: Any) -> str:
    match = re.search(r"(cpu|gpu|cuda|mps|xpu|tpu)(?:[:_](\d+))?$", str(device), re.IGNORECASE)
    if match is None:
        raise ValueError(f'`device` must be one such as "cpu" or "cuda:0". Received: {device!r}.')
    kind, index = match[1].lower(), int(match[2]) if match[2] else None
    if kind in ("cpu", "tpu"):
        return f"{kind}:{index or 0}"
    # Checked here, since TensorFlow would quietly use the CPU.
    if (name := backend.part(Torchlike).gpu_name(kind, index)) is None:
        raise ValueError(f"`device` is {device!r}, but this backend sees no GPU of that kind.")
    return name
