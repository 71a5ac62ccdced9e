"""Following the user's Python code from one instruction to the next, to see which way it goes."""

import collections
import contextlib
import dis
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from kerasutils._compat.frames import is_library, module_of
from kerasutils._probing.errors import Place
from kerasutils.backends import FRAMEWORKS

Step = tuple[tuple[CodeType, int], ...]  # An instruction, after the calls that led to it.

_RESULTS = ("STORE_FAST", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "RETURN", "YIELD")
_KERAS = ("keras", "kerasutils")
_REPORTS = ("warn", "warning", "info", "debug", "print")


class TooLong(Exception):
    """The code made more calls than it was allowed."""


class PythonPath:
    """What the user's code did in one run."""

    def __init__(self, max_calls: float) -> None:
        self.calls = 0  # Those that it, Keras or we made. A framework's own depend on its caches.
        self.may_fork = False  # Whether it has a test, or hands a function to our control flow.
        self.allocates = False  # Whether it uses a package whose arrays always hold data.
        self.tests: set[Place] = set()  # The comparisons and conditional jumps that it made.
        self.operands: set[int] = set()  # The ints on their lines.
        self.exact_operands: set[int] = set()  # Those on a line that tests for equality.
        self._max_calls = max_calls
        self._next: dict[Step, set[int]] = {}
        self._callees: dict[Step, set[CodeType]] = {}
        self._turns: dict[Step, int] = {}  # For each loop, the most that one call took.
        self._places: dict[Step, Place] = {}
        self._modules: set[str] = set()

    @property
    def is_cut_short(self) -> bool:
        return self.calls > self._max_calls

    def forks_from(self, other: "PythonPath") -> dict[Step, Place]:
        """Give the steps that both runs reached, and where they branched or looped differently."""
        both = [step for step in self._next if step in other._next]
        if self.is_cut_short:  # It has not been all the ways that it would go.
            steps = [step for step in both if self._next[step] - other._next[step]]
        else:
            steps = [step for step in both if self._next[step] != other._next[step]]
            steps += [step for step, n in self._turns.items() if other._turns.get(step, n) != n]
        return {step: self._places[step] for step in steps}

    def other_callees(self, other: "PythonPath") -> dict[Step, Place]:
        """Give the calls that led to other functions of the user's, as a `smart_cond` may."""
        both = () if self.is_cut_short else (step for step in self._next if step in other._next)
        steps = (step for step in both if self._callees.get(step) != other._callees.get(step))
        return {step: self._places[step] for step in steps}

    def only_warns(self, other: "PythonPath") -> bool:
        """Whether the code that just one of the two runs went through does nothing but report."""
        steps = [step[-1] for step in self._places.keys() ^ other._places.keys()]
        own = [
            each for code, at in steps for each in dis.get_instructions(code) if each.offset == at
        ]
        has_result = any(each.opname.startswith(_RESULTS) for each in own)
        return not has_result and any(each.argval in _REPORTS for each in own)

    def _enter(self, frame: FrameType, event: str, _: Any) -> Any:
        module, code = module_of(frame), frame.f_code
        caller = module_of(frame.f_back) if frame.f_back else ""
        is_from_keras = caller.partition(".")[0] in _KERAS
        self.calls += is_from_keras or caller in self._modules
        # It stops only where an error is usual, or a framework could be left half way.
        is_op = is_from_keras and module.partition(".")[0] in FRAMEWORKS
        if code.co_name == "call" or (is_op and code.co_name not in ("__enter__", "__exit__")):
            self._stop_if_too_long()
        # The small packages that the frameworks lean on are not the user's code.
        if is_library(module) or not (is_from_keras or {module, caller} & self._modules):
            return None
        self._modules.add(module)
        self.may_fork |= bool(_tests_in(code))
        names = _global_names(code)
        self.allocates |= any(_allocates(frame.f_globals.get(name), then) for name, then in names)
        frame.f_trace = follow = frame.f_trace or self._follower(frame)  # A generator comes back.
        frame.f_trace_opcodes = True
        return follow

    def _follower(self, start: FrameType) -> Any:
        callers, code, last = self._callers(start), start.f_code, None
        tests, turns = _tests_in(code), collections.Counter[Step]()
        if callers and start.f_back and module_of(start.f_back).startswith("kerasutils."):
            self.may_fork = True
            self._callees.setdefault(callers, set()).add(code)

        def follow(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            if event == "opcode":
                self._stop_if_too_long()
                before, last = last, (*callers, (code, frame.f_lasti))
                if before is not None:
                    self._next.setdefault(before, set()).add(frame.f_lasti)
                if before is not None and frame.f_lasti < before[-1][1]:
                    turns[last] += 1
                    self._turns[last] = max(turns[last], self._turns.get(last, 0))
                self._places[last] = Place(code.co_filename, frame.f_lineno)
                if frame.f_lasti in tests:
                    self._note_test(self._places[last], tests[frame.f_lasti], frame)
            return follow

        return follow

    def _note_test(self, place: Place, line: list[dis.Instruction], frame: FrameType) -> None:
        self.tests.add(place)
        self.operands |= (operands := set(_operands_of(line, frame)))
        if any(each.opname == "CONTAINS_OP" or each.argval in ("==", "!=") for each in line):
            self.exact_operands |= operands

    def _callers(self, frame: FrameType) -> Step:
        found = []
        while frame.f_back is not None:
            frame = frame.f_back
            if frame.f_trace_opcodes and module_of(frame) in self._modules:
                found.append((frame.f_code, frame.f_lasti))
        return tuple(found)

    def _stop_if_too_long(self) -> None:
        if self.is_cut_short:
            raise TooLong


@contextlib.contextmanager
def following(max_calls: float = math.inf) -> Iterator[PythonPath]:
    path, debugger = PythonPath(max_calls), sys.gettrace()
    # Python 3.12 reports no instruction unless some frame has asked for them beforehand.
    inspect.currentframe().f_trace_opcodes = True  # type: ignore[union-attr]
    sys.settrace(path._enter)
    try:
        yield path
    finally:
        sys.settrace(debugger)


@functools.lru_cache(1024)
def _tests_in(code: CodeType) -> dict[int, list[dis.Instruction]]:
    """Give the instructions of the same line, for each comparison, conditional jump or loop."""
    by_line: dict[int | None, list[dis.Instruction]] = {}
    for instruction in dis.get_instructions(code):
        by_line.setdefault(instruction.positions and instruction.positions.lineno, []).append(
            instruction
        )
    return {
        each.offset: line
        for line in by_line.values()
        for each in line
        if "_IF_" in each.opname or each.opname in ("COMPARE_OP", "CONTAINS_OP", "FOR_ITER")
    }


def _operands_of(line: list[dis.Instruction], frame: FrameType) -> Iterator[int]:
    """Read the ints that a line loads, through any attributes and keys, and call nothing.

    An equality holds at one size alone, which no far size would meet.
    """
    scope, values = frame.f_globals | frame.f_locals, list[Any]([None])
    for each in line:
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            values.append(each.argval)
        elif each.opname == "LOAD_ATTR":
            values.append(inspect.getattr_static(values[-1], each.argval, None))
        elif each.opname.startswith("LOAD_"):  # One instruction may load two variables.
            values += map(scope.get, each.argval if type(each.argval) is tuple else [each.argval])
    for value in values:
        value = list(value.values()) if isinstance(value, dict) else value
        items = value if isinstance(value, tuple | list | set | frozenset) else [value]
        yield from (int(item) for item in items if type(item) in (int, np.int32, np.int64))


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> set[tuple[str, str]]:
    """Give each global that `code` reads, with the attribute that it then takes, if any."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return {
        (load.argval, then.argval if then.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
        for load, then in pairs
        if load.opname == "LOAD_GLOBAL"
    }


def _allocates(value: Any, attribute: str) -> bool:
    """Whether it is NumPy's or torch's, and may turn a size into an array. `np.sqrt` cannot."""
    package = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if package not in ("numpy", "torch"):
        return False
    value = getattr(value, attribute, value)
    is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    return not (is_scalar_type or isinstance(value, np.ufunc | float) or value is np.prod)
