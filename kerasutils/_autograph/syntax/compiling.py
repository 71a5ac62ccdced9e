"""Compiling a rewritten function, with the same closure, file and lines."""

import __future__

import ast
import types
from typing import Any, NamedTuple

from kerasutils._autograph.syntax.functions import Notes
from kerasutils._autograph.syntax.nodes import BLOCK, RUNTIME, at, definition
from kerasutils._autograph.syntax.sites import Site, Statement
from kerasutils._autograph.syntax.source import codes_in, definition_of
from kerasutils._autograph.syntax.statements import Rewriter

_NAME = "ag_function__"


class Conversion(NamedTuple):
    code: types.CodeType
    sites: list[Site]
    statements: list[Statement]
    functions: set[int]  # The ids of the code of the user's own `def`s. All other code is ours.


def converted(old: types.CodeType, module_names: dict) -> Conversion | None:
    """Give None if the source cannot be read."""
    if (found := definition_of(old, module_names)) is None:
        return None
    function, owner = found
    if isinstance(function, ast.Lambda):
        body = [at(function.body, ast.Return(function.body))]
        function = at(function, definition(_NAME, function.args, body))
    function = Rewriter(function, owner, set(), notes := Notes()).rewritten()
    vars(function).update(name=_NAME, type_params=[])
    # This frame is never run. It only tells the compiler which names are in the closure, and
    # which class mangles names such as `self.__x`.
    free = ", ".join(dict.fromkeys([RUNTIME, *old.co_freevars]))
    # Mangling ignores leading underscores. With them, the class hides no name that the code uses.
    frame: Any = ast.parse(f"def outer({free}):\n class {'_' * 8}{owner}: pass")
    frame.body[0].body[0].body = [function]
    _fill_positions(frame)
    flags = old.co_flags & __future__.annotations.compiler_flag
    module = compile(frame, old.co_filename, "exec", flags, dont_inherit=True)
    code = next(code for code in codes_in(module) if code.co_name == _NAME)
    functions: set[int] = set()
    code = _renamed(code, old.co_name, old.co_qualname, functions)
    return Conversion(code, notes.sites, notes.statements, functions)


def _fill_positions(tree: ast.AST) -> None:
    """Put each node of ours where its parent is, without recursion."""
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        for child in ast.iter_child_nodes(node):
            is_placed = child._fields or isinstance(child, ast.stmt)  # Not so `Load` or `Add`.
            if is_placed and not hasattr(child, "lineno") and hasattr(node, "lineno"):
                for field in ("lineno", "end_lineno", "col_offset", "end_col_offset"):
                    setattr(child, field, getattr(node, field))
            # Python puts a call of a method at the line on which the method's name ends.
            if isinstance(child, ast.Attribute) and getattr(child.value, "id", "") == RUNTIME:
                child.end_lineno, child.col_offset, child.end_col_offset = child.lineno, -1, -1
            pending.append(child)


def _renamed(code: types.CodeType, name: str, full_name: str, functions: set[int]) -> Any:
    """Give each block the name of its function, which is what a traceback should show."""

    def inner(x: types.CodeType) -> Any:
        if x.co_name.startswith(BLOCK):
            return _renamed(x, name, full_name, functions)
        return _renamed(x, x.co_name, f"{full_name}.<locals>.{x.co_name}", functions)

    constants = tuple(inner(x) if isinstance(x, types.CodeType) else x for x in code.co_consts)
    new = code.replace(co_name=name, co_qualname=full_name, co_consts=constants)
    if not code.co_name.startswith((BLOCK, "<")):
        functions.add(id(new))
    return new
