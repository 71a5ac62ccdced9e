"""Marking a value inside a layer's `call`."""

from typing import TypeVar

from kerasutils._compat.patching import is_anything_wrapped
from kerasutils._core.arguments import summarize
from kerasutils._trace.calls import call_listener

Value = TypeVar("Value")


def watch(x: Value, name: str) -> Value:
    """Give `x` back, and have `inspect_run` list it under `name` like the output of a layer.

    >>> class Square(keras.Layer):
    ...     def call(self, x):
    ...         return ku.watch(x + 1, "shifted") ** 2
    >>> report = ku.inspect_run(Square(name="square"), np.float32([1, 2]), keep=["shifted"])
    >>> report.calls[1].path, report.outputs["shifted"][0].tolist()
    ('square/shifted', [2.0, 3.0])

    In any other run it does nothing, and adds no op to a compiled or exported model.

    Args:
        x: A tensor, or a nested structure of them, inside a layer's `call`.
        name: What the report and `keep` call it.
    """
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string. Received: {summarize(name)}.")
    # `torch.compile` can read the first test, and would have to break its graph at the second.
    if is_anything_wrapped() and (listener := call_listener()) is not None:
        return listener.watched(x, name)
    return x
