"""Hearing what JAX asks about symbolic sizes. tests/export/test_jax_sizes.py checks it."""

from collections.abc import Iterable
from typing import Any

import jax

from kerasutils._compat.frames import frames, module_of
from kerasutils._compat.upstream import private_names_of
from kerasutils.backends.types import Size

_DECIDERS = ("jax._src.export.shape_poly", "kerasutils.backends.jax.comparable")
# The functions that compare sizes only to refuse an op, and never to choose between two ways.
_VALIDATORS = ("_shape_rule", "_abstract_eval", "_check_shapelike")


class Questions(dict):
    """A scope's cache of bounds, through which every question passes. Its errors hold only text."""

    # If the last question was whether an op is valid, the size whose sign would tell.
    needed: Size = None

    def get(self, size: Size, default: Any = None) -> Any:
        is_comparison = False
        for frame in frames(skip=1):
            name = frame.f_code.co_name
            is_comparison |= name == "_geq_decision"
            if not (module_of(frame).startswith(_DECIDERS) or name.startswith("<")):
                break
        # While it answers one question, JAX asks itself others.
        if next(frames(skip=2)).f_code.co_name == "bounds_decision":
            is_validator = module_of(frame).startswith("jax.") and name.endswith(_VALIDATORS)
            self.needed = size if is_comparison and is_validator else None
        return super().get(size, default)


def listened_scope(constraints: Iterable[str]) -> tuple[Any, Questions]:
    scope, questions = jax.export.SymbolicScope(tuple(constraints)), Questions()
    with private_names_of("jax", ">=0.10,<0.13"):
        questions.update(scope._bounds_cache)
    scope._bounds_cache = questions
    return scope, questions
