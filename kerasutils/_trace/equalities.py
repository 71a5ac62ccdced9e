"""Reading the two sides of an equality in the user's code, just before Python compares them.

An equality holds at one size alone, which no far size would meet. But its sides, as numbers, say on
which side of that size a run lies. Python does not show its stack, so they are computed again.
"""

import collections
import contextlib
import dis
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerasutils.backends import owner_of

Sides = tuple[float | None, float | None]  # With None for what is no number, as an unknown size.

_METHODS = ("get", "isclose")
_ORDERINGS = ("<", "<=", ">", ">=")
_OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "**": operator.pow},
    **{"/": operator.truediv, "//": operator.floordiv, "%": operator.mod},
    **{"<<": operator.lshift, ">>": operator.rshift, "&": operator.and_, "|": operator.or_},
}
_EXTENSIONS = ("LIST_EXTEND", "SET_UPDATE")
_DISPLAYS: dict[str, Callable] = {  # Any other becomes a tuple of its items.
    "BUILD_SLICE": slice,
    "BUILD_MAP": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "BUILD_CONST_KEY_MAP": lambda *items: dict(zip(items[-1], items, strict=False)),
    **dict.fromkeys(_EXTENSIONS, lambda old, new: (*old, *new)),
}
_PURE = (abs, divmod, float, int, len, list, max, min, pow, range, round, sum, tuple)
_SIZE_METHODS = ("dim", "numel", "size")  # Those of torch, which are not written in Python.


def equalities_in(code: Sequence[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """Give the instructions of each comparison, `in`, `.get` and `.isclose`, which is last."""
    lookups = [x for x in code if x.opname in ("LOAD_ATTR", "LOAD_METHOD") and x.argval in _METHODS]
    for end, each in enumerate(code):
        is_lookup = each.opname == "CALL" and any(_is_part_of(x, each) for x in lookups)
        if is_lookup or each.opname in ("CONTAINS_OP", "COMPARE_OP"):
            yield [x for x in code[: end + 1] if _is_part_of(x, each)]


def line_of(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _is_part_of(instruction: dis.Instruction, expression: dis.Instruction) -> bool:
    own, whole = (tuple(x.positions or [None]) for x in (instruction, expression))
    if None in own + whole:  # Python may be told to keep no columns.
        return line_of(instruction) == line_of(expression)
    return whole[::2] <= own[::2] and own[1::2] <= whole[1::2]  # Each is a line and a column.


def evaluate(
    code: Sequence[dis.Instruction], frame: types.FrameType, returned: Mapping[int, Any]
) -> tuple[list[Sides], set[int]]:
    """Give the pairs that `code` is about to compare, and each int that went into them.

    `returned` holds what Python functions gave, by offset. None of those is called again.
    """
    scope = collections.ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)
    last = code[-1]
    stack: list[Any] = [None, None]
    seen = []
    for each, after in itertools.pairwise(code):
        is_kept = each.opname.endswith("_OR_POP") and after.offset == each.argval
        if "POP" in each.opname and not is_kept:
            del stack[max(len(stack) - 1, 2) :]
        elif each.opname == "COPY":
            stack.append(stack[-1])
        elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(each.argval)
        elif (count := _operand_count(each)) is not None:
            operands, stack[len(stack) - count :] = stack[len(stack) - count :], [None]
            with contextlib.suppress(Exception):  # It then stays unknown.
                stack[-1] = _result(each, operands, returned)
        elif each.opname.startswith("LOAD_"):  # One instruction may load two variables.
            stack += map(scope.get, each.argval if type(each.argval) is tuple else [each.argval])
        seen += stack[-2:]
    if last.opname == "CALL":
        method, key, other, *_ = [*stack[-1 - (last.arg or 0) :], None, None]
        is_close = method is math.isclose or method is np.isclose
        pairs = (
            _paired(key, other) if is_close else _members(key, getattr(method, "__self__", None))
        )
    else:
        pairs = _members(*stack[-2:]) if last.opname == "CONTAINS_OP" else _paired(*stack[-2:])
    sides = list(pairs)
    is_equality = sides and last.argval not in _ORDERINGS  # Bisection finds an ordering's limit.
    numbers = [*map(_number, seen), *(x for pair in sides for x in pair)] if is_equality else []
    return sides, {int(x) for x in numbers if x is not None and x.is_integer()}


def _operand_count(instruction: dis.Instruction) -> int | None:
    name, count = instruction.opname, instruction.arg or 0
    counts = {"LOAD_ATTR": 1, "LOAD_METHOD": 1, "UNARY_NEGATIVE": 1, "BINARY_SLICE": 3}
    counts |= dict.fromkeys(["BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "IS_OP", "CONTAINS_OP"], 2)
    counts |= {"CALL": count + 1, "CALL_KW": count + 2}
    if name.startswith("BUILD_") or name in _EXTENSIONS:
        return 1 - dis.stack_effect(instruction.opcode, count)
    return counts.get(name)


def _result(instruction: dis.Instruction, operands: list[Any], returned: Mapping[int, Any]) -> Any:
    name = instruction.opname
    if name.startswith("BUILD_") or name in _EXTENSIONS:
        return _DISPLAYS.get(name, lambda *items: items)(*operands)
    first, *others = operands
    if name.startswith("LOAD_"):
        return getattr(first, instruction.argval)
    if name.startswith("CALL"):
        is_pure = first in _PURE or isinstance(first, np.ufunc) or first.__module__ == "math"
        is_size = isinstance(first, types.BuiltinMethodType) and first.__name__ in _SIZE_METHODS
        is_plain = first is len or not any(map(_is_tensor, others))
        if (is_pure or is_size) and is_plain:
            return first(*others)
    elif not name.endswith("_OP") or instruction.argrepr == "[]":
        if not _is_tensor(first):
            return first[others[0] if len(others) == 1 else slice(*others)] if others else -first
    elif None not in map(_number, operands):
        return _OPERATORS[instruction.argrepr](*operands)
    return returned[instruction.offset]


def _members(item: Any, container: Any) -> Iterator[Sides]:
    container = [*container[:1], *container[-1:]] if type(container) is range else container
    if isinstance(container, tuple | list | set | frozenset | dict):
        for member in container:
            yield from _paired(item, member)


def _paired(left: Any, right: Any) -> Iterator[Sides]:
    if _is_sequence(left) and _is_sequence(right):
        for pair in zip(left, right, strict=False):
            yield from _paired(*pair)
    elif not (_is_tensor(left) or _is_tensor(right)):  # As in `token == self.end`.
        sides = _number(left), _number(right)
        yield from [sides] * (sides != (None, None))


def _is_sequence(x: Any) -> bool:
    return isinstance(x, tuple | list) or bool(getattr(type(x), "as_list", None) and x.rank)


def _is_tensor(x: Any) -> bool:
    return not isinstance(x, np.generic) and owner_of(x).is_tensor(x)


def _number(x: Any) -> float | None:
    is_number = isinstance(x, int | float | np.integer | np.floating) and -(2**63) < x < 2**63
    return float(x) if is_number else None
