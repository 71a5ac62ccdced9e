"""Seeing which of Keras's functions a layer calls, without patching any."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import keras
from keras import ops

from kerasutils._compat.frames import frames, module_of

BLIND = "a profiler is running, and hides {} from the check"
_RNN_LOOP = inspect.unwrap(keras.layers.RNN.inner_loop).__code__
_OP_LOOPS = {
    id(inspect.unwrap(loop).__code__): f"`keras.ops.{loop.__name__}`"
    for loop in (ops.fori_loop, ops.map, ops.scan, ops.vectorized_map, ops.while_loop)
}


def is_blind() -> bool:
    """Whether a profiler is running. One that is written in C could not be put back afterwards."""
    return sys.getprofile() is not None


@contextlib.contextmanager
def calls_to(
    functions: Iterable[Callable[..., Any]], read: Callable[[dict[str, Any]], Any] = dict
) -> Iterator[list[tuple[str, Any]]]:
    """Collect the name of each call and what `read` makes of its arguments, unless `is_blind()`."""
    # By id, since hashing a code object at every call is slow.
    watched = {id(inspect.unwrap(function).__code__) for function in functions}
    calls: list[tuple[str, Any]] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and id(frame.f_code) in watched:
            calls.append((frame.f_code.co_name, read(frame.f_locals)))

    if is_blind() or not watched:
        yield calls
        return
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def stock_loop() -> str | None:
    """Name the loop of Keras's own that the caller is inside of, if there is one."""
    for frame in frames():
        if frame.f_code is _RNN_LOOP and not frame.f_locals["self"].unroll:
            return "an RNN cell"
        name, caller = _OP_LOOPS.get(id(frame.f_code)), frame.f_back
        if name and caller and module_of(caller).partition(".")[0] != "kerasutils":
            return f"the body of {name}"
    return None
