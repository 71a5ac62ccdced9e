"""A symbolic size that can be both used as a size and compared.

JAX takes only its own symbols as sizes, and compares those while tracing: `n > 4` raises, and
`n == 4` is silently False. Comparing this subclass gives a symbolic bool instead, as torch does.
An op or a conditional reads that at run time, and Python's `bool` gives JAX's own answer.
"""

import functools
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation

from kerasutils._compat.frames import frames, is_library, module_of
from kerasutils.backends.types import Size


def comparable(size: Size) -> Size:
    if not jax.export.is_symbolic_dim(size) or isinstance(size, _Size):
        return size
    return _as(_subclass(_Size, size.__class__), size)


@functools.cache
def _subclass(mixin: type, symbol: type) -> type:
    return type(mixin.__name__, (mixin, symbol), {"symbol": symbol, "__hash__": symbol.__hash__})


def _as(kind: Any, size: Any) -> Any:
    """Make a `kind` that stands for the same expression as `size`."""
    new = object.__new__(kind)
    for name, value in object.__getstate__(size)[1].items():  # type: ignore[index]
        setattr(new, name, value)
    return new


def _plain(x: Any) -> Any:
    return _as(x.symbol, x) if isinstance(x, _Size | _Bool) else x


class _Size:
    symbol: type  # JAX's own class, which has no public name.

    def _compare(self, name: str, other: Any) -> Any:
        a, b, compare = _plain(self), _plain(other), getattr(operator, name)
        if isinstance(b, jax.Array | np.ndarray | float):
            return compare(jnp.asarray(a, "int32"), b)
        is_related = jax.export.is_symbolic_dim(b) and b.scope is a.scope
        if not (is_related or isinstance(b, numbers.Integral)):
            return compare(a, b)
        # It is 0 or 1, and an int wherever JAX can prove which.
        excess = {"gt": a - b, "ge": a - b + 1, "lt": b - a, "le": b - a + 1}.get(name)
        truth = min_dim(max_dim(*((a - b, b - a) if excess is None else (excess, 0))), 1)
        truth = 1 - truth if name == "eq" else truth
        if not jax.export.is_symbolic_dim(truth):
            return bool(truth)
        answer = _as(_subclass(_Bool, self.symbol), truth)
        answer.question = compare, a, b
        return answer

    def _compute(self, name: str, *others: Any) -> Any:
        return comparable(getattr(_plain(self), name)(*map(_plain, others)))

    __neg__ = functools.partialmethod(_compute, "__neg__")


class _Bool:
    symbol: type
    question: tuple

    def __jax_array__(self) -> jax.Array:
        compare, a, b = self.question
        return compare(jnp.asarray(a, "int32"), jnp.asarray(b, "int32"))

    def __bool__(self) -> bool:
        compare, a, b = self.question
        # JAX reads `==` as "surely equal". Anyone else would get one branch for all sizes.
        if not is_library(module_of(next(frames(skip=1)))):
            raise InconclusiveDimensionOperation(f"Comparing '{a}' with '{b}' is inconclusive.")
        return compare(a, b)

    def __invert__(self) -> jax.Array:
        return ~self.__jax_array__()

    def _combine(self, name: str, other: Any) -> jax.Array:
        return getattr(self.__jax_array__(), name)(jnp.asarray(other))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", functools.partialmethod(_Size._compare, _name))
for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Size, _method, functools.partialmethod(_Size._compute, _method))
for _name in ("and", "or", "xor", "rand", "ror", "rxor", "eq", "ne"):
    setattr(_Bool, f"__{_name}__", functools.partialmethod(_Bool._combine, f"__{_name}__"))
