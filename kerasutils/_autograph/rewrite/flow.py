"""What is known of each statement before it runs: how it may leave, and what is read after it."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kerasutils._autograph.rewrite import syntax
from kerasutils._autograph.rewrite.syntax import JUMPS, LOOPS, RESULT, SCOPES, TRIES, bound, reads

Names = frozenset[str]
# The most conditionals that a flat piece of source may nest. Each level takes some thirty frames.
MAX_NESTING = 8
_NONE: Names = frozenset()
_READ_BY_TEXT = {("locals", 0), ("vars", 0), ("eval", 1), ("exec", 1)}  # And how many arguments.
_RUN_LATER = (*SCOPES, ast.GeneratorExp, getattr(ast, "TypeAlias", ast.Lambda))


class Chain(ast.stmt):
    """A long `if ... elif ...`, as one statement. The guard of each case is its test."""

    _fields = ("cases", "orelse")
    cases: list[Any]
    orelse: list[ast.stmt]


def blocks_of(node: Any) -> Iterator[list[ast.stmt]]:
    """Give the lists of statements in a compound statement, but not in a `def` or a class."""
    if not isinstance(node, SCOPES):
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            fields = ("body", "orelse", "finalbody")
            yield from (getattr(part, field) for field in fields if hasattr(part, field))


def _restructure(body: list[Any], may_chain: bool) -> None:
    """Make one conditional of `if c: return x` and what follows it, and one of a long chain."""
    pending = [body]
    while pending:
        block = pending.pop()
        block[:] = [_as_chain(node) or node for node in block] if may_chain else block
        may_fold = sum(map(_is_exit, block)) <= MAX_NESTING
        for position, node in enumerate(block):
            if may_fold and _is_exit(node):
                going_on = node.orelse if _always_jumps(node.body) else node.body
                going_on += block[position + 1 :]
                del block[position + 1 :]
            pending += blocks_of(node)


def _may_leave(node: Any) -> bool:
    if isinstance(node, LOOPS):
        return syntax.holds(ast.Return, node) or any(map(_may_leave, node.orelse))
    return isinstance(node, JUMPS) or any(_may_leave(x) for xs in blocks_of(node) for x in xs)


def _is_exit(node: Any) -> bool:
    return isinstance(node, ast.If) and _always_jumps(node.body) != _always_jumps(node.orelse)


def _as_chain(first: Any) -> Chain | None:
    cases, rest = [], [first]
    while len(rest) == 1 and isinstance(node := rest[0], ast.If) and not bound(node.test):
        cases.append(ast.match_case(ast.MatchSingleton(None), node.test, node.body))
        rest = node.orelse
    if len(cases) <= MAX_NESTING:
        return None
    chain = ast.copy_location(Chain.__new__(Chain), first)
    chain.cases, chain.orelse = cases, rest
    return chain


def _always_jumps(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, JUMPS)


class Exits(NamedTuple):
    """The names that are read after each way of leaving a statement."""

    by_jump: dict[type, Names]
    by_error: Names = _NONE

    def after(self, jumps: set[type]) -> Names:
        return _NONE.union(*(self.by_jump[kind] for kind in jumps))


class Flow:
    """The facts about the statements of one function, whose tree it first restructures.

    A name is "live" where some path may still read it before binding it again.
    """

    def __init__(self, function: Any) -> None:
        nodes = list(syntax.in_scope(*function.body))
        # A jump out of `finally` drops an error, which no flag can. There, all jumps stay Python's.
        final = (x for node in nodes for x in getattr(node, "finalbody", ()))
        self.keeps_jumps = any(map(_may_leave, final))
        _restructure(function.body, may_chain=not self.keeps_jumps)
        self.own = syntax.own_names(function)
        calls = ((getattr(x.func, "id", ""), len(x.args)) for x in nodes if type(x) is ast.Call)
        self.sees_all = not _READ_BY_TEXT.isdisjoint(calls)
        captured = reads(*(node for node in nodes if isinstance(node, _RUN_LATER)))
        self._always = frozenset(self.own if self.sees_all else captured)
        # The names whose items are assigned, and which no other function can read.
        self.private = (syntax.written(*function.body) & self.own) - self._always
        self.jumps: dict[ast.stmt, set[type]] = {}  # Those that leave the statement.
        self.changes: dict[ast.stmt, set[str]] = {}  # The function's own names that it may bind.
        self.live_after: dict[ast.stmt, Names] = {}
        self.live_after_head: dict[ast.stmt, Names] = {}  # Of an `if`, or of a loop at any step.
        self.exits: dict[ast.stmt, Exits] = {}
        for node in function.body:
            self._summarize(node)
        self._is_recording = True
        self._block(function.body, _NONE, Exits({ast.Return: _NONE}))

    def jumps_in(self, block: list[ast.stmt]) -> set[type]:
        return set().union(*(self.jumps[node] for node in block))

    def changes_in(self, block: Iterable[ast.stmt]) -> set[str]:
        return set().union(*(self.changes[node] for node in block))

    def _summarize(self, node: Any) -> None:
        inner = [statement for block in blocks_of(node) for statement in block]
        for statement in inner:
            self._summarize(statement)
        heads = _heads(node) if inner else [node]
        changes = bound(*heads) | syntax.written(*heads)
        changes |= {handler.name for handler in getattr(node, "handlers", ())}
        self.changes[node] = (changes & self.own) | self.changes_in(inner)
        jumps = {type(node)} if isinstance(node, JUMPS) else self.jumps_in(inner)
        if isinstance(node, LOOPS):
            jumps = (jumps & {ast.Return}) | self.jumps_in(node.orelse)
        self.jumps[node] = jumps

    def _block(self, block: list[ast.stmt], live: Names, exits: Exits) -> Names:
        for node in reversed(block):
            live |= exits.by_error | self._always
            if self._is_recording:
                self.live_after[node], self.exits[node] = live, exits
            live = self._statement(node, live, exits)
        return live | exits.by_error

    def _statement(self, node: Any, live: Names, exits: Exits) -> Names:
        """Give what is live before `node`, from what is live after it."""
        if isinstance(node, JUMPS):
            return exits.by_jump[type(node)] | reads(node)
        if isinstance(node, LOOPS):
            return self._loop(node, live, exits)
        if isinstance(node, TRIES):
            return self._try(node, live, exits)
        if isinstance(node, ast.With):  # It may swallow an error.
            inside = self._block(node.body, live, exits._replace(by_error=exits.by_error | live))
            return inside | reads(*node.items)
        if isinstance(node, ast.If | ast.Match | Chain):
            paths = [self._block(block, live, exits) for block in blocks_of(node)]
            inside = _NONE.union(*paths, live if isinstance(node, ast.Match) else ())
            if self._is_recording:
                later_tests = reads(*_heads(node)) if isinstance(node, Chain) else ()
                self.live_after_head[node] = inside.union(self._always, later_tests)
            return inside | reads(*_heads(node))
        if isinstance(node, ast.Raise):
            return frozenset(reads(node))
        return (live - replaced_by(node)) | reads(node)

    def _loop(self, node: Any, live: Names, exits: Exits) -> Names:
        def before_step(head: Names) -> Names:
            by_jump = exits.by_jump | {ast.Break: live, ast.Continue: head}
            inside = self._block(node.body, head, exits._replace(by_jump=by_jump))
            if isinstance(node, ast.While):
                return inside | reads(node.test)
            return (inside - bound(node.target)) | reads(node.target)

        head = self._block(node.orelse, live, exits) | self._always
        # One pass finds what a step reads before it binds. A second one notes that inside it.
        was_recording, self._is_recording = self._is_recording, False
        head |= before_step(head)
        self._is_recording = was_recording
        if was_recording:
            self.live_after_head[node] = before_step(head) | head
        return head | reads(getattr(node, "iter", None))

    def _try(self, node: Any, live: Names, exits: Exits) -> Names:
        if node.finalbody:
            final = frozenset(reads(*node.finalbody)) | self._always
            on_any_exit = live.union([RESULT], *exits.by_jump.values())
            self._block(node.finalbody, on_any_exit, exits)
            by_jump = {kind: after | final for kind, after in exits.by_jump.items()}
            live, exits = live | final, Exits(by_jump, exits.by_error | final)
        handled = exits.by_error.union(
            *(self._block(h.body, live, exits) | reads(h.type) for h in node.handlers)
        )
        live = self._block(node.orelse, live, exits)
        return self._block(node.body, live, exits._replace(by_error=handled))


def replaced_by(node: ast.stmt) -> set[str]:
    """Give the names that a simple statement is sure to bind."""
    if isinstance(node, ast.Assign):
        return bound(*node.targets)
    if isinstance(node, ast.AnnAssign) and node.value:
        return bound(node.target)
    return {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else set()


def _heads(node: Any) -> list[ast.AST]:
    """Give the parts of a compound statement that are no statements."""
    parts = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
    inner = (ast.stmt, ast.ExceptHandler, ast.match_case)
    return [x for part in parts for x in ast.iter_child_nodes(part) if not isinstance(x, inner)]


_SIZES = {"len", "shape", "dim_size", "shape_list", "ndim"}
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


def deciding(loop: ast.While) -> set[ast.expr]:
    """Give its test, the tests around its exits, and whatever the loop assigns to their names."""
    found, wanted = {loop.test}, _values_read(loop.test)
    pending = list(_statements(loop.body, (), is_own_loop=True))
    while chosen := [x for x in pending if x[0] is None or not wanted.isdisjoint(x[0])]:
        pending = [x for x in pending if x not in chosen]
        for expression in {e for _, expressions in chosen for e in expressions} - found:
            found.add(expression)
            wanted |= _values_read(expression)
    return found


def _statements(block: list[Any], tests: tuple, is_own_loop: bool) -> Iterator[tuple[Any, tuple]]:
    """Give the names that each assignment binds, or None for an exit, and what it depends on."""
    for node in block:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and is_own_loop):
            yield None, tests
        elif isinstance(node, _ASSIGNMENTS) and node.value:
            yield from ((bound(to), (*tests, value)) for to, value in _parts(node))
        test = getattr(node, "test", getattr(node, "iter", None))
        heads = _heads(node) if isinstance(node, Chain) else [test] if test else []
        for inner in blocks_of(node):
            is_in_another = isinstance(node, LOOPS) and inner is node.body
            yield from _statements(inner, (*tests, *heads), is_own_loop and not is_in_another)


def _parts(node: Any) -> list[tuple[ast.AST, ast.expr]]:
    """Take `a, b = c, d` as two assignments."""
    target, *others = getattr(node, "targets", None) or [node.target]
    sides = [getattr(side, "elts", ()) for side in (target, node.value)]
    is_paired = isinstance(node.value, ast.Tuple) and len(sides[0]) == len(sides[1]) and not others
    if is_paired and ast.Starred not in map(type, (*sides[0], *sides[1])):
        return list(zip(*sides, strict=True))
    return [(node, node.value)]


def _values_read(expression: ast.expr) -> set[str]:
    """Give the names that are read for more than a size."""
    found, pending = set(), list[Any]([expression])
    while pending:
        node = pending.pop()
        named = node.func if isinstance(node, ast.Call) else node
        is_size = getattr(named, "attr", getattr(named, "id", None)) in _SIZES
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif not is_size:
            pending += ast.iter_child_nodes(node)
    return found
