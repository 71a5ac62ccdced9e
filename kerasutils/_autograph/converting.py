"""From a function to one that calls the operators, with the same closure, file and lines."""

import __future__

import ast
import functools
import linecache
import types
from typing import Any

from kerasutils._autograph.operators import operators_for
from kerasutils._autograph.preparing import prepared
from kerasutils.backends.extras import require

_NAME = "converted_by_kerasutils"


def convert(function: types.FunctionType, max_steps: int | None) -> types.FunctionType:
    old = function.__code__
    linecache.checkcache(old.co_filename)
    source = "".join(linecache.getlines(old.co_filename, function.__globals__))
    code = _converted_code(old, old.co_filename, source, max_steps is not None)
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    cells["ag__"] = types.CellType(operators_for(max_steps))
    closure = tuple(cells.get(name, types.CellType()) for name in code.co_freevars)
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(new, function)
    return new


@functools.lru_cache(maxsize=1024)
def _converted_code(old: types.CodeType, file: str, source: str, is_bounded: bool) -> Any:
    require("malt", "autograph")
    from kerasutils.backends.malt_internals import with_operators

    definition, owner = _definition(old, source)
    definition = with_operators(prepared(definition, file, is_bounded))
    definition.name = _NAME
    # This frame is never run. It only tells the compiler which names are in the closure, and
    # which class mangles names such as `self.__x`.
    outer: Any = ast.parse(f"def outer(ag__, {', '.join(old.co_freevars)}):\n class {owner}: pass")
    outer.body[0].body[0].body = [definition]
    flags = old.co_flags & __future__.annotations.compiler_flag
    codes = [compile(outer, file, "exec", flags, dont_inherit=True)]
    while (code := codes.pop()).co_name != _NAME:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return code.replace(co_name=old.co_name, co_qualname=old.co_qualname)


def _definition(code: types.CodeType, source: str) -> tuple[Any, str]:
    """Find the syntax tree of a function, and the name of the class that it is written in."""
    found, pending = [], list[tuple[Any, str]]([(ast.parse(source), "_")])
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            if (getattr(node, "name", "<lambda>"), line) == (code.co_name, code.co_firstlineno):
                found.append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    if len(found) != 1:
        raise ValueError(
            f"`autograph` cannot read the source of `{code.co_name}` ({code.co_filename}:"
            f"{code.co_firstlineno}). Define it with `def` in a file or a notebook, not at a "
            "prompt or through `exec`, and import the file again if it has changed."
        )
    return found[0]
