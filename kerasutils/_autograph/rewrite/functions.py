"""Rewriting one function: its names, and its simple statements."""

import ast
import copy
import itertools
from typing import Any

from kerasutils._autograph.rewrite import flow, names
from kerasutils._autograph.rewrite.expressions import Expressions, Reads, operator_of
from kerasutils._autograph.rewrite.flow import LOOPS, Chain, Flow, replaced_by, restructure
from kerasutils._autograph.rewrite.nodes import (
    BLOCK,
    RESULT,
    RETURNED,
    BlockInfo,
    Statement,
    as_node,
    assign,
    at,
    at_start,
    call,
    called,
    definition,
    load,
    mangled,
    parameters,
    runtime,
    span_of,
    thunk,
)
from kerasutils._autograph.rewrite.source import first_line

_MAY_CHANGE_OBJECTS = (ast.Call, ast.Subscript, ast.Attribute, ast.AugAssign, ast.Starred)


class SourceInfo:
    """What is noted while a function and those inside it are rewritten."""

    def __init__(self) -> None:
        self.sites: list[BlockInfo] = []
        self.statements: list[Statement] = []
        self.numbers = itertools.count()


class FunctionRewriter:
    """The part of the rewriting that needs no blocks. `statements.Rewriter` adds the rest.

    Args:
        function: Its syntax tree, which is changed in place.
        owner: The class that it is written in, or "".
        outer: The names of enclosing functions whose reading is checked.
    """

    def __init__(self, function: Any, owner: str, outer: set[str], notes: SourceInfo) -> None:
        self.function, self.owner, self.notes = function, owner, notes
        if not isinstance(function.body[-1], ast.Return):
            function.body.append(at_start(function, ast.Return(None)))
        restructure(function)
        self.flow, nodes = Flow(function), list(names.in_scope(*function.body))
        self._globals = names.declared(ast.Global, function.body)
        self._nonlocals = names.declared(ast.Nonlocal, function.body)
        # Only what a block binds can become unusable, or needs binding here to be this function's.
        compound = [
            x for x in nodes if isinstance(x, (ast.If, Chain, *LOOPS)) and x in self.flow.changes
        ]
        later = [x for x in nodes if isinstance(x, ast.NamedExpr | ast.AnnAssign)]
        self._in_blocks = self.flow.changes_in(compound) | (names.bound(*later) & self.flow.own)
        may_jump = (x for x in function.body if self.flow.jumps[x] and type(x) is not ast.Return)
        if any(may_jump):  # What follows it is a block too.
            self._in_blocks = self.flow.changes_in(function.body)
        self.checked = (outer - self.flow.own) | self._in_blocks
        first = next(iter(names.parameters_of(function)), None)
        self.expressions = Expressions(
            self.checked, self.flow.own | self._nonlocals, first, self.flow.private
        )
        self.assignments = Assignments(self.expressions, owner)
        self.flags: set[str] = set()
        self.bounds = {x: self.new_name("bound") for x in nodes if isinstance(x, ast.While)}
        self._deciding: dict[ast.expr, list[str]] = {}
        for loop, name in self.bounds.items():
            for expression in flow.deciding(loop):
                self._deciding.setdefault(expression, []).append(name)

    def finished(self, body: list[ast.stmt]) -> ast.FunctionDef:
        function = self.function
        unbound = sorted(self._in_blocks - set(names.parameters_of(function)))
        start: list[Any] = self._declarations(set())
        start += [assign(name, runtime("UNBOUND")) for name in unbound]
        if RETURNED in self.flags:
            start += [assign(RETURNED, False), assign(RESULT, runtime("UNUSED"))]
            body.append(at_start(function, ast.Return(call("read", load(RESULT), RESULT))))
        has_docstring = ast.get_docstring(function) is not None
        body[has_docstring:has_docstring] = [at_start(function, x) for x in start]
        function.body = body
        return function

    def new_name(self, kind: str) -> str:
        return f"ag_{kind}_{next(self.notes.numbers)}__"

    def _declarations(self, shared: set[str]) -> list[ast.stmt]:
        kinds = ((ast.Global, self._globals), (ast.Nonlocal, self._nonlocals | shared))
        return [kind(sorted(listed)) for kind, listed in kinds if listed]

    def block(self, place: ast.stmt, body: list[Any], binds: set[str], *takes: str) -> Any:
        """Make a function of `body`, which shares the names that it `binds` with this one."""
        shared = binds | (self.flow.own if self.flow.sees_all else set())
        # By keyword, since a frame whose first argument is a layer is taken for that layer's.
        arguments = parameters(*takes, by_keyword=True)
        name = f"{BLOCK}{next(self.notes.numbers)}__"
        return at_start(place, definition(name, arguments, self._declarations(shared) + body))

    def site(self, binds: set[str], live: Any, after_jumps: Any = (), **fields: Any) -> ast.expr:
        ours = {name for name in binds if name in self.flags}
        listed = [
            {mangled(n, self.owner) for n in (binds & set(x)) | ours} for x in (live, after_jumps)
        ]
        own = tuple(sorted(mangled(name, self.owner) for name in binds))
        site = BlockInfo(own, frozenset(listed[0]), live_after_jumps=frozenset(listed[1]), **fields)
        self.notes.sites.append(site)
        return ast.Subscript(runtime("sites"), ast.Constant(len(self.notes.sites) - 1), ast.Load())

    def note(self, node: Any, live: Any) -> None:
        """Note what may be read after the statement or the test `node`."""
        loads = (x for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is ast.Load)
        reads = tuple((mangled(x.id, self.owner), x.lineno, x.col_offset) for x in loads)
        live = frozenset(mangled(name, self.owner) for name in live) if self.owner else live
        self.notes.statements.append(
            Statement(first_line(self.function), *span_of(node), live, reads)
        )

    def decided(self, node: ast.expr, rewrite: Any, is_test: bool = False) -> ast.expr:
        """Rewrite an expression, and have the loops that it may end told if a tensor decides it."""
        if isinstance(node, ast.Tuple) and not self._deciding.keys().isdisjoint(node.elts):
            return at(node, as_node([self.decided(part, rewrite) for part in node.elts]))
        bounds = self._deciding.get(node) if self.expressions.may_wait(node) else None
        is_simple = isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not is_test)
        new = rewrite(node)
        if not bounds or is_simple:
            return new
        new = call("as_bool", new) if is_test else new
        return at(node, call("deciding", list(map(load, bounds)), thunk(new)))

    def simple(self, node: Any) -> list[ast.stmt]:
        """Rewrite a statement that holds no other and is no jump."""
        self.note(node, live := self.flow.live_after[node] - replaced_by(node))
        self.assignments.private = self.flow.private & live
        may_change = any(isinstance(x, _MAY_CHANGE_OBJECTS) for x in ast.walk(node))
        may_change |= not names.bound(node) <= self.flow.own
        check = [ast.Expr(call("check_objects"))] * may_change
        return [at(node, new) for new in (*self._simple(node), *check)]

    def _simple(self, node: Any) -> list[Any]:
        expressions = self.expressions
        if isinstance(node, ast.Global | ast.Nonlocal):
            return []
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            if node.value is None:
                return []
            value = self.decided(node.value, expressions.visit)
            if isinstance(node, ast.AugAssign):
                return self.assignments.augmented(node, value)
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            return self.assignments.plain([*targets], value)
        if isinstance(node, ast.Delete):
            return [new for target in node.targets for new in self._delete(target)]
        if isinstance(node, ast.Raise):
            node.exc = node.exc and call("raised", expressions.message(node.exc))
            node.cause = node.cause and expressions.visit(node.cause)
            return [node]
        if isinstance(node, ast.Assert):
            return [self._assert(node)]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return [ast.Expr(expressions.visit_Call(node.value, "call_for_effect"))]
        return [expressions.visit(node) if isinstance(node, ast.Expr) else node]

    def _delete(self, target: Any) -> list[ast.stmt]:
        if isinstance(target, ast.Tuple | ast.List):
            return [new for part in target.elts for new in self._delete(part)]
        if isinstance(target, ast.Name) and target.id in self._in_blocks:
            was_bound = ast.Expr(call("read", load(target.id), target.id))
            return [was_bound, assign(target.id, runtime("UNBOUND"))]
        return [ast.Delete([self.expressions.visit(target)])]

    def _assert(self, node: ast.Assert) -> ast.stmt:
        may_wait = not node.msg or self.expressions.may_wait(node.msg)
        message = [self.expressions.message(node.msg)] if node.msg else []
        error = ast.Call(runtime("AssertionError"), message, [])
        later = copy.deepcopy(error) if may_wait else ast.Call(runtime("AssertionError"), [], [])
        fails = call("assertion_fails", self.expressions.truth(node.test), thunk(later))
        test = ast.BoolOp(ast.And(), [load("__debug__"), fails])
        return ast.If(test, [ast.Raise(call("raised", error), None)], [])

    def nested(self, node: Any) -> ast.stmt:
        """Rewrite a `def` or a class. Classes, generators and skipped functions stay as written."""
        is_skipped = any(ast.unparse(x).endswith("autograph.skip") for x in node.decorator_list)
        if isinstance(node, ast.ClassDef) or names.is_generator(node) or is_skipped:
            return Reads(self.checked).visit(node)
        type(self)(node, self.owner, self.checked, self.notes).rewritten()
        node.args = self.expressions.visit(node.args)
        wrap = at((node.decorator_list or [node])[-1], runtime("nested"))
        node.decorator_list = [*map(self.expressions.visit, node.decorator_list), wrap]
        return node

    def rewritten(self) -> ast.FunctionDef:
        raise NotImplementedError


_OPERAND = "ag_operand__"


class Assignments:
    def __init__(self, expressions: Expressions, owner: str) -> None:
        self._expressions, self._owner = expressions, owner
        self.private: set[str] = set()  # The private names that are read after this statement.

    def plain(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        """Assign a value that has been rewritten already."""
        visit = self._expressions.visit
        if not any(map(_has_item, targets)):
            return [ast.Assign(list(map(visit, targets)), value)]
        if len(targets) == 1 and isinstance(targets[0], ast.Subscript):
            return [self._store(targets[0], value, None, [])]
        # The values are unpacked first, and then assigned one by one, in Python's order.
        parts: dict[str, ast.expr] = {}
        numbers = itertools.count()

        def unpacked(target: ast.expr) -> ast.expr:
            if isinstance(target, ast.Tuple | ast.List):
                return ast.Tuple(list(map(unpacked, target.elts)), ast.Store())
            if isinstance(target, ast.Starred):
                return ast.Starred(unpacked(target.value), ast.Store())
            parts[name := f"ag_part_{next(numbers)}__"] = target
            return ast.Name(name, ast.Store())

        statements: list[ast.stmt] = [ast.Assign(list(map(unpacked, targets)), value)]
        for position, (name, target) in enumerate(parts.items()):
            if isinstance(target, ast.Subscript):
                waiting = list(map(load, list(parts)[position + 1 :]))
                statements.append(self._store(target, load(name), None, waiting))
            else:
                statements.append(ast.Assign([visit(target)], load(name)))
        return statements

    def augmented(self, node: ast.AugAssign, value: ast.expr) -> list[ast.stmt]:
        target, visit = node.target, self._expressions.visit

        def combined(old: ast.expr) -> ast.expr:
            return called(call("augmented", *operator_of(node), old, value))

        if isinstance(target, ast.Subscript):
            return [self._store(target, thunk(value), operator_of(node), [])]
        if isinstance(target, ast.Name):
            name = ast.copy_location(load(target.id), target)
            return [ast.Assign([target], combined(visit(name)))]
        old, new = (
            ast.Attribute(load(_OPERAND), target.attr, c) for c in (ast.Load(), ast.Store())
        )
        owner = call("changing", visit(target.value), target.attr)
        return [assign(_OPERAND, owner), ast.Assign([new], combined(old))]

    def _store(self, target: Any, value: ast.expr, operator: Any, waiting: list) -> ast.stmt:
        visit, indices = self._expressions.visit, list[ast.expr]()
        while isinstance(target, ast.Subscript):
            indices.insert(0, target.slice)
            target = target.value
        text, holder = ast.unparse(target), list[Any]()
        if isinstance(target, ast.Name):
            holder = [self._expressions.operand(target), thunk(load(target.id))]
        elif isinstance(target, ast.Attribute):
            holder = [visit(target.value), mangled(target.attr, self._owner)]
        place = [text, *(holder or [visit(target), None]), list(map(visit, indices))]
        place.append(getattr(target, "id", None) in self.private)
        if operator:
            return ast.Expr(called(call("store_augmented", *place, value, *operator)))
        return ast.Expr(called(call("store", value, *place, waiting)))


def _has_item(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return any(map(_has_item, target.elts))
    return (
        _has_item(target.value)
        if isinstance(target, ast.Starred)
        else type(target) is ast.Subscript
    )
