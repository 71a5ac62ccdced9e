"""Values that are known now, before a graph or a compiled function runs."""

from typing import Any

import numpy as np

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import summarize
from kerasutils.backends import owner_of
from kerasutils.backends.types import Unknown

__all__ = ["constant_value", "explain_constant"]


@plain_python
def constant_value(x: Any) -> Any:
    """Return the value of `x` if it is known now, and otherwise None.

    >>> ku.constant_value(keras.ops.array(3) > 2)
    True
    >>> ku.constant_value(keras.Variable(3.0)) is None
    True

    Inside `tf.function` this works out what the graph would compute from constants and known
    sizes. A variable is never constant. Test the result with `is None`: it may be 0 or False.

    Args:
        x: A Python value, an array, tensor or variable, or a list or tuple of them.

    Returns:
        A Python scalar for rank 0, a new NumPy array for a higher rank, or None.
    """
    if isinstance(x, bool | int | float | complex | str | bytes) and not isinstance(x, np.generic):
        return x
    value = _value_of(x)
    if isinstance(value, Unknown):
        return None
    return value.item() if value.ndim == 0 else value.copy()


@plain_python
def explain_constant(x: Any) -> str:
    """Say in one sentence what `constant_value(x)` is, or what keeps it unknown.

    >>> ku.explain_constant(2 > 1)
    'The value is known now: True.'
    >>> ku.explain_constant(keras.Variable(0.0, name="step"))
    'The value is not known now: it reads the variable `step`.'

    Args:
        x: Anything that `constant_value` takes.

    Returns:
        A sentence for people to read. Its wording may change.
    """
    value = _value_of(x)
    if isinstance(value, Unknown):
        return f"The value is not known now: {value.reason}."
    shown = repr(value.tolist()) if value.size <= 8 else f"an array, {summarize(value)}"
    return f"The value is known now: {shown}."


def _value_of(x: Any) -> np.ndarray | Unknown:
    if x is None:
        return Unknown("it is None, which is how Keras writes an unknown size")
    owner = owner_of(x)
    if owner.is_symbolic_size(x):
        return Unknown("it depends on a size that is kept dynamic")
    if owner.is_tensor(x):
        description = owner.describe(x)
        if description is not None and (description.sparse or description.ragged):
            return Unknown("it is sparse or ragged, so no plain array holds it")
        return owner.value_of(x)
    if isinstance(x, bool | int | float | complex | str | bytes):
        return np.asarray(x)
    if hasattr(x, "as_list"):  # A tensor's `shape`, which is a tuple on the other backends.
        return Unknown("its rank is dynamic") if x.rank is None else _value_of(x.as_list())
    if not isinstance(x, list | tuple):
        raise TypeError(
            "`x` must be a Python value, an array, a tensor or a variable, or a list or tuple of "
            f"them. Received: {summarize(x)}."
        )
    items = [_value_of(item) for item in x]
    for item in items:
        if isinstance(item, Unknown):
            return item
    return np.array(items)
