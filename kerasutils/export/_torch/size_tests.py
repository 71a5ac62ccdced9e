"""The comparisons of sizes that `torch.export` saw, each of which is frozen into its program."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]  # It comes with torch.
import torch

from kerasutils.backends.types import ExportJob, SizeTest
from kerasutils.export._torch.internals import Guard, guards_of, symbol_of


def size_tests(job: ExportJob, shapes: Sequence[torch.Size]) -> list[SizeTest]:
    """`shapes` are those that the job's inputs had in the trace."""
    sizes = {
        (number, axis): size
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return []
    axes = {symbol_of(size): place for place, size in sizes.items()}
    return [_test(job, guard, axes) for guard in guards_of(next(iter(sizes.values())))]


def _test(job: ExportJob, guard: Guard, all_axes: dict[Any, tuple[int, int]]) -> SizeTest:
    axes = {symbol: all_axes[symbol] for symbol in guard.fact.free_symbols}

    def holds(shapes: Sequence[tuple[int, ...]]) -> bool:
        sizes = {symbol: sympy.Integer(shapes[i][axis]) for symbol, (i, axis) in axes.items()}
        try:
            return bool(guard.fact.xreplace(sizes))
        except ZeroDivisionError:
            return False

    names = {str(symbol): f"{job.inputs[i].name}.shape[{a}]" for symbol, (i, a) in axes.items()}
    relation = getattr(guard.fact, "rel_op", None)
    text = f"{guard.fact.lhs} {relation} {guard.fact.rhs}" if relation else str(guard.fact)
    return SizeTest(
        text=re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text),
        holds=holds,
        axes=tuple(sorted(axes.values())),
        limits=tuple(sorted({abs(int(x)) for x in guard.fact.atoms(sympy.Number) if x.is_finite})),
        line=f"{guard.file}:{guard.line}" if _is_the_users(guard.file) else None,
    )


def _is_the_users(file: str) -> bool:
    packages = [sys.modules[name] for name in ("keras", "kerasutils", "torch")]
    folders = tuple(folder + os.sep for package in packages for folder in package.__path__)
    return bool(file) and not file.startswith(folders)
