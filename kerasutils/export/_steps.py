"""Stopping a loop that made-up input has sent on for ever, as `while x < 9: x *= 2` at -1."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._trace.listening import Listener, Site, listening
from kerasutils.backends import owner_of
from kerasutils.backends.trace import current_trace


class StepCounter(Listener):
    def __init__(self, limit: int | None) -> None:
        self.limit, self.steps = limit, 0

    def entered(self, site: Site, label: str, is_traced: bool) -> None:
        self.steps += site.kind == "loop"
        if self.limit is not None and self.steps > self.limit:
            self.stop()

    def stop(self) -> None:
        raise TimeoutError(f"its loops were stopped after {self.limit} steps")


@contextlib.contextmanager
def counting_steps(limit: int | None = None) -> Iterator[StepCounter]:
    """Count the steps of our loops. Past `limit`, those and Keras's `while_loop` raise an error."""
    wrappings = [] if limit is None else [Wrapping(keras.ops, "while_loop", _bounded)]
    with listening(counter := StepCounter(limit)), wrapped(wrappings):
        yield counter


def _bounded(while_loop: Callable) -> Callable:
    def bounded(
        cond: Callable, body: Callable, loop_vars: Any, maximum_iterations: Any = None
    ) -> Any:
        counter = next((x for x in current_trace().listeners if isinstance(x, StepCounter)), None)
        leaves = keras.tree.flatten(loop_vars)
        is_traced = any(owner_of(x).is_symbolic(x) for x in leaves)
        if counter is None or maximum_iterations is not None or is_traced:
            return while_loop(cond, body, loop_vars, maximum_iterations)
        last = while_loop(cond, body, loop_vars, counter.limit)
        if cond(*last) if isinstance(loop_vars, list | tuple) else cond(last):
            counter.stop()
        return last

    return bounded
