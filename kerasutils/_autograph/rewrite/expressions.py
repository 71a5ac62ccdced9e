"""Rewriting expressions, so that each operator can tell whether it has met a traced value."""

import ast
from collections.abc import Callable, Container
from typing import Any

from kerasutils._autograph.rewrite import names
from kerasutils._autograph.rewrite.nodes import (
    applied,
    as_node,
    at,
    call,
    called,
    load,
    parameters,
    runtime,
    thunk,
)

# The names that the standard `operator` module gives them.
OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_"},
}
COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_ITERATORS = ("range", "enumerate", "zip", "reversed")
_METADATA = ("shape", "dtype", "ndim", "len")


class Reads(ast.NodeTransformer):
    """Leaves code as it is, but for reading the names that a run-time path may leave unusable."""

    def __init__(self, checked: set[str]) -> None:
        self.checked = checked

    def visit_Name(self, node: ast.Name) -> Any:
        is_checked = isinstance(node.ctx, ast.Load) and node.id in self.checked
        return at(node, call("read", node, node.id)) if is_checked else node

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard, node.body = node.guard and self.visit(node.guard), [*map(self.visit, node.body)]
        return node  # A pattern may hold no call.

    def visit_arg(self, node: ast.arg) -> Any:
        return node  # An annotation may be kept as text.


class Expressions(Reads):
    """Rewrites the expressions of one function.

    Args:
        checked: The names whose reading is checked.
        cells: The names that `:=` can bind from inside a function of ours.
        first: The first parameter, which a bare `super()` stands on.
        private: The names whose items are assigned. Each read that may keep one's value is noted.
    """

    def __init__(
        self, checked: set[str], cells: set[str], first: str | None, private: Container[str] = ()
    ) -> None:
        super().__init__(checked)
        self._cells, self._first, self._private = cells, first, private
        self._is_message = False

    def truth(self, node: ast.expr) -> ast.expr:
        """Rewrite a test. Only truth matters there, so `and` may join values of any kinds."""
        if isinstance(node, ast.BoolOp) and self.may_wait(node):
            return self._joined(node, lambda x: at(x, call("as_bool", self.truth(x))))
        return self.visit(node)

    def message(self, node: ast.expr) -> ast.expr:
        """Rewrite the text of an error, in which a traced value is shown as its source."""
        self._is_message = True
        node = self.visit(node)
        self._is_message = False
        return node

    def iterable(self, node: ast.expr) -> ast.expr:
        """Rewrite what a `for` runs over."""
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) in _ITERATORS):
            return self.visit(node)
        new = call("iterable", self.visit(node.func), *map(self.iterable, node.args))
        new.keywords = list(map(self.visit, node.keywords))
        return at(node, called(new))

    def may_wait(self, node: ast.expr) -> bool:
        """Whether `node` means the same inside a lambda."""
        bound = (x.target.id for x in names.in_scope(node) if isinstance(x, ast.NamedExpr))
        return self._cells.issuperset(bound)

    def _joined(self, node: ast.BoolOp, rewrite: Callable[[ast.expr], ast.expr]) -> ast.expr:
        first, *others = map(rewrite, node.values)
        name = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        return at(node, call(name, first, *map(thunk, others)))

    def visit_Name(self, node: ast.Name) -> Any:
        new, is_read = super().visit_Name(node), isinstance(node.ctx, ast.Load)
        return at(node, call("shared", new)) if is_read and node.id in self._private else new

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._joined(node, self.visit) if self.may_wait(node) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not self.may_wait(node):
            return self.generic_visit(node)
        test, values = self.truth(node.test), map(self.visit, (node.body, node.orelse))
        return at(node, called(call("choose_value", test, *map(thunk, values))))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return at(node, call("logical_not", self.truth(node.operand)))
        if isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant):
            return at(node, called(call("negative", self.operand(node.operand))))
        return self.generic_visit(node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if node.target.id not in self._cells:
            return self.generic_visit(node)
        return at(node, call("bind", thunk(load(node.target.id)), self.visit(node.value)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        if self._is_message and isinstance(node.op, ast.Mod):
            return at(node, ast.BinOp(self.visit(node.left), node.op, self._shown(node.right)))
        name, operands = OPERATORS[type(node.op)], map(self.operand, (node.left, node.right))
        return at(node, called(call("binary", name, runtime(name), *operands)))

    def operand(self, node: ast.expr) -> ast.expr:
        """Rewrite a value that nothing keeps, so that it needs no note of what it is a view of."""
        if isinstance(node, ast.Subscript):
            return self.visit_Subscript(node, "indexed")
        return super().visit_Name(node) if isinstance(node, ast.Name) else self.visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            left, right = map(self.operand, (node.left, *node.comparators))
            return at(node, _comparison(left, node.ops[0], right))
        if not self.may_wait(node):
            return self.generic_visit(node)
        links = [
            [ast.Lambda(parameters("a", "b"), _comparison(load("a"), op, load("b"))), thunk(right)]
            for op, right in zip(node.ops, map(self.visit, node.comparators), strict=True)
        ]
        return at(node, call("chained", self.visit(node.left), *links))

    def visit_Subscript(self, node: ast.Subscript, hook: str = "viewed") -> Any:
        if not isinstance(node.ctx, ast.Load):
            node.value, node.slice = (
                call("changing_item", self.visit(node.value)),
                self.visit(node.slice),
            )
            return node
        value = self.operand(node.value) if type(node.value) is ast.Name else self.visit(node.value)
        return at(node, applied("getitem", call(hook, value, self.visit(node.slice))))

    def visit_Slice(self, node: ast.Slice) -> Any:
        return call("slice", *(x and self.visit(x) for x in (node.lower, node.upper, node.step)))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        node.value = self.operand(node.value) if node.attr in _METADATA else self.visit(node.value)
        if not isinstance(node.ctx, ast.Load):
            node.value = call("changing", node.value, node.attr)
        elif node.attr == "__dict__":
            node.value = call("check_copy", node.value)
        elif node.attr in ("T", "mT"):
            return at(node, call("transposed", node.value, node.attr))
        return node

    def visit_Call(self, node: ast.Call, hook: str = "call") -> Any:
        name, is_bare = getattr(node.func, "id", None), not (node.args or node.keywords)
        if name == "super" and is_bare and self._first:  # A block has no first parameter.
            node.args = [load("__class__"), load(self._first)]
            return node
        if name in ("locals", "vars") and is_bare:
            return at(node, call("users_names", node))
        method, receiver = getattr(node.func, "attr", None), getattr(node.func, "value", None)
        if method == "item" and is_bare:  # TensorFlow's tensors have no such method.
            return at(node, called(call("item", self.operand(receiver))))  # type: ignore[arg-type]
        if name in ("any", "all") and self._is_one_generator(node):
            return at(
                node, called(call("quantify", self.visit(node.func), self._lazy(node.args[0])))
            )
        is_self = getattr(getattr(receiver, "func", receiver), "id", "") in (self._first, "super")
        rewrite = self._shown if self._is_message and method == "format" else self.visit
        rewrite = self.operand if (name or method) in _METADATA else rewrite
        hook = "call_unless_layer" if method == "call" and not is_self else hook
        new = call(hook, self.visit(node.func), *map(rewrite, node.args))
        new.keywords = [at(x, ast.keyword(x.arg, rewrite(x.value))) for x in node.keywords]
        return at(node, called(new))

    def _is_one_generator(self, node: ast.Call) -> bool:
        is_generator = len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp)
        return is_generator and not node.keywords and not names.bound(node)

    def _lazy(self, node: Any) -> ast.expr:
        """Give a generator of each item's filter and value as functions, which can be skipped."""
        filters, node.generators[-1].ifs = node.generators[-1].ifs, []
        test = at(node, ast.BoolOp(ast.And(), filters))
        node.generators = list(map(self.visit, node.generators))
        node.elt = as_node(
            [thunk(self.truth(test)) if filters else None, thunk(self.visit(node.elt))]
        )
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
        return at(node, call("shown", self.visit(node), source))

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        node.iter = at(node.iter, call("comprehended", self.visit(node.iter)))
        node.ifs = [at(x, call("static_filter", self.truth(x))) for x in node.ifs]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        if names.is_generator(node):
            return Reads(self.checked).visit(node)
        node.args = self.visit(node.args)
        first = next(iter(names.parameters_of(node)), None)
        node.body = Expressions(self.checked, set(), first).visit(node.body)
        return at(node, call("nested", node))


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if type(op) in COMPARISONS:
        return applied(COMPARISONS[type(op)], call("compared", left, right))
    is_identity = isinstance(op, ast.Is | ast.IsNot)
    if is_identity and isinstance(right, ast.Constant) and right.value is None:
        return ast.Compare(left, [op], [right])
    found = called(call("contains", left, right)) if not is_identity else call("same", left, right)
    return found if isinstance(op, ast.In | ast.Is) else call("logical_not", found)


def operator_of(node: ast.AugAssign) -> list[ast.expr]:
    """Give the name of the operator, then its plain function and the one that works in place."""
    name = OPERATORS[type(node.op)]
    return [as_node(name), runtime(name), runtime(f"i{name.rstrip('_')}")]
