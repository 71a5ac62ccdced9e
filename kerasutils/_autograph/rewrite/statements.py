"""Rewriting the statements of a function.

    for block in blocks:                def step(*, item):
        x = block(x)                        block = item; x = block(x)
        if is_sure(x):                      def then(): ended = True
            break                           choose(is_sure(x), then, nothing, site)()
                                        for_loop(blocks, ..., step, site, lambda: ended)

A block shares its function's names by `nonlocal`. A jump sets flags, and what follows a statement
that may jump runs `unless` its flag is set.
"""

import ast
import copy
import itertools
import types
from typing import Any, NamedTuple

from kerasutils._autograph.rewrite import flow, source, syntax
from kerasutils._autograph.rewrite.expressions import Expressions, Reads, operator_of
from kerasutils._autograph.rewrite.flow import Chain, blocks_of
from kerasutils._autograph.rewrite.syntax import (
    RESULT,
    RETURNED,
    assign,
    at,
    at_start,
    call,
    deferred,
    load,
    mangled,
    runtime,
    thunk,
)

_ITEM, _OPERAND = "ag_item__", "ag_operand__"
_LABELS = ("the `if` branch", "the `else` branch")
_MAY_CHANGE_OBJECTS = (ast.Call, ast.Subscript, ast.Attribute, ast.AugAssign, ast.Starred)


class Site(NamedTuple):
    """One conditional or loop."""

    names: tuple[str, ...] = ()  # Those that it may bind, with its flags.
    live: frozenset[str] = frozenset()  # Those that may be read after it, or by its next step.
    live_after_jumps: frozenset[str] = frozenset()
    flag: str | None = None  # What is true once a jump has left it.
    labels: tuple[str, ...] = ()  # What listeners call its branches.
    is_item_read: bool = True  # Of a `for`.
    has_else: bool = False  # Of a loop.
    holds_while: bool = False
    must_return: bool = False  # Of a `while True` with no `break`.


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one, for telling who else holds a tensor."""

    function: int  # The first line of the function that it is in.
    first: tuple[int, int]  # A line and a column.
    last: tuple[int, int]
    live: frozenset[str]  # The names whose present values may be read after it.
    reads: tuple[tuple[str, int, int], ...]  # Each name that it reads, with its line and column.


class Conversion:
    """The converted code of a function, and the notes on its source that the runtime needs."""

    def __init__(self, old: types.CodeType, found: source.Source) -> None:
        self.sites: list[Site] = []
        self.statements: list[Statement] = []
        self.numbers = itertools.count()  # For new names.
        _Rewriter(found.function, found.owner, set(), self).rewrite()
        self.code, self.function_ids = source.compile_in_place_of(old, found)


class _Flags(NamedTuple):
    """The flags at one place in a function."""

    set_by: dict[type, set[str]]  # By each kind of jump.
    left: str  # The one that every jump sets.


class _Rewriter:
    """Rewrites one function.

    Args:
        function: Its syntax tree, which is changed in place.
        owner: The class that it is written in, or "".
        outer: The names of enclosing functions whose reading is checked.
    """

    def __init__(self, function: Any, owner: str, outer: set[str], notes: Conversion) -> None:
        self._function, self._owner, self._notes = function, owner, notes
        if not isinstance((body := function.body)[-1], ast.Return):
            body.append(at_start(function, ast.Return(None)))
        self._flow = facts = flow.Flow(function)
        self._globals = syntax.declared(ast.Global, body)
        self._nonlocals = syntax.declared(ast.Nonlocal, body)
        # Only what a block binds can become unusable, or needs binding here to be this function's.
        nodes = list(syntax.in_scope(*body))
        in_blocks = [x for x in nodes if isinstance(x, (ast.If, Chain, *syntax.LOOPS))]
        if any(facts.jumps[x] and type(x) is not ast.Return for x in body):
            in_blocks = body  # What follows a jump is a block too.
        later = syntax.bound(*(x for x in nodes if isinstance(x, ast.NamedExpr | ast.AnnAssign)))
        self._in_blocks = facts.changes_in(in_blocks) | (later & facts.own)
        self._checked = (outer - facts.own) | self._in_blocks
        cells = facts.own | self._nonlocals
        self._expressions = Expressions(function, self._checked, cells, facts.private)
        self._visit = self._expressions.visit
        self._flags: set[str] = set()
        self._limits = {x: self._new_name("limit") for x in nodes if isinstance(x, ast.While)}
        self._deciding: dict[ast.expr, list[str]] = {}
        for loop, name in self._limits.items():
            for expression in flow.deciding(loop):
                self._deciding.setdefault(expression, []).append(name)

    def rewrite(self) -> None:
        function, flags = self._function, _Flags({ast.Return: {RETURNED}}, RETURNED)
        has_docstring = ast.get_docstring(function) is not None
        body = self._statements(function.body, flags, is_whole=True)
        start = self._declarations(set())
        for name in sorted(self._in_blocks - set(syntax.parameters_of(function))):
            start.append(assign(name, runtime("values.UNBOUND")))
        if RETURNED in self._flags:
            start += [assign(RETURNED, False), assign(RESULT, runtime("values.UNUSED"))]
            body.append(at_start(function, ast.Return(call("values.read", load(RESULT)))))
        body[has_docstring:has_docstring] = [at_start(function, x) for x in start]
        function.body = body

    def _new_name(self, kind: str) -> str:
        return f"ag_{kind}_{next(self._notes.numbers)}__"

    def _declarations(self, shared: set[str]) -> list[Any]:
        kinds = ((ast.Global, self._globals), (ast.Nonlocal, self._nonlocals | shared))
        return [kind(sorted(listed)) for kind, listed in kinds if listed]

    def _block(self, place: ast.stmt, body: list[Any], binds: set[str], takes: str = "") -> Any:
        """Make a function of `body`, which shares the names that it `binds` with this one."""
        body = self._declarations(binds | self._flow.own if self._flow.sees_all else binds) + body
        return at_start(place, syntax.definition(self._new_name("block"), takes, body))

    def _as_block(self, place: ast.stmt, block: list[Any], flags: _Flags) -> Any:
        return self._block(place, self._statements(block, flags), self._binds(block, flags))

    def _binds(self, block: list[ast.stmt], flags: _Flags) -> set[str]:
        """Give the names that `block` may bind, with the flags that its jumps set."""
        jumps = self._flow.jumps_in(block)
        ours = set().union(*(flags.set_by[kind] for kind in jumps))
        ours |= {RESULT} if ast.Return in jumps else set()
        self._flags |= ours
        return self._flow.changes_in(block) | ours

    def _site(self, binds: set[str], live: Any, after_jumps: Any, **fields: Any) -> ast.expr:
        names, live, after_jumps = (
            frozenset(mangled(x, self._owner) for x in binds if x in kept or x in self._flags)
            for kept in (binds, live, after_jumps)
        )
        (sites := self._notes.sites).append(Site(tuple(sorted(names)), live, after_jumps, **fields))
        return ast.Subscript(runtime("conversion.sites"), ast.Constant(len(sites) - 1), ast.Load())

    def _site_of(self, nodes: list[Any], binds: set[str], flags: _Flags, labels: Any = ()) -> Any:
        jumps, last = self._flow.jumps_in(nodes), nodes[-1]
        after_jumps, flag = self._flow.exits[last].after(jumps), flags.left if jumps else None
        return self._site(binds, self._flow.live_after[last], after_jumps, flag=flag, labels=labels)

    def _note(self, node: Any, live: Any) -> None:
        """Note what may be read after the statement or the test `node`."""
        loads = (x for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is ast.Load)
        reads = tuple((mangled(x.id, self._owner), x.lineno, x.col_offset) for x in loads)
        live = frozenset(mangled(name, self._owner) for name in live) if self._owner else live
        span = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        function = source.first_line(self._function)
        self._notes.statements.append(Statement(function, *span, live, reads))

    def _decided(self, node: ast.expr, rewrite: Any, is_test: bool = False) -> ast.expr:
        """Rewrite an expression, and have the loops that it may end told if a tensor decides it."""
        if isinstance(node, ast.Tuple) and not self._deciding.keys().isdisjoint(node.elts):
            return at(node, syntax.as_node([self._decided(part, rewrite) for part in node.elts]))
        limits = self._deciding.get(node) if self._expressions.may_wait(node) else None
        is_simple = isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not is_test)
        new = rewrite(node)
        if not limits or is_simple:
            return new
        new = call("conditions.as_bool", new) if is_test else new
        return at(node, call("loops.deciding", list(map(load, limits)), thunk(new)))

    def _test(self, node: ast.expr, statement: ast.stmt) -> ast.expr:
        self._note(node, self._flow.live_after_head[statement])
        return self._decided(node, self._expressions.truth, is_test=True)

    # Jumps, and the statements that hold others.

    def _statements(self, block: list[Any], flags: _Flags, is_whole: bool = False) -> list[Any]:
        new: list[ast.stmt] = []
        for position, node in enumerate(block):
            if isinstance(node, syntax.JUMPS):
                return new + self._jump(node, flags, is_whole or self._flow.keeps_jumps)
            new += self._statement(node, flags)
            if self._sets_flags(node):
                return new + self._after_jump(block[position:], flags)
        return new

    def _statement(self, node: Any, flags: _Flags) -> list[Any]:
        if isinstance(node, syntax.SCOPES):
            return [self._nested(node)]
        if not any(blocks_of(node)):
            return self._simple(node)
        kinds = {ast.If: self._if, Chain: self._chain, ast.While: self._loop, ast.For: self._loop}
        is_kept = self._flow.keeps_jumps and syntax.holds(syntax.JUMPS, node)
        rewrite: Any = self._kept if is_kept else kinds.get(type(node), self._kept)
        return rewrite(node, flags)

    def _jump(self, node: Any, flags: _Flags, is_plain: bool) -> list[Any]:
        new: list[Any] = []
        if isinstance(node, ast.Return):
            self._note(node, self._flow.exits[node].by_jump[ast.Return])
            node.value = node.value and self._visit(node.value)
            new = [assign(RESULT, node.value), ast.Expr(call("side_effects.check_objects"))]
        if is_plain:
            return [node]
        self._binds([node], flags)
        new += [assign(flag, True) for flag in sorted(flags.set_by[type(node)])]
        return [at(node, statement) for statement in new]

    def _sets_flags(self, node: ast.stmt) -> bool:
        return bool(self._flow.jumps[node]) and not self._flow.keeps_jumps

    def _after_jump(self, block: list[Any], flags: _Flags) -> list[Any]:
        """Guard what follows `block[0]`, in a row of pieces, so that many jumps do not nest."""
        after_jumps = [i + 1 for i, node in enumerate(block[:-1]) if self._sets_flags(node)]
        new: list[Any] = []
        for start, end in itertools.pairwise([*after_jumps[:: flow.MAX_NESTING], len(block)]):
            new += self._unless([flags.left], block[:start], block[start:end], flags)
        return new

    def _unless(self, tested: list[str], before: list, rest: list[Any], flags: _Flags) -> list[Any]:
        """Run `rest`, which follows `before`, unless one of some flags is set."""
        block, binds = self._as_block(rest[0], rest, flags), self._binds(rest, flags)
        statements, node = [block], before[-1]
        for flag in tested:
            site = self._site_of([*before, *rest], binds := binds | {flag}, flags)
            guard = deferred("conditions.unless", thunk(load(flag)), load(block.name), site)
            last = at_start(node, ast.Expr(guard))
            statements.append(block := self._block(node, [last], binds))
        return [*statements[:-1], last]

    def _if(self, node: ast.If, flags: _Flags) -> list[Any]:
        labels = tuple(map(_label, (node.body, node.orelse), _LABELS))
        site = self._site_of([node], self._binds(node.body + node.orelse, flags), flags, labels)
        test = self._test(node.test, node)
        blocks = [self._as_block(node, arm, flags) for arm in (node.body, node.orelse) if arm]
        functions = [*(load(block.name) for block in blocks), runtime("conditions.nothing")][:2]
        choice = deferred("conditions.choose", test, *functions, site)
        return [*blocks, at_start(node, ast.Expr(choice))]

    def _chain(self, node: Chain, flags: _Flags) -> list[Any]:
        arms = [*(case.body for case in node.cases), node.orelse]
        guards = [case.guard for case in node.cases]
        names = [*(f"the branch at line {x.lineno}" for x in guards), _LABELS[1]]
        labels = tuple(map(_label, arms, names))
        site = self._site_of([node], self._binds([node], flags), flags, labels)
        tests = [at(x, thunk(call("conditions.as_bool", self._test(x, node)))) for x in guards]
        blocks = [self._as_block(arm[0] if arm else node, arm, flags) for arm in arms]
        choice = deferred("conditions.choose_among", tests, [load(x.name) for x in blocks], site)
        return [*blocks, at_start(node, ast.Expr(choice))]

    def _loop(self, node: Any, flags: _Flags) -> list[Any]:
        jumps, is_while = self._flow.jumps_in(node.body), isinstance(node, ast.While)
        ended = self._new_name("ended") if ast.Break in jumps else RETURNED
        left = self._new_name("left") if ast.Continue in jumps else ended
        cut = self._new_name("cut") if node.orelse else None  # Whether `max_steps` has ended it.
        set_by = {ast.Continue: {left}, ast.Break: {ended, left}}
        inner = _Flags(set_by | {ast.Return: flags.set_by[ast.Return] | {ended, left}}, left)
        own = {name for name in (ended, left, cut) if name and name != RETURNED}
        self._flags |= own

        head, live = node.test if is_while else node.target, self._flow.live_after_head[node]
        binds = (syntax.bound(head) | syntax.written(head)) & self._flow.own
        binds |= self._binds(node.body, inner)
        has_end, is_true = bool(jumps - {ast.Continue}), getattr(head, "value", None) is True
        after = self._flow.exits[node].after(jumps & {ast.Return}) | self._flow.live_after[node]
        read = live | after | syntax.reads(*node.body)
        site = self._site(
            binds,
            live,
            after,
            flag=ended if has_end else None,
            is_item_read=type(head) is not ast.Name or head.id in read,
            has_else=bool(node.orelse),
            holds_while=syntax.holds(ast.While, *node.body),
            must_return=is_true and jumps - {ast.Continue} == {ast.Return},
        )
        new: list[Any] = [assign(name, False) for name in sorted(own)]
        start: list[Any] = [assign(left, False)] if left != ended else []
        if is_while:
            test = self._block(node, [ast.Return(self._test(head, node))], set())
            new += [assign(self._limits[node], call("loops.StepLimit", runtime("max_steps"))), test]
            hook, arguments = "loops.while_loop", [load(test.name), load(self._limits[node])]
        else:
            self._note(node.iter, live | after)
            start += self._assign([head], load(_ITEM), set())
            items = self._decided(node.iter, self._expressions.iterable)
            hook, arguments = "loops.for_loop", [items, runtime("max_steps")]  # type: ignore[list-item]
        # By keyword, since a frame whose first argument is a layer is taken for that layer's.
        takes = "" if is_while else f"*, {_ITEM}"
        step = self._block(node, start + self._statements(node.body, inner), binds, takes)
        is_cut, has_ended = (thunk(load(x)) if x else None for x in (cut, has_end and ended))
        new += [step, ast.Expr(call(hook, *arguments, is_cut, load(step.name), site, has_ended))]
        orelse = self._unless([cut, *[ended] * has_end], [node], node.orelse, flags) if cut else []
        return [at_start(node, statement) for statement in new] + orelse

    def _kept(self, node: Any, flags: _Flags) -> list[Any]:
        """Rewrite what is inside a statement that itself stays Python's."""
        body_jumps = any(map(self._sets_flags, getattr(node, "body", ())))
        reset = self._binds(node.body, flags) & self._flags - {RESULT} if body_jumps else set()
        for block in filter(None, blocks_of(node)):
            if body_jumps and isinstance(node, syntax.TRIES) and block is node.orelse:
                block[:] = self._unless([flags.left], [node], block, flags)
            else:
                block[:] = self._statements(block, flags) or [ast.Pass()]
        for field in {"test", "iter", "subject"}.intersection(node._fields):
            subject = self._visit(getattr(node, field))
            setattr(node, field, call("conditions.static_subject", subject))
        for case in getattr(node, "cases", ()):
            case.guard = case.guard and self._visit(case.guard)
        for item in getattr(node, "items", ()):
            item.context_expr = call("context.managed", self._visit(item.context_expr))
            item.optional_vars = item.optional_vars and self._visit(item.optional_vars)
        kinds = []
        for handler in getattr(node, "handlers", ()):
            handler.type = handler.type and self._visit(handler.type)
            kinds.append(copy.deepcopy(handler.type) or runtime("builtins.BaseException"))
            # A jump that an error has interrupted, as from `finally`, no longer counts.
            start = [ast.Expr(call("context.handling")), *(assign(x, False) for x in sorted(reset))]
            handler.body[:0] = [at_start(handler, statement) for statement in start]
        if kinds:
            item = ast.withitem(call("context.trying", thunk(syntax.as_node(kinds))), None)
            node.body = [at_start(node, ast.With([item], node.body))]
        return [node]

    def _nested(self, node: Any) -> ast.stmt:
        """Rewrite a `def` or a class. Classes, generators and skipped functions stay as written."""
        is_skipped = any(ast.unparse(x).endswith("autograph.skip") for x in node.decorator_list)
        if isinstance(node, ast.ClassDef) or syntax.is_generator(node) or is_skipped:
            return Reads(self._checked).visit(node)
        _Rewriter(node, self._owner, self._checked, self._notes).rewrite()
        node.args = self._visit(node.args)
        wrap = at((node.decorator_list or [node])[-1], runtime("functions.nested"))
        node.decorator_list = [*map(self._visit, node.decorator_list), wrap]
        return node

    # Simple statements.

    def _simple(self, node: Any) -> list[ast.stmt]:
        self._note(node, live := self._flow.live_after[node] - flow.replaced_by(node))
        may_change = syntax.holds(_MAY_CHANGE_OBJECTS, node) or syntax.bound(node) - self._flow.own
        private, new = self._flow.private & live, [node]
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return []
            case ast.AugAssign():
                new = self._augment(node, self._decided(node.value, self._visit), private)
            case ast.Assign() | ast.AnnAssign():
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                new = self._assign(targets, self._decided(node.value, self._visit), private)  # type: ignore[arg-type]
            case ast.Delete():
                new = [x for target in node.targets for x in self._delete(target)]
            case ast.Raise():
                node.exc = node.exc and call("context.raised", self._expressions.message(node.exc))
                node.cause = node.cause and self._visit(node.cause)
            case ast.Assert():
                new = [self._assert(node)]
            case ast.Expr(value=ast.Call()):
                node.value = self._expressions.statement(node.value)
            case ast.Expr():
                node.value = self._visit(node.value)
        check = [ast.Expr(call("side_effects.check_objects"))] if may_change else []
        return [at(node, statement) for statement in (*new, *check)]

    def _delete(self, target: Any) -> list[ast.stmt]:
        if isinstance(target, ast.Tuple | ast.List):
            return [new for part in target.elts for new in self._delete(part)]
        if isinstance(target, ast.Name) and target.id in self._in_blocks:
            was_bound = ast.Expr(call("values.read", load(target.id), target.id))
            return [was_bound, assign(target.id, runtime("values.UNBOUND"))]
        return [ast.Delete([self._visit(target)])]

    def _assert(self, node: ast.Assert) -> ast.stmt:
        may_wait = not node.msg or self._expressions.may_wait(node.msg)
        message = [self._expressions.message(node.msg)] if node.msg else []
        later = thunk(call("builtins.AssertionError", *copy.deepcopy(message) * may_wait))
        fails = call("conditions.assertion_fails", self._expressions.truth(node.test), later)
        error = ast.Raise(call("context.raised", call("builtins.AssertionError", *message)), None)
        return ast.If(ast.BoolOp(ast.And(), [load("__debug__"), fails]), [error], [])

    def _assign(self, targets: list[Any], value: ast.expr, private: set[str]) -> list[ast.stmt]:
        """Assign a value that has been rewritten. `private` names are still read afterwards."""
        if [*map(type, targets)] == [ast.Tuple] and type(value) is not ast.Tuple:
            value = call("iterables.comprehended", value)
        if not syntax.assigned_items(*targets):
            return [ast.Assign(list(map(self._visit, targets)), value)]
        if len(targets) == 1 and isinstance(targets[0], ast.Subscript):
            return [ast.Expr(deferred("items.store", value, self._item(targets[0], private)))]
        # The values are unpacked first, and then assigned one by one, in Python's order.
        parts: dict[str, ast.expr] = {}

        def unpacked(target: ast.expr) -> ast.expr:
            if isinstance(target, ast.Tuple | ast.List):
                return ast.Tuple(list(map(unpacked, target.elts)), ast.Store())
            if isinstance(target, ast.Starred):
                return ast.Starred(unpacked(target.value), ast.Store())
            parts[name := f"ag_part_{len(parts)}__"] = target
            return ast.Name(name, ast.Store())

        new: list[ast.stmt] = [ast.Assign(list(map(unpacked, targets)), value)]
        for position, (name, target) in enumerate(parts.items()):
            if isinstance(target, ast.Subscript):
                item, waiting = self._item(target, private), map(load, list(parts)[position + 1 :])
                new.append(ast.Expr(deferred("items.store", load(name), item, *waiting)))
            else:
                new.append(ast.Assign([self._visit(target)], load(name)))
        return new

    def _augment(self, node: Any, value: ast.expr, private: set[str]) -> list[ast.stmt]:
        target, operator, new = node.target, operator_of(node.op), list[ast.stmt]()
        if isinstance(target, ast.Subscript):
            item = self._item(target, private)
            return [ast.Expr(deferred("items.store_augmented", operator, item, thunk(value)))]
        if isinstance(target, ast.Name):
            old = self._visit(at(target, load(target.id)))
        else:
            owner = call("items.changing", self._visit(target.value), target.attr)
            new, target.value = [assign(_OPERAND, owner)], load(_OPERAND)
            old = ast.Attribute(load(_OPERAND), target.attr, ast.Load())
        return [*new, ast.Assign([target], deferred("items.augmented", operator, old, value))]

    def _item(self, target: ast.Subscript, private: set[str]) -> ast.expr:
        """Spell the item `x[i][j]` that is assigned, with the name or attribute that holds `x`."""
        x, indices = syntax.split_item(target)
        text, is_private = ast.unparse(x), getattr(x, "id", None) in private
        holder: Any = None
        if isinstance(x, ast.Name):
            holder = thunk(load(x.id))
            x = self._expressions.operand(x)
        elif isinstance(x, ast.Attribute):
            holder, x = mangled(x.attr, self._owner), self._visit(x.value)
        else:
            x = self._visit(x)
        return call("items.located", text, x, holder, list(map(self._visit, indices)), is_private)


def _label(arm: list[ast.stmt], label: str) -> str:
    """No input is expected to take a branch that only raises, so listeners do not hear of it."""
    return "" if arm and isinstance(arm[-1], ast.Raise) else label
