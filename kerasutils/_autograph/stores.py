"""Assigning: `x[i] = v`, `x[i] += v`, `x += v` and `:=`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import keras

from kerasutils._autograph import aliases, runs
from kerasutils._autograph.arithmetic import operands
from kerasutils._autograph.conditions import is_tensor
from kerasutils._autograph.crossing import as_index, released
from kerasutils._autograph.items import entries_of, indexed, makes_view
from kerasutils._autograph.memory import memory_of, note_memory
from kerasutils._autograph.numbers import (
    Number,
    in_dtype,
)
from kerasutils._autograph.running import Refusal, current
from kerasutils._compat.frames import caller_place
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of
from kerasutils._core.operations import is_keras_tensor
from kerasutils._indexing.operation import update
from kerasutils._indexing.updating import updated
from kerasutils.backends import backend, owner_of


def augmented(name: str, plain: Callable, in_place: Callable, old: Any, value: Any) -> Callable:
    """Give `old` after `+=` or its like. A tensor is never changed in place, as torch would."""
    if isinstance(old, list | dict):
        aliases.check_container(old)
    old, value = operands(name, old, value)
    is_fixed = owner_of(old) is backend.values and not backend.values.is_variable(old)
    return functools.partial(plain if is_fixed else in_place, old, value)


def store(
    value: Any, text: str, root: Any, holder: Any, indices: tuple, waiting: tuple
) -> Callable:
    """Assign to `root[i][j]`. `holder` is a function that reads the name, or names an attribute."""
    x, put, indices = _innermost(root, holder, indices)
    if _is_written_by_us(x):
        return functools.partial(_write, text, x, put, indices, value, "set", waiting)
    return functools.partial(operator.setitem, _to_change(x), indices[0], value)


def store_augmented(
    text: str,
    root: Any,
    holder: Any,
    indices: tuple,
    value_fn: Callable,
    name: str,
    *ways: Callable,
) -> Callable:
    x, put, indices = _innermost(root, holder, indices)
    if not _is_written_by_us(x):
        new = augmented(name, *ways, operator.getitem(*indexed(x, indices[0])), value_fn())()  # type: ignore[call-arg]
        return functools.partial(operator.setitem, _to_change(x), indices[0], new)
    if name == "truediv" and "float" not in dtype_of(x):
        raise TypeError(f"`{text}` is of {dtype_of(x)}, which cannot hold the result of `/=`.")
    return functools.partial(_write, text, x, put, indices, value_fn(), ways[0], ())


def _is_written_by_us(x: Any) -> bool:
    """A framework's own variables keep their own ways."""
    return is_tensor(x) and (isinstance(x, keras.Variable) or not owner_of(x).is_variable(x))


def _to_change(x: Any) -> Any:
    if runs.has_run(x):
        runs.refuse("to assign an item")
    aliases.check_container(x)
    return x


def _innermost(root: Any, holder: Any, indices: tuple) -> tuple[Any, Callable | None, tuple]:
    """Go down to the first tensor, or the last container. Also give what would replace that."""
    x, put = root, None
    if isinstance(holder, str):
        x, put = getattr(root, holder), functools.partial(setattr, root, holder)
    elif holder is not None:
        put = functools.partial(bind, holder)
    while len(indices) > 1 and not _is_written_by_us(x):
        put = None if isinstance(x, tuple) else functools.partial(_put_item, x, indices[0])
        x, indices = operator.getitem(*indexed(x, indices[0])), indices[1:]
    return x, put, indices


def _put_item(container: Any, index: Any, value: Any) -> None:
    _to_change(container)[index] = value


def bind(reader: Any, value: Any) -> Any:
    """Bind the one name that the function `reader` reads."""
    if reader.__closure__:
        reader.__closure__[0].cell_contents = value
    else:
        reader.__globals__[reader.__code__.co_names[0]] = value
    return value


def _write(
    text: str, old: Any, put: Callable | None, indices: tuple, value: Any, mode: Any, waiting: tuple
) -> None:
    indices = as_index(indices)
    if type(value) is Number and (mode == "set" or "float" in dtype_of(old)):
        value = in_dtype(value, dtype_of(old))
    new = _updated(old, indices, released(value), mode)
    if isinstance(old, keras.Variable):
        old.assign(new)
        return
    memory = note_memory(new, memory_of(old))
    is_kept = any(aliases.sharing(memory, aliases.kept_tensors()))
    if put is None or (is_kept and backend.loops.is_tracing()):
        raise Refusal(
            f"The line {caller_place()} writes into `{text}`, but a tensor never changes, and "
            f"{'this one outlives the call' if put else 'no name here can take a new one'}. Write "
            "into a `keras.ops.copy` of it, or keep the state in a `keras.Variable`."
        )
    put(new)
    try:
        if is_kept:
            current().kept = None
        aliases.check_write(text, old, new, indices[0], waiting)
        if not is_kept and not any(x is new for _, x in aliases.holders()):
            given = heap.walk(current().arguments, heap.held_as_values)
            if all(x is not new for _, x in given):
                aliases.check_lost_write(current().arguments, memory)
    except ValueError:
        put(old)
        raise


def _updated(x: Any, indices: tuple, value: Any, mode: Any) -> Any:
    index, *inner = indices
    if inner:
        if not makes_view(entries_of(index)):
            raise Refusal(f"The line {caller_place()} writes into a copy. Join its indices in one.")
        value, mode = (
            _updated(operator.getitem(*indexed(x, index)), tuple(inner), value, mode),
            "set",
        )
    if not is_keras_tensor(x, value):
        return updated(x, index, value, mode, is_plain=True)
    return update(x, index, value if mode == "set" else mode(x[index], value), "set", True)
