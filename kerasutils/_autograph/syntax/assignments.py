"""Rewriting assignments. One to an item of a tensor must rebind whatever holds that tensor."""

import ast
import itertools
from typing import Any

from kerasutils._autograph.syntax.expressions import Expressions, operator_of
from kerasutils._autograph.syntax.nodes import assign, call, called, load, mangled, thunk

_OPERAND = "ag_operand__"


class Assignments:
    def __init__(self, expressions: Expressions, owner: str) -> None:
        self._expressions, self._owner = expressions, owner

    def plain(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        """Assign a value that has been rewritten already."""
        visit = self._expressions.visit
        if not any(map(_has_item, targets)):
            return [ast.Assign(list(map(visit, targets)), value)]
        if len(targets) == 1 and isinstance(targets[0], ast.Subscript):
            return [self._store(targets[0], value, None, [])]
        # The values are unpacked first, and then assigned one by one, in Python's order.
        parts: dict[str, ast.expr] = {}
        numbers = itertools.count()

        def unpacked(target: ast.expr) -> ast.expr:
            if isinstance(target, ast.Tuple | ast.List):
                return ast.Tuple(list(map(unpacked, target.elts)), ast.Store())
            if isinstance(target, ast.Starred):
                return ast.Starred(unpacked(target.value), ast.Store())
            parts[name := f"ag_part_{next(numbers)}__"] = target
            return ast.Name(name, ast.Store())

        statements: list[ast.stmt] = [ast.Assign(list(map(unpacked, targets)), value)]
        for position, (name, target) in enumerate(parts.items()):
            if isinstance(target, ast.Subscript):
                waiting = list(map(load, list(parts)[position + 1 :]))
                statements.append(self._store(target, load(name), None, waiting))
            else:
                statements.append(ast.Assign([visit(target)], load(name)))
        return statements

    def augmented(self, node: ast.AugAssign, value: ast.expr) -> list[ast.stmt]:
        target, visit = node.target, self._expressions.visit

        def combined(old: ast.expr) -> ast.expr:
            return called(call("augmented", *operator_of(node), old, value))

        if isinstance(target, ast.Subscript):
            return [self._store(target, thunk(value), operator_of(node), [])]
        if isinstance(target, ast.Name):
            name = ast.copy_location(load(target.id), target)
            return [ast.Assign([target], combined(visit(name)))]
        old, new = (
            ast.Attribute(load(_OPERAND), target.attr, c) for c in (ast.Load(), ast.Store())
        )
        return [assign(_OPERAND, visit(target.value)), ast.Assign([new], combined(old))]

    def _store(self, target: Any, value: ast.expr, operator: Any, waiting: list) -> ast.stmt:
        visit, indices = self._expressions.visit, list[ast.expr]()
        while isinstance(target, ast.Subscript):
            indices.insert(0, target.slice)
            target = target.value
        text, holder = ast.unparse(target), list[Any]()
        if isinstance(target, ast.Name):
            holder = [visit(target), thunk(load(target.id))]
        elif isinstance(target, ast.Attribute):
            holder = [visit(target.value), mangled(target.attr, self._owner)]
        place = [text, *(holder or [visit(target), None]), list(map(visit, indices))]
        if operator:
            return ast.Expr(called(call("store_augmented", *place, value, *operator)))
        return ast.Expr(called(call("store", value, *place, waiting)))


def _has_item(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return any(map(_has_item, target.elts))
    return (
        _has_item(target.value)
        if isinstance(target, ast.Starred)
        else type(target) is ast.Subscript
    )
