"""Rewriting compound statements and jumps.

    for block in blocks:                def step(*, item):
        x = block(x)                        block = item; x = block(x)
        if is_sure(x):                      def then(): ended = True
            break                           choose(is_sure(x), then, nothing, site)()
                                        for_loop(blocks, step, site, lambda: ended)

A block shares its function's names by `nonlocal`. A jump sets flags, and what follows a statement
that may jump runs `unless` its flag is set.
"""

import ast
import copy
import itertools
import types
from typing import Any, NamedTuple

from kerasutils._autograph.rewrite import names, source
from kerasutils._autograph.rewrite.flow import LOOPS, MAX_NESTING, TRIES, Chain, blocks_of
from kerasutils._autograph.rewrite.functions import FunctionRewriter, SourceInfo
from kerasutils._autograph.rewrite.nodes import (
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
    load,
    runtime,
    thunk,
)

_ITEM = "ag_item__"
_LABELS = ("the `if` branch", "the `else` branch")


class _Flags(NamedTuple):
    """The flags at one place in a function."""

    set_by: dict[type, set[str]]  # By each kind of jump.
    left: str  # The one that every jump sets.
    is_in_block: bool = False


class Rewriter(FunctionRewriter):
    def rewritten(self) -> ast.FunctionDef:
        flags = _Flags({ast.Return: {RETURNED}}, RETURNED)
        return self.finished(self._statements(self.function.body, flags, is_whole=True))

    def _statements(self, block: list[Any], flags: _Flags, is_whole: bool = False) -> list[Any]:
        new: list[ast.stmt] = []
        for position, node in enumerate(block):
            is_plain = self.flow.jumps_from_finally or (is_whole and not flags.is_in_block)
            new += self._statement(node, flags, is_plain)
            if isinstance(node, names.JUMPS):
                break
            if self._sets_flags(node):
                return new + self._after_jump(block[position:], flags)
        return new

    def _after_jump(self, block: list[Any], flags: _Flags) -> list[Any]:
        """Guard what follows `block[0]`, in a row of pieces, so that many jumps do not nest."""
        jumps = [position for position, node in enumerate(block) if self._sets_flags(node)]
        edges = [position + 1 for position in jumps[::MAX_NESTING] if position + 1 < len(block)]
        pieces = itertools.pairwise([*edges, len(block)])
        return [
            x for a, b in pieces for x in self._unless([flags.left], block[:a], block[a:b], flags)
        ]

    def _sets_flags(self, node: ast.stmt) -> bool:
        # A jump out of `finally` drops an error, which no flag can. There, all jumps stay Python's.
        return bool(self.flow.jumps[node]) and not self.flow.jumps_from_finally

    def _binds(self, block: list[ast.stmt], flags: _Flags) -> set[str]:
        """Give the names that `block` may bind, with the flags that its jumps set."""
        jumps = self.flow.jumps_in(block)
        ours = set().union(*(flags.set_by[kind] for kind in jumps))
        ours |= {RESULT} if ast.Return in jumps else set()
        self.flags |= ours
        return self.flow.changes_in(block) | ours

    def _as_block(self, place: ast.stmt, block: list[Any], flags: _Flags) -> Any:
        body = self._statements(block, flags._replace(is_in_block=True))
        return self.block(place, body, self._binds(block, flags))

    def _site(self, nodes: list[ast.stmt], binds: set[str], flags: _Flags, **fields: Any) -> Any:
        jumps, last = self.flow.jumps_in(nodes), nodes[-1]
        after_jumps, flag = self.flow.exits[last].after(jumps), flags.left if jumps else None
        return self.site(binds, self.flow.live_after[last], after_jumps, flag=flag, **fields)

    def _unless(self, tested: list[str], before: list, rest: list[Any], flags: _Flags) -> list[Any]:
        """Run `rest`, which follows `before`, unless one of some flags is set."""
        block, binds = self._as_block(rest[0], rest, flags), self._binds(rest, flags)
        statements, node = [block], before[-1]
        for flag in tested:
            binds = binds | {flag}
            site = self._site([*before, *rest], binds, flags)
            guard = call("unless", thunk(load(flag)), load(block.name), site)
            last = at_start(node, ast.Expr(called(guard)))
            statements.append(block := self.block(node, [last], binds))
        return [*statements[:-1], last]

    def _statement(self, node: Any, flags: _Flags, is_plain: bool) -> list[Any]:
        if isinstance(node, names.JUMPS):
            return self._jump(node, flags, is_plain)
        if isinstance(node, names.SCOPES):
            return [self.nested(node)]
        if isinstance(node, Chain):
            return self._chain(node, flags)
        if isinstance(node, (ast.If, *LOOPS)):
            head = node.iter if isinstance(node, ast.For) else node.test
            self.note(head, self.flow.live_after_head[node])
            if not (self.flow.jumps_from_finally and _holds_jump(node)):
                return (
                    self._if(node, flags) if isinstance(node, ast.If) else self._loop(node, flags)
                )
        return self._kept(node, flags) if any(blocks_of(node)) else self.simple(node)

    def _jump(self, node: Any, flags: _Flags, is_plain: bool) -> list[Any]:
        new: list[Any] = []
        if isinstance(node, ast.Return):
            self.note(node, self.flow.exits[node].by_jump[ast.Return])
            node.value = node.value and self.expressions.visit(node.value)
            new = [assign(RESULT, node.value), ast.Expr(call("check_objects"))]
        if is_plain:
            return [node]
        self._binds([node], flags)
        new += [assign(flag, True) for flag in sorted(flags.set_by[type(node)])]
        return [at(node, statement) for statement in new]

    def _if(self, node: ast.If, flags: _Flags) -> list[Any]:
        arms = (node.body, node.orelse)
        labels = tuple(map(_label, arms, _LABELS))
        site = self._site([node], self._binds(node.body + node.orelse, flags), flags, labels=labels)
        test = self.decided(node.test, self.expressions.truth, is_test=True)
        then = self._as_block(node, node.body, flags)
        blocks = [then, node.orelse and self._as_block(node, node.orelse, flags)]
        functions = [load(block.name) if block else runtime("nothing") for block in blocks]
        choice = called(call("choose", test, *functions, site))
        return [*filter(None, blocks), at_start(node, ast.Expr(choice))]

    def _chain(self, node: Chain, flags: _Flags) -> list[Any]:
        arms, tests = [*(case.body for case in node.cases), node.orelse], []
        labels = [*(f"the branch at line {case.guard.lineno}" for case in node.cases), _LABELS[1]]
        binds = self._binds([statement for arm in arms for statement in arm], flags)
        site = self._site([node], binds, flags, labels=tuple(map(_label, arms, labels)))
        for case in node.cases:
            self.note(case.guard, self.flow.live_after_head[node])
            test = self.decided(case.guard, self.expressions.truth, is_test=True)
            tests.append(at(case.guard, thunk(at(case.guard, call("as_bool", test)))))
        blocks = [self._as_block(arm[0] if arm else node, arm, flags) for arm in arms]
        choice = called(call("choose_among", tests, [load(block.name) for block in blocks], site))
        return [*blocks, at_start(node, ast.Expr(choice))]

    def _loop(self, node: Any, flags: _Flags) -> list[Any]:
        jumps, is_while = self.flow.jumps_in(node.body), isinstance(node, ast.While)
        ended = self.new_name("ended") if ast.Break in jumps else RETURNED
        left = self.new_name("left") if ast.Continue in jumps else ended
        cut = self.new_name("cut") if node.orelse else None  # Whether `max_steps` has ended it.
        set_by = {ast.Continue: {left}, ast.Break: {ended, left}}
        inner = _Flags(set_by | {ast.Return: flags.set_by[ast.Return] | {ended, left}}, left, True)
        own = {name for name in (ended, left, cut) if name and name != RETURNED}
        self.flags |= own

        head = node.test if is_while else node.target
        binds = self._binds(node.body, inner) | (
            (names.bound(head) | names.written(head)) & self.flow.own
        )
        live, has_end = self.flow.live_after_head[node], bool(jumps - {ast.Continue})
        is_read = is_while or not names.bound(head).isdisjoint(live | names.reads(*node.body))
        must_return = is_while and getattr(head, "value", 0) is True and ast.Break not in jumps
        site = self.site(
            binds,
            live,
            self.flow.exits[node].after(jumps & {ast.Return}) | self.flow.live_after[node],
            flag=ended if has_end else None,
            is_item_read=is_read or not isinstance(head, ast.Name),
            must_return=must_return and has_end,
        )
        start: list[Any] = [assign(left, False)] if left != ended else []
        if is_while:
            returned = ast.Return(self.decided(head, self.expressions.truth, is_test=True))
            test = self.block(node, [returned], set())
            first = [assign(self.bounds[node], call("StepLimit", runtime("max_steps"))), test]
            arguments: list[Any] = [load(test.name), load(self.bounds[node])]
        else:
            start += self.assignments.plain([head], load(_ITEM))
            first, arguments = (
                [],
                [self.decided(node.iter, self.expressions.iterable), runtime("max_steps")],
            )
        body = start + self._statements(node.body, inner)
        step = self.block(node, body, binds, *[_ITEM] * (not is_while))
        getters = [thunk(load(name)) if name else None for name in (has_end and ended, cut)]
        run = call(
            "while_loop" if is_while else "for_loop", *arguments, load(step.name), site, *getters
        )
        new = [*(assign(name, False) for name in sorted(own)), *first, step, ast.Expr(run)]
        new = [at_start(node, statement) for statement in new]
        if cut:
            new += self._unless([cut, *[ended] * has_end], [node], node.orelse, flags)
        return new

    def _kept(self, node: Any, flags: _Flags) -> list[Any]:
        """Rewrite what is inside a statement that itself stays Python's."""
        visit, body_jumps = (
            self.expressions.visit,
            any(map(self._sets_flags, getattr(node, "body", ()))),
        )
        reset = self._binds(node.body, flags) & self.flags - {RESULT} if body_jumps else set()
        for block in blocks_of(node):
            if block and body_jumps and isinstance(node, TRIES) and block is node.orelse:
                block[:] = self._unless([flags.left], [node], block, flags)
            elif block:
                block[:] = self._statements(block, flags) or [ast.Pass()]
        for field in ("test", "iter", "subject"):
            if hasattr(node, field):
                setattr(node, field, call("static_subject", visit(getattr(node, field))))
        for case in getattr(node, "cases", ()):
            case.guard = case.guard and visit(case.guard)
        for item in getattr(node, "items", ()):
            item.context_expr = call("managed", visit(item.context_expr))
            item.optional_vars = item.optional_vars and visit(item.optional_vars)
        if getattr(node, "handlers", None):
            self._handlers(node, reset)
        return [node]

    def _handlers(self, node: Any, reset: set[str]) -> None:
        kinds = []
        for handler in node.handlers:
            handler.type = handler.type and self.expressions.visit(handler.type)
            kinds.append(copy.deepcopy(handler.type) or runtime("BaseException"))
            # A jump that an error has interrupted, as from `finally`, no longer counts.
            start = [ast.Expr(call("handling")), *(assign(flag, False) for flag in sorted(reset))]
            handler.body[:0] = [at_start(handler, statement) for statement in start]
        item = ast.withitem(call("Trying", thunk(as_node(kinds))), None)
        node.body = [at_start(node, ast.With([item], node.body))]


def _label(arm: list[ast.stmt], label: str) -> str:
    """No input is expected to take a branch that only raises, so listeners do not hear of it."""
    return "" if arm and isinstance(arm[-1], ast.Raise) else label


def _holds_jump(node: ast.stmt) -> bool:
    return any(isinstance(x, names.JUMPS) for x in names.in_scope(node))


class Conversion(NamedTuple):
    code: types.CodeType
    functions: set[int]  # The ids of the code of the user's own `def`s.
    sites: list[BlockInfo]
    statements: list[Statement]


def converted(old: types.CodeType, module_names: dict) -> Conversion | None:
    """Give None if the source cannot be found."""
    if (found := source.source_of(old, module_names)) is None:
        return None
    Rewriter(found.function, found.owner, set(), info := SourceInfo()).rewritten()
    return Conversion(*source.compile_in_place_of(old, found), info.sites, info.statements)
