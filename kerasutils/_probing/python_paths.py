"""Following the user's Python code from one instruction to the next, to see which way it goes."""

import collections
import contextlib
import dis
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from kerasutils._compat.frames import is_library, module_of
from kerasutils._probing.errors import Place

Step = tuple[tuple[CodeType, int], ...]  # An instruction, after the calls that led to it.

_RESULTS = ("STORE_FAST", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "RETURN", "YIELD")
_REPORTS = ("warn", "warning", "info", "debug", "print")


class TooLong(Exception):
    """The code made more calls than it was allowed."""


class PythonPath:
    """What the user's code did in one run."""

    def __init__(self, most_calls: float) -> None:
        self.calls = 0  # Of any Python function, the frameworks' too.
        self.has_tests = False  # Whether any of its functions can branch.
        self.uses_numpy = False
        self.tests: set[Place] = set()  # The comparisons and conditional jumps that it made.
        self.numbers: set[int] = set()  # The ints that were named on the line of a test.
        self.exact_numbers: set[int] = set()  # Those of them whose line tests for equality.
        self._lines: set[tuple[frozenset[int], bool]] = set()  # With whether each reads a size.
        self._most_calls = most_calls
        self._next: dict[Step, set[int]] = {}
        self._turns: dict[Step, int] = {}  # For each loop, the most that one call took.
        self._places: dict[Step, Place] = {}
        self._modules: set[str] = set()

    def forks_from(self, other: "PythonPath") -> list[Place]:
        """Give the places that both runs reached, and where they branched or looped differently."""
        steps = [step for step, ways in self._next.items() if other._next.get(step, ways) != ways]
        steps += [step for step, n in self._turns.items() if other._turns.get(step, n) != n]
        return list(dict.fromkeys(self._places[step] for step in steps))

    def compared_with(self, size: int) -> set[int]:
        """Give the ints in the tests that read a shape, or a name that holds `size`."""
        lines = (numbers for numbers, reads_size in self._lines if reads_size or size in numbers)
        return set().union(*lines) - {size}

    def only_warns(self, other: "PythonPath") -> bool:
        """Whether the code that just one of the two runs went through does nothing but report."""
        steps = [step[-1] for step in self._places.keys() ^ other._places.keys()]
        own = [
            each for code, at in steps for each in dis.get_instructions(code) if each.offset == at
        ]
        has_result = any(each.opname.startswith(_RESULTS) for each in own)
        return not has_result and any(each.argval in _REPORTS for each in own)

    def _enter(self, frame: FrameType, event: str, _: Any) -> Any:
        self.calls += 1
        module, code = module_of(frame), frame.f_code
        if code.co_name == "call":  # A framework could be left half way through any other.
            self._stop_if_too_long()
        if is_library(module) or not self._is_called_by_user(frame, module):
            return None
        self._modules.add(module)
        self.has_tests |= bool(_tests_in(code))
        self.uses_numpy |= any(_is_numpy(frame.f_globals.get(name)) for name in code.co_names)
        frame.f_trace = follow = frame.f_trace or self._follower(frame)  # A generator comes back.
        frame.f_trace_opcodes = True
        return follow

    def _is_called_by_user(self, frame: FrameType, module: str) -> bool:
        """Tell the user's code from the small packages that the frameworks lean on."""
        caller = module_of(frame.f_back) if frame.f_back else ""
        is_from_keras = caller.partition(".")[0] in ("keras", "kerasutils")
        return is_from_keras or bool({module, caller} & self._modules)

    def _follower(self, start: FrameType) -> Any:
        callers, code, last = self._callers(start), start.f_code, None
        tests, turns = _tests_in(code), collections.Counter[Step]()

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
        self.numbers |= (numbers := set(_ints_named_by(line, frame)))
        self._lines.add((frozenset(numbers), any(map(_reads_size, line))))
        if any(each.opname == "CONTAINS_OP" or each.argval in ("==", "!=") for each in line):
            self.exact_numbers |= numbers

    def _callers(self, frame: FrameType) -> Step:
        found = []
        while frame.f_back is not None:
            frame = frame.f_back
            if frame.f_trace_opcodes and module_of(frame) in self._modules:
                found.append((frame.f_code, frame.f_lasti))
        return tuple(found)

    def _stop_if_too_long(self) -> None:
        if self.calls > self._most_calls:
            raise TooLong


@contextlib.contextmanager
def following(most_calls: float = math.inf) -> Iterator[PythonPath]:
    path, debugger = PythonPath(most_calls), sys.gettrace()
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


def _ints_named_by(line: list[dis.Instruction], frame: FrameType) -> Iterator[int]:
    """Find the literals, the variables and the attributes of `self` that are ints."""
    scopes = frame.f_locals, frame.f_globals
    for load in (each for each in line if each.opname.startswith("LOAD_")):
        for item in load.argval if isinstance(load.argval, tuple | frozenset) else [load.argval]:
            if isinstance(item, str):
                attribute = inspect.getattr_static(frame.f_locals.get("self"), item, None)
                item = next((scope[item] for scope in scopes if item in scope), attribute)
            if type(item) is int:
                yield item


def _reads_size(instruction: dis.Instruction) -> bool:
    name = instruction.argval
    return isinstance(name, str) and (name == "len" or "shape" in name)


def _is_numpy(value: Any) -> bool:
    return inspect.ismodule(value) and value.__name__ == "numpy"
