"""What converted code knows of its own source while it runs."""

import ast
from typing import NamedTuple

RESULT, RETURNED = "ag_result__", "ag_returned__"


class Site(NamedTuple):
    """One conditional or loop. A jump, such as `return`, sets flags and skips what follows it."""

    names: tuple[str, ...] = ()  # Those that it may bind, with its flags.
    live: frozenset[str] = frozenset()  # Those that may be read after it, or by its next step.
    flag: str | None = None  # What is true once a jump has left it.
    live_after_jumps: frozenset[str] = frozenset()
    labels: tuple[str, str] = ("", "")  # What listeners call its branches.
    is_item_read: bool = True  # Of a `for`.
    must_return: bool = False  # Of a `while True` with no `break`.


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one, for telling who else holds a tensor."""

    function: int  # The first line of the function that it is in.
    first: tuple[int, int]  # A line and a column.
    last: tuple[int, int]
    live: frozenset[str]  # The names whose present values may be read after it.
    reads: tuple[tuple[str, int, int], ...]  # Each name that it reads, with its line and column.


def span_of(node: ast.stmt | ast.expr) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
