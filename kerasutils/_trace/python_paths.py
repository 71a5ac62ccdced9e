"""Following the user's Python code, to see which way it goes and what it hands to the libraries."""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.frames import Place, is_library, module_of
from kerasutils._trace.equalities import Sides, equalities_in, evaluate, line_of
from kerasutils.backends import FRAMEWORKS, owner_of

JUMP, CALLEE = ("<jump>",), ("<callee>",)
_RESULTS = ("STORE_FAST", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "RETURN", "YIELD")
_KERAS = ("keras", "kerasutils")
_REPORTS = ("warn", "warning", "info", "debug", "print")
_ROUNDINGS = ("ceil", "floor", "round", "trunc")
_MAX_EQUALITIES = 256  # An instruction that makes more counts the steps of a loop.
_FEW, _DEPTH = 32, 4  # How many items are read from one array or list, and how deeply nested.


class _Code:
    """A function's bytecode, read once. It also stands for the code, which is slow to hash."""

    def __init__(self, code: CodeType) -> None:
        self.file, own = code.co_filename, list(dis.get_instructions(code))
        self.instructions = {each.offset: each for each in own}
        self.equalities = {parts[-1].offset: parts for parts in equalities_in(own)}
        self.in_equalities = {each.offset for parts in self.equalities.values() for each in parts}
        tests = (x for x in own if "_IF_" in x.opname or x.opname in ("COMPARE_OP", "FOR_ITER"))
        self.tests = {*self.equalities, *(each.offset for each in tests)}


_read = functools.lru_cache(4096)(_Code)
Step = tuple[tuple[_Code, int], ...]  # An instruction, after the calls that led to it.


class Choice(NamedTuple):
    """One thing that an instruction decides."""

    step: Step
    what: tuple  # `JUMP`, `CALLEE`, or the name and the indices of a value that it hands on.

    @property
    def place(self) -> Place:
        code, offset = self.step[-1]
        return Place(code.file, line_of(code.instructions[offset]))


class TooLong(Exception):
    """The code made more calls than it was allowed."""


class PythonPath:
    """What the user's code did in one run."""

    def __init__(self, max_calls: float) -> None:
        self.calls = 0  # Those that it, Keras or we made. A framework's own depend on its caches.
        self.may_fork = False  # Whether it has a test, reads a shape, or uses our control flow.
        self.rounds = False  # Whether it has Keras round floats to whole numbers.
        self.data = 0  # How many items were in the real arrays and the lists that it handled.
        self.tests: set[Place] = set()  # The comparisons and conditional jumps that it made.
        self.operands: dict[int, Place] = {}  # The ints that it may have found equal to a size.
        self.equalities: dict[Choice, Sides] = {}  # The first few at each instruction.
        self.outcomes: dict[Choice, list[Any]] = collections.defaultdict(list)
        self._max_calls = max_calls
        self._modules: set[str] = set()
        self._running: dict[FrameType, Step] = {}
        self._returned: dict[Step, Any] = {}  # By the calls that are part of an equality.
        self._counts = collections.Counter[Step]()
        self._origins: dict[int, tuple[weakref.ref, Choice]] = {}  # Where each tensor first was.

    @property
    def is_cut_short(self) -> bool:
        return self.calls > self._max_calls

    @property
    def steps(self) -> set[Step]:
        return {choice.step for choice in self.outcomes}

    def differences(self, other: "PythonPath") -> dict[Choice, tuple[Any, Any]]:
        """Give each choice that `other` made differently, with the two outcomes."""
        return {
            choice: (own, theirs)
            for choice, outcomes in self.outcomes.items()
            for own, theirs in zip(outcomes, other.outcomes.get(choice, ()), strict=False)
            if own != theirs
        }

    def test_of_unknown(self, known: "PythonPath", sizes: Collection[int]) -> Choice | None:
        """Find where this run, a trace with unknown sizes, tells them from the `sizes` of `known`.

        Code that never does can only pass a size on, fail when it orders one, or find one equal to
        a number, which can then be tried.
        """
        for choice, outcomes in self.outcomes.items():
            plain = {x for x in outcomes if choice.what == JUMP or x in ("True", "False", "None")}
            if not plain.issubset(known.outcomes.get(choice, plain)):
                return choice
        for choice, sides in self.equalities.items():
            pairs = zip(sides, known.equalities.get(choice, sides), strict=True)
            if any(own is None and usual not in (None, *sizes) for own, usual in pairs):
                return choice
        return None

    def only_warns(self, other: "PythonPath") -> bool:
        """Whether the code that just one of the two runs went through does nothing but report."""
        own = [code.instructions[offset] for *_, (code, offset) in self.steps ^ other.steps]
        has_result = any(each.opname.startswith(_RESULTS) for each in own)
        return not has_result and any(each.argval in _REPORTS for each in own)

    def _enter(self, frame: FrameType, event: str, _: Any) -> Callable | None:
        module, code, back = module_of(frame), frame.f_code, frame.f_back or frame
        package, caller = module.partition(".")[0], module_of(back)
        is_from_keras, is_from_user = caller.partition(".")[0] in _KERAS, caller in self._modules
        if not (is_from_keras or is_from_user or module in self._modules):
            return None  # The small packages that the frameworks lean on are not the user's code.
        self.calls += is_from_keras or is_from_user
        # It stops only where an error is usual, or a framework could be left half way.
        is_op = is_from_keras and package in FRAMEWORKS
        if code.co_name == "call" or (is_op and code.co_name not in ("__enter__", "__exit__")):
            self._stop_if_too_long()
        if not is_library(module) and not module.startswith("namedtuple_"):
            self._modules.add(module)
            return self._follow_user(frame, is_callback=caller.startswith("kerasutils."))
        is_store = code.co_name == "__setattr__"  # Such a value matters only once an op gets it.
        if back in self._running and package in (*_KERAS, *FRAMEWORKS, "numpy") and not is_store:
            return self._follow_library(frame, self._running[back])
        return None

    def _follow_user(self, start: FrameType, is_callback: bool) -> Callable:
        outer: FrameType | None = start
        while outer is not None and outer not in self._running:
            outer = outer.f_back
        callers, code = self._running[outer] if outer else (), _read(start.f_code)
        self.may_fork |= bool(code.tests or is_callback) or "shape" in start.f_code.co_names
        if callers:
            self.outcomes[Choice(callers, CALLEE)].append(code)
        self._running[start] = (*callers, (code, 0))
        self._note(self._running[start], start.f_locals, is_handed_on=False)
        start.f_trace_opcodes, start.f_trace_lines = True, False
        trail: list[int] = []

        def follow(frame: FrameType, event: str, result: Any) -> Callable:
            step = self._running[frame]
            if event == "opcode":
                self._stop_if_too_long()
                self.outcomes[Choice(step, JUMP)].append(offset := frame.f_lasti)
                self._running[frame] = step = (*callers, (code, offset))
                if offset in code.tests:
                    self.tests.add(Choice(step, JUMP).place)
                if offset in code.in_equalities and self._counts[step] < _MAX_EQUALITIES:
                    trail.append(offset)
                    if offset in code.equalities:
                        self._note_equality(step, frame, trail)
            elif event == "return":
                self._note(step, {"return": result})
                self._note_returned(callers, result)
                self._note(self._running.pop(frame), frame.f_locals, is_handed_on=False)
            return follow

        return follow

    def _follow_library(self, start: FrameType, step: Step) -> Callable:
        """Note what a call gets. A comparison that is used only as a number shows nowhere else."""
        self._note(step, {"<function>": start.f_code.co_name, **start.f_locals})
        name, given = start.f_code.co_name, start.f_locals
        if name == "cast" and "int" in str(given.get("dtype")):
            self.rounds |= "float" in str(getattr(given.get("x"), "dtype", type(given.get("x"))))
        self.rounds |= name in _ROUNDINGS
        start.f_trace_lines = False

        def follow(frame: FrameType, event: str, result: Any) -> Callable:
            if event == "return":
                self._note(step, {"return": result}, is_handed_on=False)
                self._note_returned(step, result)
            return follow

        return follow

    def _note_returned(self, step: Step, result: Any) -> None:
        if step and step[-1][1] in step[-1][0].in_equalities:
            self._returned[step] = result

    def _note_equality(self, step: Step, frame: FrameType, trail: list[int]) -> None:
        """`trail` has the instructions that have run. An `or` may have jumped over some."""
        *callers, (code, offset) = step
        parts = code.equalities[offset]
        ran = set(itertools.takewhile(lambda own: own != parts[0].offset, reversed(trail)))
        parts = [parts[0], *(each for each in parts if each.offset in ran)]
        calls = {each.offset: (*callers, (code, each.offset)) for each in parts}
        returned = {key: self._returned[own] for key, own in calls.items() if own in self._returned}
        pairs, numbers = evaluate(parts, frame, returned)
        self.operands |= dict.fromkeys(numbers, Choice(step, JUMP).place)
        for sides in pairs:
            self.equalities[Choice(step, (self._counts[step],))] = sides
            self._counts[step] += 1

    def _note(self, step: Step, values: Mapping, is_handed_on: bool = True, at: tuple = ()) -> None:
        for key, x in list(itertools.islice(values.items(), _FEW)):
            x = (x.start, x.stop, x.step) if type(x) in (slice, range) else x
            if type(x) in (tuple, list, dict) and len(at) < _DEPTH:
                self.data += len(x)
                items = x if type(x) is dict else dict(enumerate(x[:_FEW]))
                self._note(step, items, is_handed_on, (*at, key))
                continue
            outcome = self._outcome_of(x, choice := Choice(step, (*at, key)))
            if is_handed_on:
                self.outcomes[choice].append(outcome)

    def _outcome_of(self, x: Any, choice: Choice) -> Any:
        """Give what stands for `x` in any run: a number, a text, or where a tensor came from."""
        if x is None or isinstance(x, bool | np.bool_ | str):
            return str(x)
        if isinstance(x, int | float | np.integer | np.floating):
            return float(x) if x == x else "nan"  # A NaN would differ from itself.
        if type(x) is np.ndarray:
            self.data += x.size
            return str(x.flat[:_FEW].tolist())
        if isinstance(x, keras.Layer | keras.Variable):
            return getattr(x, "path", None) or getattr(x, "name", "")  # It may be half made.
        # The user's own object may be half made, and asking about it would run its code.
        if not is_library(type(x).__module__) or not (owner := owner_of(x)).is_tensor(x):
            return type(x)
        tensor, origin = self._origins.get(id(x), (None, choice))
        if tensor is None or tensor() is not x:
            self.data += 0 if owner.is_symbolic(x) else math.prod(n or 0 for n in x.shape)
            self._origins[id(x)] = weakref.ref(x), (origin := choice)
        return origin

    def _stop_if_too_long(self) -> None:
        if self.is_cut_short:
            raise TooLong


@contextlib.contextmanager
def following(max_calls: float = math.inf) -> Iterator[PythonPath]:
    path, debugger = PythonPath(max_calls), sys.gettrace()
    # Python 3.12 reports no instruction unless some frame has asked for them beforehand.
    inspect.currentframe().f_trace_opcodes = True  # type: ignore[union-attr]
    # A collection runs other packages' callbacks at any moment, which would look like a fork.
    collects = gc.isenabled()
    gc.disable()
    sys.settrace(path._enter)
    try:
        yield path
    finally:
        sys.settrace(debugger)
        if collects:
            gc.enable()
