"""A symbolic size that can be both used as a size and compared.

JAX takes only its own symbols as sizes, and compares those while tracing: `n > 4` raises, and
`n == 4` is silently False. This subclass gives a tensor instead, except to the libraries, which
need JAX's own answer in order to work out shapes.
"""

import copy
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from kerasutils._compat.frames import frames, is_library, module_of
from kerasutils.backends.types import Size


def comparable(size: Size) -> Size:
    if not jax.export.is_symbolic_dim(size) or hasattr(size, "plain"):
        return size
    twin = copy.copy(size)
    twin.__class__ = _subclass(type(size))  # type: ignore[arg-type]
    return twin


def _is_for_library() -> bool:
    return is_library(module_of(next(frames(skip=2))))


@functools.cache
def _subclass(symbol: Any) -> type:
    def plain(size: Any) -> Any:
        if hasattr(size, "plain"):
            size = copy.copy(size)
            size.__class__ = symbol
        return size

    def comparison(name: str) -> Any:
        def method(self: Any, other: Any) -> Any:
            if _is_for_library():
                return getattr(symbol, name)(plain(self), plain(other))
            return getattr(operator, name)(jnp.asarray(plain(self), "int32"), plain(other))

        return method

    def arithmetic(name: str) -> Any:
        def method(self: Any, *others: Any) -> Any:
            result = getattr(symbol, name)(plain(self), *map(plain, others))
            return result if _is_for_library() else comparable(result)

        return method

    members = {f"__{n}__": comparison(f"__{n}__") for n in ("eq", "ne", "lt", "le", "gt", "ge")}
    for name in ("add", "sub", "mul", "floordiv", "mod"):
        members |= {f"__{n}__": arithmetic(f"__{n}__") for n in (name, f"r{name}")}
    members |= {"__neg__": arithmetic("__neg__"), "__hash__": symbol.__hash__, "plain": plain}
    return type("ComparableSize", (symbol,), {"__slots__": (), **members})
