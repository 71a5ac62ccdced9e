"""Finding the syntax tree of a function."""

import ast
import functools
import linecache
import os
import time
import types
from collections.abc import Iterator
from typing import Any

from kerasutils._autograph.rewrite.names import FUNCTIONS
from kerasutils._autograph.rewrite.nodes import span_of

_LOADED_AT = time.time()


def definition_of(code: types.CodeType, module_names: dict) -> tuple[Any, str] | None:
    """Give a new tree of the function, and the name of the class that it is written in, or ""."""
    linecache.checkcache(file := code.co_filename)
    source = "".join(linecache.getlines(file, module_names))
    found = _definitions(source).get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:  # Lambdas on one line.
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and c != d]
        bodies = ((span_of(each[0].body), each) for each in found)
        holders = [
            x for (a, b), x in bodies if all(a <= first and last <= b for first, last in spans)
        ]
        found = sorted(holders, key=lambda each: each[0].col_offset)[-1:] if spans else []
    if len(found) != 1 or _has_changed(code, source):
        return None
    return _copied(found[0][0]), found[0][1]


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[tuple[str, int], list[tuple[Any, str]]]:
    found: dict[tuple[str, int], list[tuple[Any, str]]] = {}
    try:
        pending: list[tuple[Any, str]] = [(ast.parse(source), "")]
    except SyntaxError:
        return found
    while pending:
        node, owner = pending.pop()
        if isinstance(node, FUNCTIONS):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found.setdefault((getattr(node, "name", "<lambda>"), line), []).append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def _has_changed(code: types.CodeType, source: str) -> bool:
    """Whether the file was edited after `code` was compiled from it."""
    file = code.co_filename
    if not os.path.exists(file) or os.path.getmtime(file) < _LOADED_AT:
        return False
    return code not in _compiled(source, file)


@functools.lru_cache(maxsize=32)
def _compiled(source: str, file: str) -> set[types.CodeType]:
    return set(codes_in(compile(source, file, "exec", dont_inherit=True)))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    pending = [code]
    while pending:
        yield (code := pending.pop())
        pending += [x for x in code.co_consts if isinstance(x, types.CodeType)]


def _copied(tree: Any) -> Any:
    """Copy a tree with no recursion, which a long chain of `elif` would exhaust."""
    holder = [tree]
    pending: list[Any] = [holder]
    while pending:
        parts = pending.pop()
        for key, x in list(enumerate(parts) if isinstance(parts, list) else parts.items()):
            if isinstance(x, list):
                pending.append(copy := list(x))
                parts[key] = copy
            elif isinstance(x, ast.AST):
                # Only the syntax: IPython hangs a `parent` on nodes that all trees share.
                own = (*x._fields, *x._attributes)
                parts[key] = type(x).__new__(type(x))
                vars(parts[key]).update({k: v for k, v in vars(x).items() if k in own})
                pending.append(vars(parts[key]))
    return holder[0]
