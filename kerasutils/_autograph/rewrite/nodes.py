"""Making syntax nodes that stand at the user's own line."""

import ast
from typing import Any, NamedTuple

RUNTIME = "ag_operators__"  # Where converted code finds the operators.
FUNCTION = "ag_function__"  # The name of a function while it is compiled.
BLOCK = "ag_block_"  # Starts the name of each block, until it takes its function's name.


def at(place: Any, node: Any) -> Any:
    """Give `node` the position of `place`. The nodes inside it inherit that when compiled."""
    return ast.copy_location(node, place)


def at_start(place: Any, node: Any) -> Any:
    """Put `node` at the first line of a compound statement, with nothing underlined."""
    node.lineno = node.end_lineno = place.lineno
    node.col_offset = node.end_col_offset = -1
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def runtime(name: str) -> ast.Attribute:
    return ast.Attribute(load(RUNTIME), name, ast.Load())


def as_node(x: Any) -> Any:
    if isinstance(x, list):
        return ast.Tuple(list(map(as_node, x)), ast.Load())
    return x if isinstance(x, ast.AST) else ast.Constant(x)


def call(name: str, *arguments: Any) -> ast.Call:
    return ast.Call(runtime(name), list(map(as_node, arguments)), [])


def called(function: ast.expr) -> ast.Call:
    """Call what an operator gives. The user's line then ends a traceback, and not one of ours."""
    return ast.Call(function, [], [])


def applied(name: str, operands: ast.expr) -> ast.Call:
    """Call one of the standard `operator` functions, which have no frame to show either."""
    return call(name, ast.Starred(operands, ast.Load()))


def assign(name: str, value: Any) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], as_node(value))


def parameters(*names: str, by_keyword: bool = False) -> ast.arguments:
    listed = [ast.arg(name) for name in names]
    if by_keyword:
        return ast.arguments([], [], None, listed, [None] * len(listed), None, [])
    return ast.arguments([], listed, None, [], [], None, [])


def thunk(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), value)


def definition(name: str, arguments: ast.arguments, body: list[Any]) -> ast.FunctionDef:
    node: Any = ast.parse(f"def {name}(): pass").body[0]  # Its fields differ between versions.
    node.args, node.body = arguments, body or [ast.Pass()]
    return node


def mangled(name: str, owner: str) -> str:
    """Give the name that Python makes of `__x` inside the class `owner`."""
    is_private = name.startswith("__") and not name.endswith("__") and owner.strip("_")
    return f"_{owner.lstrip('_')}{name}" if is_private else name


RESULT, RETURNED = "ag_result__", "ag_returned__"


class BlockInfo(NamedTuple):
    """One conditional or loop. A jump, such as `return`, sets flags and skips what follows it."""

    names: tuple[str, ...] = ()  # Those that it may bind, with its flags.
    live: frozenset[str] = frozenset()  # Those that may be read after it, or by its next step.
    flag: str | None = None  # What is true once a jump has left it.
    live_after_jumps: frozenset[str] = frozenset()
    labels: tuple[str, ...] = ("", "")  # What listeners call its branches.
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
