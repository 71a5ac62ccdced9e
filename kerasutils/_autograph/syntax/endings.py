"""Which expressions have a say in when a `while` ends. `max_steps` applies if a tensor has one."""

import ast
from collections.abc import Iterator
from typing import Any

from kerasutils._autograph.syntax import names
from kerasutils._autograph.syntax.flow import LOOPS, blocks_of

_SIZES = {"len", "shape", "dim_size", "shape_list", "ndim"}
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


def deciding(loop: ast.While) -> set[ast.expr]:
    """Give its test, the tests around its exits, and whatever the loop assigns to their names."""
    found, wanted = {loop.test}, _values_read(loop.test)
    pending = list(_statements(loop.body, (), is_own_loop=True))
    while chosen := [x for x in pending if x[0] is None or not wanted.isdisjoint(x[0])]:
        pending = [x for x in pending if x not in chosen]
        for expression in {e for _, expressions in chosen for e in expressions} - found:
            found.add(expression)
            wanted |= _values_read(expression)
    return found


def _statements(
    block: list[Any], tests: tuple, is_own_loop: bool
) -> Iterator[tuple[set[str] | None, tuple]]:
    """Give the names that each assignment binds, or None for an exit, and what it depends on."""
    for node in block:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and is_own_loop):
            yield None, tests
        elif isinstance(node, _ASSIGNMENTS) and node.value:
            yield from ((names.bound(to), (*tests, value)) for to, value in _parts(node))
        test = getattr(node, "test", getattr(node, "iter", None))
        for inner in blocks_of(node):
            is_in_another = isinstance(node, LOOPS) and inner is node.body
            around = (*tests, test) if test else tests
            yield from _statements(inner, around, is_own_loop and not is_in_another)


def _parts(node: Any) -> list[tuple[ast.AST, ast.expr]]:
    """Take `a, b = c, d` as two assignments."""
    target, *others = getattr(node, "targets", None) or [node.target]
    sides = [getattr(side, "elts", ()) for side in (target, node.value)]
    is_paired = isinstance(node.value, ast.Tuple) and len(sides[0]) == len(sides[1]) and not others
    if is_paired and ast.Starred not in map(type, (*sides[0], *sides[1])):
        return list(zip(*sides, strict=True))
    return [(node, node.value)]


def _values_read(expression: ast.expr) -> set[str]:
    """Give the names that are read for more than a size."""
    found, pending = set(), list[Any]([expression])
    while pending:
        node = pending.pop()
        named = node.func if isinstance(node, ast.Call) else node
        is_size = getattr(named, "attr", getattr(named, "id", None)) in _SIZES
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif not is_size:
            pending += ast.iter_child_nodes(node)
    return found
