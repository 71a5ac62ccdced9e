"""Small changes to a function's syntax tree, for what malt alone would get silently wrong."""

import ast
from typing import Any

_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_OPERATORS = {
    **{name: name.lower() for name in ("Add", "Sub", "Mod", "Pow", "FloorDiv", "LShift", "RShift")},
    **{"Mult": "mul", "MatMult": "matmul", "Div": "truediv"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor"},
}
_UNSUPPORTED = {
    "`yield`": (ast.Yield, ast.YieldFrom),
    "`async`": (ast.AsyncFunctionDef,),
    "`match`": (ast.Match,),
    "`except*`": (ast.TryStar,),
}


def prepared(function: Any, file: str, is_bounded: bool) -> ast.FunctionDef:
    if isinstance(function, ast.Lambda):
        definition: Any = ast.parse("def function(): pass").body[0]
        definition.args, definition.body = function.args, [_at(function, ast.Return(function.body))]
        function = ast.copy_location(definition, function)
    for node in ast.walk(function):
        if feature := _unsupported(node):
            raise ValueError(
                f"`autograph` cannot convert {feature} ({file}:{getattr(node, 'lineno', '')}). "
                "Write it another way, or move it into a function that is not decorated."
            )
    return ast.fix_missing_locations(_Preparer(is_bounded).visit(function))


def _unsupported(node: ast.AST) -> str | None:
    # These become functions of their own, where a name bound by `:=` would stay.
    is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
    is_lazy = is_chain or isinstance(node, ast.BoolOp | ast.IfExp | ast.While)
    lazy_part = node.test if isinstance(node, ast.While) else node
    if is_lazy and ast.NamedExpr in map(type, ast.walk(lazy_part)):
        return "`:=` in this condition"
    return next((name for name, kinds in _UNSUPPORTED.items() if isinstance(node, kinds)), None)


def _at(place: ast.AST, node: Any) -> Any:
    return ast.fix_missing_locations(ast.copy_location(node, place))


def _call(place: ast.AST, operator: str, *arguments: Any) -> ast.Call:
    function = ast.Attribute(ast.Name("ag__", ast.Load()), operator, ast.Load())
    nodes = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in arguments]
    return _at(place, ast.Call(function, nodes, []))  # type: ignore[arg-type]


def _statement(place: ast.AST, operator: str, *arguments: Any) -> ast.Expr:
    return _at(place, ast.Expr(_call(place, operator, *arguments)))


class _Preparer(ast.NodeTransformer):
    def __init__(self, is_bounded: bool) -> None:
        self._is_bounded = is_bounded
        self._functions: list[ast.FunctionDef] = []

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        # So that a run-time branch which ends without `return` is seen to give None.
        if not self._always_leaves(node.body):
            node.body.append(_at(node.body[-1], ast.Return(None)))
        self._functions.append(node)
        self.generic_visit(node)
        return self._functions.pop()

    def _always_leaves(self, block: list[ast.stmt]) -> bool:
        last = block[-1] if block else None
        if isinstance(last, ast.If):
            return self._always_leaves(last.body) and self._always_leaves(last.orelse)
        if isinstance(last, ast.With):
            return self._always_leaves(last.body)
        if isinstance(last, ast.Try):
            blocks = [last.orelse or last.body, *(handler.body for handler in last.handlers)]
            return all(map(self._always_leaves, blocks))
        if isinstance(last, ast.While) and self._is_bounded:
            return False
        if isinstance(last, ast.While | ast.For):
            is_endless = isinstance(last, ast.While) and getattr(last.test, "value", 0) is True
            has_break = ast.Break in map(type, ast.walk(last))
            return not has_break and (is_endless or self._always_leaves(last.orelse))
        return isinstance(last, ast.Return | ast.Raise)

    def _truth(self, test: ast.expr) -> ast.expr:
        """Where only truth matters, `and` and `or` may join values of any kinds."""
        if isinstance(test, ast.BoolOp):
            test.values = [_call(x, "truth", self._truth(x)) for x in test.values]
        return test

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        node.test = _call(node, "Written", self._truth(node.test))
        return node

    def visit_While(self, node: Any) -> Any:
        self.generic_visit(node)
        node.test = self._truth(node.test)
        return node

    visit_IfExp = visit_While

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = self._truth(node.operand)
        return node

    def visit_For(self, node: ast.For) -> Any:
        targets = {x.id for x in ast.walk(node.target) if isinstance(x, ast.Name)}
        reads = (x for x in ast.walk(self._functions[-1]) if isinstance(x, ast.Name))
        is_read = any(x.id in targets and isinstance(x.ctx, ast.Load) for x in reads)
        self.generic_visit(node)
        node.iter = self._iterable(node.iter, is_read)
        return node

    def _iterable(self, node: ast.expr, is_read: bool) -> ast.expr:
        if not isinstance(node, ast.Call):
            return node
        if getattr(node.func, "id", None) not in ("range", "enumerate", "zip", "reversed"):
            return node
        arguments = [self._iterable(x, is_read=True) for x in node.args]
        call = _call(node, "iterable", is_read, node.func, *arguments)
        call.keywords = node.keywords
        return call

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, (op, *later_ops), (right, *later) = node.left, node.ops, node.comparators
        if later:  # malt would evaluate the middle of `a < f() < b` twice.
            a, b = (f"operand_{len(later)}_{i}_" for i in range(2))
            chain: Any = ast.parse(f"(lambda {a}, {b}: {a} < {b} and {b} < 0)()").body[0]
            first, rest = chain.value.func.body.values
            for part in ast.walk(chain):
                ast.copy_location(part, node)
            first.ops, rest.ops, rest.comparators = [op], later_ops, later
            chain.value.args = [left, right]
            return self.visit(chain.value)
        self.generic_visit(node)
        if isinstance(op, ast.In | ast.NotIn):
            found = _call(node, "contains", node.left, *node.comparators)
            return found if isinstance(op, ast.In) else _at(node, ast.UnaryOp(ast.Not(), found))
        name = _COMPARISONS.get(type(op).__name__)
        return _call(node, "compare", name, node.left, *node.comparators) if name else node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if getattr(node.func, "id", None) in ("len", "min", "max") and not node.keywords:
            return _call(node, "built_in", node.func, *node.args)
        parameters = self._functions[-1].args.posonlyargs + self._functions[-1].args.args
        if getattr(node.func, "id", None) == "super" and not node.args and parameters:
            # A branch becomes a function of its own, where `super()` would not find `self`.
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", parameters[0].arg)]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        # An annotated name cannot be declared `nonlocal`.
        if node.value is None:
            return _at(node, ast.Pass())
        return self.visit(_at(node, ast.Assign([node.target], node.value)))

    def visit_Assign(self, node: ast.stmt) -> Any:
        """Check for side effects after each statement, so that an error can name its line."""
        stored = [x for x in ast.walk(node) if isinstance(getattr(x, "ctx", None), ast.Store)]
        outer = {getattr(x, "id", None) for x in stored} & self._outer_names()
        before = [_statement(node, "refuse", f"assigns to the outer name `{x}`") for x in outer]
        return [*before, self.generic_visit(node), _statement(node, "check")]

    visit_Delete = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.visit_Assign(node)
        old = _at(node, ast.Name(node.target.id, ast.Load()))
        new = _call(node, "augmented", _OPERATORS[type(node.op).__name__], old, node.value)
        return self.visit(_at(node, ast.Assign([node.target], new)))

    def visit_Expr(self, node: ast.Expr) -> Any:
        return node if isinstance(node.value, ast.Constant) else self.visit_Assign(node)

    def _outer_names(self) -> set[str]:
        names, pending = set(), list[ast.AST](self._functions[-1].body)
        while pending:
            if isinstance(node := pending.pop(), ast.Global | ast.Nonlocal):
                names.update(node.names)
            elif not isinstance(node, ast.FunctionDef):
                pending += ast.iter_child_nodes(node)
        return names

    def visit_Raise(self, node: ast.Raise) -> Any:
        return [_statement(node, "refuse", "has a `raise`"), self.generic_visit(node)]

    def visit_Assert(self, node: ast.Assert) -> Any:
        self.generic_visit(node)
        node.test = _call(node, "asserted", self._truth(node.test))
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, _statement(node, "handling"))
        return node
