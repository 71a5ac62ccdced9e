"""The private parts of torch's exporters that we need."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kerasutils._compat.patching import swapped
from kerasutils._compat.upstream import private_names_of


def _private() -> contextlib.AbstractContextManager:
    return private_names_of("torch", ">=2.13,<2.17")


def assume(fact: Any) -> None:
    """Tell `torch.export` a fact about sizes, which the program then checks."""
    with _private():
        check = torch._check
    check(fact)


def sizes_may_be_1() -> contextlib.AbstractContextManager:
    """Stop `torch.export` from assuming that no size, given or derived, is ever 1."""
    with _private():
        from torch.fx.experimental import _config

        return _config.patch(backed_size_oblivious=True)


def fixed_size_error() -> type[Exception]:
    """Return what `torch.export` raises when an op fixes a size that was to stay dynamic."""
    with _private():
        from torch._dynamo.exc import UserError

    return UserError


def drop_guards(program: torch.export.ExportedProgram, pattern: str) -> None:
    """Drop the checks on input sizes whose Python source matches `pattern`."""
    with _private():
        guards = program._guards_code
    program._guards_code = [code for code in guards if not re.search(pattern, code)]


class Guard(NamedTuple):
    fact: Any  # A SymPy expression.
    file: str
    line: int


def guards_of(size: torch.SymInt) -> list[Guard]:
    """Give the comparisons made in the trace of `size`. A program keeps only their text."""
    with _private():
        places = [(guard.expr, guard.sloc.framework_loc) for guard in size.node.shape_env.guards]
    return [Guard(x, getattr(at, "filename", ""), getattr(at, "lineno", 0)) for x, at in places]


def symbol_of(size: torch.SymInt) -> Any:
    """Give the SymPy symbol that an input's size began with, before any other took its place."""
    with _private():
        return size.node._expr


def retyped(size: torch.SymInt, kind: type) -> Any:
    """Give the same size as a `kind`, a subclass of `SymInt`."""
    with _private():
        return kind(size.node)


def onnx_cond() -> Callable[..., Any]:
    """Return the ONNX converter's own translation of `torch.cond`, which has no public name."""
    with _private():
        from torch.onnx._internal.exporter._torchlib.ops.hop import higher_order_cond

    return higher_order_cond


def no_graph_dumps() -> contextlib.AbstractContextManager:
    """The older ONNX converter prints its whole graph when it fails, whatever `verbose` says."""
    with _private():
        return swapped(torch._C, "_jit_onnx_log", lambda *parts: None)


def is_always_decomposed(op: Any) -> bool:
    """Whether `op` is written in other ops, and may give a view or write, as `reshape` may."""
    with _private():
        from torch._export.utils import _is_cia_op, _is_preservable_cia_op
        from torch._ops import OpOverload

    is_composite = isinstance(op, OpOverload) and _is_cia_op(op)
    return is_composite and not _is_preservable_cia_op(op) and not op.__name__.startswith("sym_")
