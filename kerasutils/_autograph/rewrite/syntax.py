"""Reading which names a piece of syntax binds and uses, and making syntax at the user's line."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
SCOPES = (*FUNCTIONS, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
JUMPS = (ast.Return, ast.Break, ast.Continue)
LOOPS = (ast.While, ast.For)
TRIES = (ast.Try, ast.TryStar)

# The names that converted code has beside the user's.
RUNTIME = "ag_runtime__"  # Holds the modules of `runtime/`.
FUNCTION = "ag_function__"  # The name of a function while it is compiled.
BLOCK = "ag_block_"  # Starts the name of each block, until it takes its function's name.
RESULT, RETURNED = "ag_result__", "ag_returned__"


def in_scope(*roots: Any) -> Iterator[Any]:
    """Walk some nodes, but not into the bodies of the functions and classes among them."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, SCOPES):
            fields = ("decorator_list", "bases", "keywords")
            pending += [part for field in fields for part in getattr(node, field, ())]
            pending += [node.args] if isinstance(node, FUNCTIONS) else []
        else:
            pending += ast.iter_child_nodes(node)


def holds(kinds: Any, *roots: Any) -> bool:
    return any(isinstance(node, kinds) for node in in_scope(*roots))


def bound(*roots: Any) -> set[str]:
    """Give the names that some nodes bind or delete, in their own scope."""
    names: set[str] = set()
    private: set[ast.AST] = set()  # The targets of comprehensions.
    for node in in_scope(*roots):
        if isinstance(node, ast.comprehension):
            private.update(ast.walk(node.target))
        elif isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load) and node not in private:
                names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.stmt | ast.ExceptHandler | ast.pattern):
            name = getattr(node, "name", getattr(node, "rest", None))
            names |= {name} if isinstance(name, str) else set()
    return names


def split_item(target: Any) -> tuple[Any, list[ast.expr]]:
    """Give the `x` and the `[i, j]` of `x[i][j]`."""
    indices: list[ast.expr] = []
    while isinstance(target, ast.Subscript):
        target, indices = target.value, [target.slice, *indices]
    return target, indices


def assigned_items(*roots: Any) -> list[ast.Subscript]:
    items = (x for x in in_scope(*roots) if isinstance(x, ast.Subscript))
    return [x for x in items if isinstance(x.ctx, ast.Store)]


def written(*roots: Any) -> set[str]:
    """Give the names whose items are assigned. One that holds a tensor gets a new one."""
    holders = (split_item(x)[0] for x in assigned_items(*roots))
    return {x.id for x in holders if isinstance(x, ast.Name)}


def declared(kind: type[ast.Global | ast.Nonlocal], body: Iterable[ast.stmt]) -> set[str]:
    """Give the names that are declared `global`, or `nonlocal`."""
    return {name for node in in_scope(*body) if isinstance(node, kind) for name in node.names}


def parameters_of(function: Any) -> list[str]:
    a = function.args
    return [x.arg for x in (*a.posonlyargs, *a.args, a.vararg, *a.kwonlyargs, a.kwarg) if x]


def _body_of(function: Any) -> list[Any]:
    return function.body if isinstance(function.body, list) else [function.body]


def own_names(function: Any) -> set[str]:
    body = _body_of(function)
    outer = declared(ast.Global, body) | declared(ast.Nonlocal, body)
    return (bound(*body) | set(parameters_of(function))) - outer


def reads(*roots: Any) -> set[str]:
    """Give the names whose values some nodes use, now or from a function that they define."""
    names: set[str] = set()
    pending = [root for root in roots if root is not None]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            names |= set() if isinstance(node.ctx, ast.Store) else {node.id}
        elif isinstance(node, FUNCTIONS):
            body = _body_of(node)
            names |= (reads(*body) | declared(ast.Nonlocal, body)) - own_names(node)
            pending += [node.args, *getattr(node, "decorator_list", ())]
        elif isinstance(node, COMPREHENSIONS):
            targets = bound(*(each.target for each in node.generators))
            names |= reads(*ast.iter_child_nodes(node)) - targets
            pending.append(node.generators[0].iter)
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
            pending += ast.iter_child_nodes(node)
    return names


def is_generator(function: Any) -> bool:
    """Whether `function` runs in pieces, as a generator or a coroutine does."""
    yields = holds(ast.Yield | ast.YieldFrom, *_body_of(function))
    return yields or isinstance(function, ast.AsyncFunctionDef)


def mangled(name: str, owner: str) -> str:
    """Give the name that Python makes of `__x` inside the class `owner`."""
    is_private = name.startswith("__") and not name.endswith("__") and owner.strip("_")
    return f"_{owner.lstrip('_')}{name}" if is_private else name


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


class Runtime(ast.Attribute):
    """An attribute of `RUNTIME`, or of one of its modules."""


def runtime(path: str) -> ast.Attribute:
    """Spell something of `runtime/`, such as "conditions.choose"."""
    module, _, name = path.rpartition(".")
    return Runtime(runtime(module) if module else load(RUNTIME), name, ast.Load())


def as_node(x: Any) -> Any:
    if isinstance(x, list):
        return ast.Tuple(list(map(as_node, x)), ast.Load())
    return x if isinstance(x, ast.AST) else ast.Constant(x)


def call(path: str, *arguments: Any, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(runtime(path), list(map(as_node, arguments)), list(keywords))


def deferred(path: str, *arguments: Any, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    """Call the function that `path` gives. The user's line then ends a traceback, and not ours."""
    return ast.Call(call(path, *arguments, keywords=keywords), [], [])


def assign(name: str, value: Any) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], as_node(value))


def thunk(value: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [*map(ast.arg, parameters)], None, [], [], None, []), value)


def definition(name: str, parameters: str, body: list[Any]) -> Any:
    node: Any = ast.parse(f"def {name}({parameters}): pass").body[0]  # Its fields vary by version.
    node.body = body or [ast.Pass()]
    return node
