"""Which names a piece of syntax binds and reads."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
SCOPES = (*FUNCTIONS, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
JUMPS = (ast.Return, ast.Break, ast.Continue)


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


def root_of(target: ast.expr) -> ast.expr:
    """Give the `x` of `x[i][j]`."""
    while isinstance(target, ast.Subscript):
        target = target.value
    return target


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


def written(*roots: Any) -> set[str]:
    """Give the names whose items are assigned. One that holds a tensor gets a new one."""
    targets = (x for x in in_scope(*roots) if isinstance(x, ast.Subscript))
    names = (root_of(x) for x in targets if isinstance(x.ctx, ast.Store))
    return {x.id for x in names if isinstance(x, ast.Name)}


def declared(kind: type[ast.Global | ast.Nonlocal], body: Iterable[ast.stmt]) -> set[str]:
    """Give the names that are declared `global`, or `nonlocal`."""
    return {name for node in in_scope(*body) if isinstance(node, kind) for name in node.names}


def parameters_of(function: Any) -> list[str]:
    a = function.args
    return [x.arg for x in (*a.posonlyargs, *a.args, a.vararg, *a.kwonlyargs, a.kwarg) if x]


def own_names(function: Any) -> set[str]:
    body = function.body if isinstance(function.body, list) else [function.body]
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
            names |= _free_names(node)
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


def _free_names(function: Any) -> set[str]:
    body = function.body if isinstance(function.body, list) else [function.body]
    return (reads(*body) | declared(ast.Nonlocal, body)) - own_names(function)


def captured(body: list[ast.stmt]) -> set[str]:
    """Give the names that code which runs later may read, such as a closure or a generator."""
    kinds = (*SCOPES, ast.GeneratorExp, getattr(ast, "TypeAlias", ast.Lambda))
    return reads(*(node for node in in_scope(*body) if isinstance(node, kinds)))


def looks_at_its_names(body: list[ast.stmt]) -> bool:
    """Whether the code may read any of its names by their text, as `eval` does."""
    calls = (node for node in in_scope(*body) if isinstance(node, ast.Call))
    spelled = ((getattr(call.func, "id", ""), len(call.args)) for call in calls)
    return not {("locals", 0), ("vars", 0), ("eval", 1), ("exec", 1)}.isdisjoint(spelled)


def is_generator(function: Any) -> bool:
    """Whether `function` runs in pieces, as a generator or a coroutine does."""
    body = function.body if isinstance(function.body, list) else [function.body]
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in in_scope(*body))
    return yields or isinstance(function, ast.AsyncFunctionDef)
