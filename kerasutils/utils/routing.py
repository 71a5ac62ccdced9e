"""A choice of branch for each example or token, at the cost of only the chosen ones."""

from collections.abc import Callable, Iterable
from typing import Any

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_list, summarize
from kerasutils._core.structures import map_flat
from kerasutils._routing.route import read_row_index, route_leading_axes
from kerasutils._trace.checks import spoiled
from kerasutils.backends import backend

__all__ = ["smart_route"]


@plain_python
def smart_route(
    index: Any,
    branches: Iterable[Callable[[Any], Any] | None],
    inputs: Any,
    name: str | None = None,
) -> Any:
    """Give each row of `inputs` to the branch that `index` picks for it, and only to that one.

    >>> x = keras.ops.array([4.0, -1.0, 9.0])
    >>> ku.constant_value(ku.smart_route(x > 0, [None, keras.ops.sqrt], x)).tolist()
    [2.0, -1.0, 3.0]

    Each branch gets its rows as a batch, `(rows, ...)`, and its results return to their places. No
    row is dropped, however they are spread. An idle branch's weights get a zero gradient.

    A branch must treat its rows independently, since compiled code hands them over in several
    chunks. It may draw random numbers. Any other write, such as that of `BatchNormalization` in
    training, and `add_loss` raise a ValueError.

    Args:
        index: An integer or bool tensor whose shape is the leading axes of every input: `(batch,)`
            to route examples, `(batch, length)` to route tokens. An index out of range fails as
            `error_if` does.
        branches: Functions or layers from rows to rows, which agree in structure, shapes and
            dtypes. None is the identity.
        inputs: Tensors in any nesting. Their masks go with their rows.
        name: A name for the routing in the graph.

    Returns:
        What the branches return, with the leading axes of `index`.
    """
    listed = as_list(branches, "branches", may_be_empty=False)
    functions = {f"`branches[{i}]`": function for i, function in enumerate(listed)}
    for label, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(
                f"{label} must be a function of a batch of rows, or None. Received: "
                f"{summarize(function)}."
            )
    with backend.runtime.name_scope(name):
        index, failed = read_row_index(index, len(functions))
        outputs = route_leading_axes(index, functions, inputs)
        return outputs if failed is None else map_flat(lambda ys: spoiled(ys, failed), outputs)
