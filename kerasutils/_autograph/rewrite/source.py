"""Finding the syntax tree that a function was compiled from, and compiling its replacement.

A file may have changed since it was imported, and a notebook has no file at all. So every text that
may hold the function is only a candidate: it counts if it compiles to the function's own bytecode.
"""

import __future__

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
import tokenize
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from kerasutils._autograph.rewrite import syntax
from kerasutils._autograph.rewrite.internals import rewrite_asserts_as_in
from kerasutils._autograph.rewrite.syntax import BLOCK, FUNCTION, FUNCTIONS, RUNTIME, at
from kerasutils._compat.upstream import ignoring_warnings

# These follow the layout of the lines, or what stands around the function in its module.
_LAYOUT_OPS = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN", "COPY_FREE_VARS"}
_CLASS_LOCATION = {"__qualname__", "__firstlineno__"}
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

# The text of each file as it was when a function last matched it. Helpers are converted later.
_matched_texts: dict[str, str] = {}


class Source(NamedTuple):
    function: ast.FunctionDef  # A copy, which may be changed.
    owner: str  # The name of the class that it is written in, or "".
    file: str


def source_of(code: types.CodeType, module_names: dict) -> Source | None:
    wanted = _fingerprint(code)
    for file, text in _texts(code.co_filename, module_names):
        found = _definitions(text).get(code.co_name, [])
        for node, owner in sorted(found, key=lambda x: abs(first_line(x[0]) - code.co_firstlineno)):
            module = _enclosed(_as_definition(node), owner, code.co_freevars)
            rewrite_asserts_as_in(code, module_names, module, text)
            with contextlib.suppress(SyntaxError):  # A `nonlocal` that `code` does not have.
                if _fingerprint(_compiled(module, file, code)) == wanted:
                    _matched_texts[file] = text
                    return Source(_as_definition(node), owner, file)
    return None


def first_line(function: Any) -> int:
    return min(part.lineno for part in [function, *getattr(function, "decorator_list", [])])


def _texts(file: str, module_names: dict) -> Iterator[tuple[str, str]]:
    """Give each text that may hold the code of `file`, after the name to show for it."""
    yield file, _matched_texts.get(file, "")
    # `%autoreload` and Python's frozen modules compile a function under another file's name.
    for path in (file, module_names.get("__file__") or ""):
        with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as stream:
            yield path, stream.read()
    yield file, "".join(linecache.getlines(file, module_names))
    if "get_ipython" in module_names:
        cached = ("".join(entry[2]) for entry in [*linecache.cache.values()] if len(entry) == 4)
        cells = [*module_names.get("_ih", ()), *(x for x in cached if x.startswith("get_ipython("))]
        for cell in reversed(cells):
            yield from ((file, x) for x in _cell_texts(cell, module_names["get_ipython"]()))


def _cell_texts(cell: str, shell: Any) -> Iterator[str]:
    """Give a cell, and the code that it passes as a string to a magic such as `%%time`."""
    yield cell
    for node in ast.walk(_parsed(cell)) if "_magic(" in cell else ():
        is_magic = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("_magic")
        for argument in node.args[-1:] if is_magic else ():  # type: ignore[attr-defined]
            if isinstance(argument, ast.Constant):
                yield from _cell_texts(shell.transform_cell(str(argument.value)), shell)


def _parsed(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError), ignoring_warnings():
        return ast.parse(text)
    return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[str, list[tuple[Any, str]]]:
    """Give the functions of each name, each with the name of its class."""
    found: dict[str, list[tuple[Any, str]]] = {}
    pending: list[tuple[Any, str]] = [(_parsed(text), "")]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, FUNCTIONS):
            found.setdefault(getattr(node, "name", "<lambda>"), []).append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def _fingerprint(code: types.CodeType) -> tuple:
    """Give what `code` does, without its name or its place in a file."""
    bytecode: Any = dis.Bytecode(code)
    steps, positions = list[Any](), dict[int, int]()
    for step in bytecode:
        positions[step.offset] = len(steps)
        if step.opname == "STORE_NAME" and step.argval in _CLASS_LOCATION:
            steps.pop()
        elif step.opname.count("_FAST") == 2:  # Since 3.13, two on one line may be fused.
            names = re.findall("[A-Z]+_FAST", step.opname)
            steps += zip(names, step.argval, strict=True)
        elif step.opname not in _LAYOUT_OPS:
            name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR").removesuffix("_BORROW")
            steps.append((name, step))

    def operand(step: Any) -> Any:
        if isinstance(step, str):
            return step
        if step.opcode in dis.hasjrel:
            return positions[step.argval]
        if step.opcode not in dis.hasconst:
            return step.argval
        value = code.co_consts[step.arg]
        if isinstance(value, types.CodeType):
            return _fingerprint(value)
        return type(value), sorted(map(ascii, value)) if type(value) is frozenset else ascii(value)

    count = code.co_argcount + code.co_kwonlyargcount
    return (
        (code.co_posonlyargcount, code.co_argcount, code.co_varnames[:count]),
        code.co_flags & _STARRED,
        [(name, operand(step)) for name, step in steps],
        [[*map(positions.get, (x.start, x.end, x.target))] for x in bytecode.exception_entries],
    )


def _as_definition(node: Any) -> ast.FunctionDef:
    """Copy a `def` or a lambda as a `def` with the name that `_compiled` looks for."""
    new = _copied(node)
    if isinstance(new, ast.Lambda):
        parameters = new.args
        new = at(new, syntax.definition(FUNCTION, "", [at(new.body, ast.Return(new.body))]))
        new.args = parameters
    vars(new).update(name=FUNCTION, type_params=[])
    return new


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


def _enclosed(function: ast.FunctionDef, owner: str, free: tuple[str, ...]) -> ast.Module:
    """Tell the compiler which names are in the closure, and which class mangles `self.__x`."""
    # Mangling ignores leading underscores. With them, the class hides no name that the code uses.
    module: Any = ast.parse(f"def outer({', '.join(free)}):\n class {'_' * 8}{owner}: pass")
    module.body[0].body[0].body = [function]
    return module


def _compiled(module: ast.Module, file: str, like: types.CodeType) -> types.CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    with ignoring_warnings():  # Python gave them when it compiled the original.
        whole = compile(module, file, "exec", flags, dont_inherit=True)
    codes = [whole]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return next(code for code in codes if code.co_name == FUNCTION)


def compile_in_place_of(old: types.CodeType, new: Source) -> tuple[types.CodeType, set[int]]:
    """Compile a rewritten function with the closure and the name of `old`.

    Also give the ids of the code of the user's own `def`s in it. All other code there is ours.
    """
    module = _enclosed(new.function, new.owner, (RUNTIME, *old.co_freevars))
    _fill_positions(module)
    code, functions = _compiled(module, new.file, old), set[int]()
    return _renamed(code, old.co_name, old.co_qualname, functions), functions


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
            if type(child) is syntax.Runtime:
                child.end_lineno, child.col_offset, child.end_col_offset = child.lineno, -1, -1
            pending.append(child)


def _renamed(code: types.CodeType, name: str, full_name: str, functions: set[int]) -> Any:
    """Give each block the name of its function, which is what a traceback should show."""

    def constant(x: Any) -> Any:
        if not isinstance(x, types.CodeType):  # The body of a class holds its own full name.
            return full_name if type(x) is str and x == code.co_qualname else x
        if x.co_name.startswith(BLOCK):
            return _renamed(x, name, full_name, functions)
        return _renamed(x, x.co_name, f"{full_name}.<locals>.{x.co_name}", functions)

    constants = tuple(map(constant, code.co_consts))
    new = code.replace(co_name=name, co_qualname=full_name, co_consts=constants)
    if not code.co_name.startswith((BLOCK, "<")):
        functions.add(id(new))
    return new
