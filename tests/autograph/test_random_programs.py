"""Random programs give, converted, what they give as plain Python on NumPy's arrays.

Their tensors hold small whole numbers, so that no rounding can send the two down different paths.
"""

import contextlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasutils as ku
from tests.autograph.tracing import assert_same_numbers, eager, function_from, traced
from tests.helpers import BACKEND

TESTS = [
    *("a[0] > 0", "b[1] < a[2]", "n % 2", "flag", "flag is True", "-1 < a[1] <= 1", "f > 1"),
    *("a[2] > 0 and n < 3", "not flag or b[0] > 0", "n in (1, 4)", "len(log) > 2", "True", "False"),
    *("m > 1", "m"),
]
SIMPLE = [
    *("a = (a + b) % 7 - 3", "b = (b * 2 + n) % 5 - 2", "a, b = b, -a", "a = helper(a, n)"),
    *("n = (n + 1) % 6", "n += flag + flag; n %= 5", "f = 2 ** -(n % 3) + 1", "flag = not flag"),
    *("n = 3 if b[2] > 0 else n // 2", "flag = a[0] > b[0] and True; flag = not flag"),
    *("table[n % 3] = a[0]", "table[1:] += b[:2]", "table[table > 1] = n", "log.append(a[1] + f)"),
    *("b = b + log[-1] // 1; b = b % 5", "bump()", "a = peek()", "assert a[0] < 99, f'{a}'"),
    *(
        "state['total'] += a[2]",
        "b[0] > 99 and helper(a, 0)[0] > 0",
        "log.append(b[n % 3])",
        "n = min(n, 2)",
    ),
    *("m = a[1]", "m = (m + n) % 4", "m = max(m, b[0]) - 1", "m = 2", "b = (b + m) % 5"),
]
RESULT = "return a, b, table, n, m, f, flag, len(log), log[-1], state['total']"
HEAD = """
def helper(a, n):
    if a[1] > n - 2:
        return -a
    return a % 3

def program(x):
    a, b, table, n, f, flag = x, -x, x * 0, 1, 0.5, False
    log, state, m = [x[0]], {"total": 0}, 0  # `m` may be a number or a tensor.
    peek = lambda: (b + n) % 3
    def bump():
        nonlocal n
        n = (n + 2) % 5
"""


def statements(rng, depth, is_in_loop):
    def inside(is_in_loop=is_in_loop):
        return ["    " + line for line in statements(rng, depth - 1, is_in_loop)]

    def maybe_else():
        return ["else:", *inside()] if rng.random() < 0.4 else []

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(
            ["simple"] * 4 + ["exit"] + ["if", "if", "for", "while", "try", "with"] * (depth > 0)
        )
        test = rng.choice(TESTS)
        if kind == "simple":
            lines.append(rng.choice(SIMPLE))
        elif kind == "exit" and rng.random() < 0.2:
            lines.append("if b[0] > 99: raise ValueError('never')")
        elif kind == "exit":
            lines.append(
                f"if {test}: {rng.choice([RESULT, *['break', 'continue'] * 2 * is_in_loop])}"
            )
        elif kind == "if":
            lines += [f"if {test}:", *inside(), *maybe_else()]
        elif kind == "for":
            head = rng.choice(
                [
                    "n in range(2)",
                    "f in [0.5, 2]",
                    "_ in x",
                    "n, _ in enumerate(b)",
                    "_ in range(0)",
                ]
            )
            lines += [f"for {head}:", *inside(True), *maybe_else()]
        elif kind == "while":
            count = f"count{depth}"
            lines += [
                f"{count} = 0",
                f"while {count} < 3 and ({test} or x[0] < 9):",
                f"    {count} += 1",
            ]
            lines += [*inside(True), *maybe_else()]
        elif kind == "try":
            lines += [
                "try:",
                *rng.choice([inside(), [f"    {rng.choice(SIMPLE)}; {{}}[0]"]]),
                "except KeyError as error:",
            ]
            lines += [
                *inside(),
                *maybe_else(),
                *["finally:", f"    {rng.choice(SIMPLE[:10])}"] * rng.randint(0, 1),
            ]
        else:
            lines += ["with contextlib.nullcontext(2) as f:", *inside()]
    return lines


def program_for(seed):
    lines = [*statements(random.Random(seed), 2, False), RESULT]
    source = HEAD + "".join(f"    {line}\n" for line in lines)
    return function_from(source, {"contextlib": contextlib}), source


def check(seed, way):
    program, source = program_for(seed)
    run = way(ku.autograph(program, max_steps=4))
    for x in np.random.default_rng(seed).integers(-3, 4, (4, 3)).astype("float32"):
        try:
            assert_same_numbers(run(x), program(x))
        except Exception as error:
            error.add_note(f"With x = {x}, in:{source}")
            raise


@settings(max_examples=100 if BACKEND == "torch" else 10)
@given(st.integers(0, 2**32))
def test_eagerly(seed):
    check(seed, eager)


@settings(max_examples=12 if BACKEND == "torch" else 3)
@given(st.integers(0, 2**32))
def test_traced(seed):
    check(seed, traced)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_many_more_traced(seed):
    check(seed, traced)
