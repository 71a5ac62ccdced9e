"""The names that converted code finds in `ag__`."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kerasutils._autograph import built_ins, conditions, iterables, loops, side_effects, values
from kerasutils.backends.marks import plain_python


class _FunctionScope:
    """malt wraps the body of each function in one."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __enter__(self) -> "_FunctionScope":
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def ret(self, value: Any, has_returned: Any) -> Any:
        return None if type(value) is values.NoReturn else values.read(value)


def _in_function_scope(body: Callable[[Any], Any], *arguments: Any) -> Any:
    return body(None)


def operators_for(max_steps: int | None) -> SimpleNamespace:
    return SimpleNamespace(
        if_stmt=conditions.if_stmt,
        if_exp=conditions.if_exp,
        and_=conditions.and_,
        or_=conditions.or_,
        not_=conditions.not_,
        while_stmt=functools.partial(loops.while_stmt, max_steps),
        for_stmt=functools.partial(loops.for_stmt, max_steps),
        ld=values.read,
        Undefined=values.Undefined,
        UndefinedReturnValue=values.NoReturn,
        FunctionScope=_FunctionScope,
        with_function_scope=_in_function_scope,
        autograph_artifact=plain_python,
        STD=None,
        # `preparing` adds the calls of these.
        Written=conditions.Written,
        truth=conditions.truth,
        compare=conditions.compare,
        contains=built_ins.contains,
        built_in=built_ins.built_in,
        augmented=values.augmented,
        asserted=conditions.asserted,
        iterable=iterables.iterable,
        check=side_effects.check,
        refuse=side_effects.refuse,
        handling=side_effects.handling,
    )
