"""Making tensors."""

import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils.backends import backend, owner_of
from kerasutils.backends.keras_internals import (
    current_scope,
    forget_global_seed_generator,
    in_shape_inference,
)
from kerasutils.backends.types import Tensor
from kerasutils.torchlike._conventions import NUMBERS, deliver, dtype_of, kind_of, read_dtype
from kerasutils.utils import is_gpu_available, is_symbolic_tensor
from kerasutils.utils._arguments import as_int, as_tensor, summarize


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
        requires_grad: Whether to return a trainable `keras.Variable`. Not inside a traced `call`.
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
    if isinstance(fill_value, np.generic):
        fill_value = fill_value.item()
    if type(fill_value) not in NUMBERS:
        raise TypeError(f"`fill_value` must be a number. Received: {summarize(fill_value)}.")
    if dtype is None and out is None and type(fill_value) is not float:
        dtype = type(fill_value)

    def fill(shape: tuple, dtype: str) -> Tensor:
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
    x = as_tensor(input, "input")
    if device is not None and isinstance(x, keras.KerasTensor):
        raise TypeError("A functional model cannot record `device`. Run it under `keras.device`.")
    return _create(ops.zeros_like, x, None, dtype or dtype_of(x), device, requires_grad)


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
        if generator is None and (is_stateless or backend.freezes_state()):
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
    if device is not None:
        with keras.device(_read_device(device)):
            return _create(make, like, out, dtype, None, requires_grad)
    result = make(like, dtype)
    if not requires_grad:
        return result if out is None else deliver(result, out)
    if out is not None or kind_of(result) < 2:
        raise TypeError(
            "`requires_grad=True` makes a new float variable: it takes no `out` and no other dtype."
        )
    if is_symbolic_tensor(result) or current_scope() is not None:
        raise TypeError(
            "`requires_grad=True` makes a variable, which cannot be done in a functional model "
            "or a traced `call`. Make it in the layer's `__init__` or `build`, as an attribute."
        )
    return keras.Variable(result, dtype=dtype)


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
    owner = owner_of(size)
    return size if owner.is_symbolic_size(size) or ops.is_tensor(size) else as_int(size, "size", 0)


def _read_device(device: Any) -> str:
    match = re.search(r"(cpu|gpu|cuda|mps|tpu)(?:[:_](\d+))?$", str(device), re.IGNORECASE)
    if match is None:
        raise ValueError(f'`device` must be one such as "cpu" or "cuda:0". Received: {device!r}.')
    kind = match[1].lower().replace("cuda", "gpu")
    if kind in ("gpu", "mps") and not is_gpu_available():  # TensorFlow would quietly use the CPU.
        raise ValueError(f"`device` is {device!r}, but this backend sees no GPU.")
    return f"{kind}:{match[2] or 0}"
