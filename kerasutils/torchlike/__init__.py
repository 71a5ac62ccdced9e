"""torch's names, arguments and results, on the tensors of any Keras backend.

Each function is `keras.ops` plus whatever torch does differently. An argument that is not in a
signature is not supported, and raises. `out=` takes a `keras.Variable`, assigns and returns it.
"""

from kerasutils.torchlike._arithmetic import (
    abs,
    add,
    clamp,
    div,
    dot,
    matmul,
    mul,
    pow,
    rsqrt,
    sqrt,
    sub,
)
from kerasutils.torchlike._creation import full, manual_seed, ones, randn, zeros, zeros_like
from kerasutils.torchlike._reductions import max, mean, min, prod, softmax, sum
from kerasutils.torchlike._shaping import cat, chunk, clone, flatten, narrow_row_set, stack

__all__ = [
    "abs",
    "add",
    "cat",
    "chunk",
    "clamp",
    "clone",
    "div",
    "dot",
    "flatten",
    "full",
    "manual_seed",
    "matmul",
    "max",
    "mean",
    "min",
    "mul",
    "narrow_row_set",
    "ones",
    "pow",
    "prod",
    "randn",
    "rsqrt",
    "softmax",
    "sqrt",
    "stack",
    "sub",
    "sum",
    "zeros",
    "zeros_like",
]
