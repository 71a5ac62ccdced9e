"""`while` and `for`."""

import contextlib
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

from keras import ops

from kerasutils._autograph.blocks import LoopBody, Names, run_if
from kerasutils._autograph.conditions import decisions, taking, truth
from kerasutils._autograph.iterables import Steps, steps_of
from kerasutils._control.loop import run_scan, run_while
from kerasutils._trace.listening import visit
from kerasutils.backends import backend
from kerasutils.backends.frames import caller_place
from kerasutils.backends.portable.loops import Flat, zero_slice
from kerasutils.backends.types import Tensor

_LABEL = "the body of the loop"
_MAX_UNROLLED = 100  # Of an iterator with no length, which may have no end.


def while_stmt(
    max_steps: int | None,
    test: Callable[[], Any],
    body: Callable[[], None],
    get: Any,
    set: Any,
    names: Sequence[str],
    options: dict,
) -> None:
    steps, is_by_tensor = 0, False
    outer, decisions.bound_names = decisions.bound_names, frozenset()
    decisions.is_by_tensor = False
    while (go := truth(test())) is True:
        if max_steps is not None:
            depends = not decisions.bound_names.isdisjoint(test.__code__.co_freevars)
            is_by_tensor = is_by_tensor or decisions.is_by_tensor or depends
            if is_by_tensor and steps >= max_steps:
                break
        decisions.is_by_tensor = False
        body()
        steps += 1
    decisions.bound_names |= outer
    if type(go) is bool:
        _note_steps(steps)
    else:
        left = None if max_steps is None else max(max_steps - steps, 0)
        _while(go, lambda _: body(), lambda _: test(), Names(names, get, set, [test, body]), left)


def _note_steps(steps: int) -> None:
    (heard := visit("loop")).chose(steps)
    with heard.part(_LABEL if steps else ""):
        pass


def _while(
    go: Any, body: Callable, test: Callable, scope: Names, most: int | None, is_strict: bool = False
) -> None:
    """`body` and `test` take the number of steps taken. `go` is the answer to the first test."""
    answer: list[Any] = []

    def block(extra: Flat) -> None:
        body(extra[0])
        answer[:] = [ops.convert_to_tensor(truth(test(extra[0] + 1)), "bool")]

    def step(state: Flat) -> Flat:
        _, steps, *carried = state
        carried = loop.step(carried, [steps])
        return [answer.pop(), steps + 1, *carried]

    zero = ops.zeros((), "int32")
    loop = LoopBody(block, scope, [zero], is_strict)
    first = [ops.convert_to_tensor(go, "bool"), zero, *loop.first]
    loop.finish(run_while(lambda state: state[0], step, first, most, _LABEL)[2:])


def for_stmt(
    max_steps: int | None,
    iterable: Any,
    goes_on: Callable[[], Any] | None,
    body: Callable[[Any], None],
    get: Any,
    set: Any,
    names: Sequence[str],
    options: dict,
) -> None:
    """`goes_on` is false once the body has reached a `break` or a `return`."""
    loop = _For(goes_on or (lambda: True), body, Names(names, get, set, [body]))
    if (steps := steps_of(iterable)) is None:
        loop.unrolled(iterable, has_end=isinstance(iterable, Sized))
    elif type(steps.length) is not int:
        loop.counted(steps, max_steps) if steps.is_data else loop.scanned(steps)
    elif steps.is_data and max_steps is not None:
        loop.fixed(steps._replace(length=min(steps.length, max_steps)))
    else:
        loop.fixed(steps)


class _For:
    def __init__(
        self, goes_on: Callable[[], Any], body: Callable[[Any], None], scope: Names
    ) -> None:
        self._goes_on, self._body, self._scope = goes_on, body, scope

    def _step(self, go: bool | Tensor, item: Any, label: str = "") -> None:
        if type(go) is not bool:
            blocks = (lambda: self._body(item), lambda: None)
            run_if(go, blocks, (label, ""), self._scope, len(self._scope.names))
        elif go:
            with taking(label, True):
                self._body(item)

    def unrolled(self, items: Iterable[Any], has_end: bool = True, start: int = 0) -> None:
        go, taken, traced = truth(self._goes_on()), start, 0
        for item in items if go is not False else ():
            taken, traced = taken + 1, traced + (go is not True)
            if traced > _MAX_UNROLLED and not has_end:
                raise ValueError(
                    f"The `for` at {caller_place()} may have no end, since only a tensor "
                    "can break it. Write a `while`, or loop over a `range` or a list."
                )
            self._step(go, item, f"step {taken} of the loop")
            if (go := truth(self._goes_on())) is False:
                break
        _note_steps(taken)

    def fixed(self, steps: Steps) -> None:
        """Run a known number of steps, as a real loop where Python's `for` would do the same."""
        may_be_loop = bool(steps.xs) or not steps.is_read
        if steps.length < 2 or not (may_be_loop and backend.loops.is_tracing()):
            self.unrolled(steps.items())
            return
        # The first step is plain Python, so it may bind new names, and change shapes and dtypes.
        self._step(truth(self._goes_on()), steps.item(0, [x[0] for x in steps.xs]))
        rest = steps._replace(
            length=steps.length - 1,
            xs=[x[1:] for x in steps.xs],
            item=lambda number, rows: steps.item(number + 1, rows),
        )
        if rest.xs or type(truth(self._goes_on())) is not bool:
            with contextlib.suppress(Exception):  # Such as an `append`, which unrolling allows.
                self.scanned(rest, is_strict=True) if rest.xs else self.counted(
                    rest, rest.length, True
                )
                return
        self.unrolled(rest.items(), start=1)

    def counted(self, steps: Steps, most: int | None, is_strict: bool = False) -> None:
        def test(number: Any) -> Any:
            return ops.logical_and(truth(self._goes_on()), number < steps.length)

        _while(
            test(0),
            lambda number: self._body(steps.item(number, [])),
            test,
            self._scope,
            most,
            is_strict,
        )

    def scanned(self, steps: Steps, is_strict: bool = False) -> None:
        def block(extra: Flat) -> None:
            self._step(truth(self._goes_on()), steps.item(extra[0], extra[1:]))

        def step(state: Flat, rows: Flat) -> tuple[Flat, None]:
            return [state[0] + 1, *loop.step(state[1:], [state[0], *rows])], None

        zero = ops.zeros((), "int32")
        loop = LoopBody(block, self._scope, [zero, *map(zero_slice, steps.xs)], is_strict)
        loop.finish(run_scan(step, [zero, *loop.first], steps.xs, steps.length)[0][1:])
