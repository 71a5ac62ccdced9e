"""Rewriting expressions, so that each operator can tell whether it has met a traced value."""

import ast
from collections.abc import Callable, Container
from typing import Any

from kerasutils._autograph.rewrite import syntax
from kerasutils._autograph.rewrite.syntax import as_node, at, call, deferred, load, runtime, thunk

_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_ITERATORS = ("range", "enumerate", "zip", "reversed")
_LOGS = ("print", "debug", "info", "warning", "warn", "error", "critical")
_METADATA = ("shape", "dtype", "ndim", "len")
_VIEWS = ("T", "mT", "real", "imag", "data")  # The attributes that give one in NumPy or torch.


class Reads(ast.NodeTransformer):
    """Leaves code as it is, but for reading the names that a run-time path may leave unusable."""

    def __init__(self, checked: set[str]) -> None:
        self.checked = checked

    def visit_Name(self, node: ast.Name) -> Any:
        is_checked = isinstance(node.ctx, ast.Load) and node.id in self.checked
        return at(node, call("values.read", node, node.id)) if is_checked else node

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard, node.body = node.guard and self.visit(node.guard), [*map(self.visit, node.body)]
        return node  # A pattern may hold no call.

    def visit_arg(self, node: ast.arg) -> Any:
        return node  # An annotation may be kept as text.


class Expressions(Reads):
    """Rewrites the expressions of one function.

    Args:
        function: A `def` or a lambda. A bare `super()` stands on its first parameter.
        checked: The names whose reading is checked.
        cells: The names that `:=` can bind from inside a function of ours.
        private: The names whose items are assigned. Each read that may keep one's value is noted.
    """

    def __init__(
        self, function: Any, checked: set[str], cells: set[str], private: Container[str] = ()
    ) -> None:
        super().__init__(checked)
        self._first = next(iter(syntax.parameters_of(function)), None)
        self._cells, self._private, self._is_message = cells, private, False

    def truth(self, node: ast.expr) -> ast.expr:
        """Rewrite a test. Only truth matters there, so `and` may join values of any kinds."""
        if isinstance(node, ast.BoolOp) and self.may_wait(node):
            return self._joined(node, lambda x: at(x, call("conditions.as_bool", self.truth(x))))
        return self.visit(node)

    def message(self, node: ast.expr) -> ast.expr:
        """Rewrite the text of an error, in which a traced value is shown as its source."""
        self._is_message = True
        node = self.visit(node)
        self._is_message = False
        return node

    def statement(self, node: Any) -> ast.expr:
        """Rewrite a call whose result is dropped. What it prints or logs is a message too."""
        self._is_message = (getattr(node.func, "attr", "") or getattr(node.func, "id", "")) in _LOGS
        node = self.visit_Call(node, "calls.call_for_effect")
        self._is_message = False
        return node

    def iterable(self, node: ast.expr) -> ast.expr:
        """Rewrite what a `for` runs over."""
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) in _ITERATORS):
            return self.visit(node)
        parts = self.visit(node.func), *map(self.iterable, node.args)
        keywords = map(self.visit, node.keywords)
        return at(node, deferred("iterables.iterable", *parts, keywords=keywords))

    def operand(self, node: ast.expr) -> ast.expr:
        """Rewrite a value that nothing keeps, so that it needs no note of what it is a view of."""
        if isinstance(node, ast.Subscript):
            return self.visit_Subscript(node, "items.indexed")
        return super().visit_Name(node) if isinstance(node, ast.Name) else self.visit(node)

    def may_wait(self, node: ast.expr) -> bool:
        """Whether `node` means the same inside a lambda."""
        return self._cells.issuperset(syntax.bound(node))

    def _joined(self, node: ast.BoolOp, rewrite: Callable[[ast.expr], ast.expr]) -> ast.expr:
        first, *others = map(rewrite, node.values)
        name = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        return at(node, call(f"conditions.{name}", first, *map(thunk, others)))

    def visit_Name(self, node: ast.Name) -> Any:
        is_shared = isinstance(node.ctx, ast.Load) and node.id in self._private
        new = super().visit_Name(node)
        return at(node, call("items.shared", new)) if is_shared else new

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._joined(node, self.visit) if self.may_wait(node) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not self.may_wait(node):
            return self.generic_visit(node)
        test, values = self.truth(node.test), map(self.visit, (node.body, node.orelse))
        return at(node, deferred("conditions.choose", test, *map(thunk, values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return at(node, call("conditions.logical_not", self.truth(node.operand)))
        if isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant):
            return at(node, deferred("conditions.negative", self.operand(node.operand)))
        return self.generic_visit(node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if node.target.id not in self._cells:
            return self.generic_visit(node)
        return at(node, call("items.bind", thunk(load(node.target.id)), self.visit(node.value)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if self._is_message and isinstance(node.op, ast.Mod):
            return at(
                node, call("conditions.formatted", self.visit(node.left), self._shown(node.right))
            )
        return at(node, _binary(node.op, self.operand(node.left), self.operand(node.right)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            operands = map(self.operand, (node.left, *node.comparators))
            return at(node, _binary(node.ops[0], *operands))
        if not self.may_wait(node):
            return self.generic_visit(node)
        links = [
            [thunk(_binary(op, load("a"), load("b")), "a", "b"), thunk(self.visit(right))]
            for op, right in zip(node.ops, node.comparators, strict=True)
        ]
        return at(node, call("conditions.chained", self.visit(node.left), *links))

    def visit_Subscript(self, node: ast.Subscript, hook: str = "items.viewed") -> Any:
        if isinstance(node.ctx, ast.Load):
            rewrite = self.operand if type(node.value) is ast.Name else self.visit
            return at(node, deferred(hook, rewrite(node.value), self.visit(node.slice)))
        node.value = call("items.changing", self.visit(node.value))
        node.slice = self.visit(node.slice)
        return node

    def visit_Slice(self, node: ast.Slice) -> Any:
        parts = node.lower, node.upper, node.step
        return call("builtins.slice", *(x and self.visit(x) for x in parts))

    def visit_Attribute(self, node: ast.Attribute, is_called: bool = False) -> Any:
        node.value = self.operand(node.value) if node.attr in _METADATA else self.visit(node.value)
        if not isinstance(node.ctx, ast.Load):
            node.value = call("items.changing", node.value, node.attr)
        elif node.attr in ("__dict__", "assign", "assign_add", "assign_sub"):
            node.value = call("items.check_copy", node.value)
        elif node.attr in _VIEWS:
            return at(node, call("items.attribute_view", node.value, node.attr))
        elif not (is_called or node.attr in _METADATA):
            node.value = call("calls.with_properties", node.value)
        return node

    def visit_Call(self, node: Any, hook: str = "calls.call") -> Any:
        name, is_bare = getattr(node.func, "id", None), not (node.args or node.keywords)
        method, receiver = getattr(node.func, "attr", None), getattr(node.func, "value", node)
        if name == "super" and is_bare and self._first:  # A block has no first parameter.
            node.args = [load("__class__"), load(self._first)]
            return node
        if name in ("locals", "vars") and is_bare:
            return at(node, call("values.users_names", node))
        if method == "item" and is_bare:  # TensorFlow's tensors have no such method.
            return at(node, deferred("calls.item", self.operand(receiver)))
        is_generator = [*map(type, node.args + node.keywords)] == [ast.GeneratorExp]
        if name in ("any", "all") and is_generator and not syntax.bound(node):
            parts: Any = self.visit(node.func), self._lazy(*node.args)
            return at(node, deferred("calls.quantify", *parts))
        is_self = getattr(getattr(receiver, "func", receiver), "id", "") in (self._first, "super")
        hook = "calls.call_unless_layer" if method == "call" and not is_self else hook
        rewrite = self._shown if self._is_message and method == "format" else self.visit
        rewrite = self.operand if (name or method) in _METADATA else rewrite
        for starred in (x for x in node.args if isinstance(x, ast.Starred)):
            starred.is_argument = True  # type: ignore[attr-defined]
        callee = self.visit_Attribute(node.func, True) if method else self.visit(node.func)
        parts = callee, *map(rewrite, node.args)
        keywords = (at(x, ast.keyword(x.arg, rewrite(x.value))) for x in node.keywords)
        return at(node, deferred(hook, *parts, keywords=keywords))

    def visit_Starred(self, node: ast.Starred) -> Any:
        node.value = self.visit(node.value)
        if hasattr(node, "is_argument"):
            node.value = call("iterables.comprehended", node.value)
        return node

    def _lazy(self, node: Any) -> ast.expr:
        """Give a generator of each item's filter and value as functions, which can be skipped."""
        filters, node.generators[-1].ifs = node.generators[-1].ifs, []
        test = thunk(self.truth(at(node, ast.BoolOp(ast.And(), filters)))) if filters else None
        node.generators = list(map(self.visit, node.generators))
        node.elt = as_node([test, thunk(self.visit(node.elt))])
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        node.value = self._shown(node.value) if self._is_message else self.visit(node.value)
        node.format_spec = node.format_spec and self.visit(node.format_spec)
        return node

    def _shown(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple):
            return at(node, as_node(list(map(self._shown, node.elts))))
        if isinstance(node, ast.Starred):
            return self.visit(node)
        source = ast.unparse(node)
        return at(node, call("conditions.shown", self.visit(node), source))

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        node.iter = at(node.iter, call("iterables.comprehended", self.visit(node.iter)))
        node.ifs = [at(x, call("conditions.static_filter", self.truth(x))) for x in node.ifs]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        if syntax.is_generator(node):
            return Reads(self.checked).visit(node)
        node.args = self.visit(node.args)
        node.body = Expressions(node, self.checked, set()).visit(node.body)
        return at(node, call("functions.nested", node))


def operator_of(op: ast.AST) -> ast.expr:
    return runtime(f"operator.{_OPERATORS[type(op)]}")


def _binary(op: Any, left: ast.expr, right: ast.expr) -> ast.expr:
    if type(op) in _OPERATORS:
        return deferred("conditions.binary", operator_of(op), left, right)
    if isinstance(op, ast.In | ast.NotIn):
        found = deferred("conditions.contains", left, right)
    elif isinstance(right, ast.Constant) and right.value is None:
        return ast.Compare(left, [op], [right])
    else:
        found = call("conditions.same", left, right)
    return found if isinstance(op, ast.In | ast.Is) else call("conditions.logical_not", found)
