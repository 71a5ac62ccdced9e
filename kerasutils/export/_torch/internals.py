"""The private parts of torch's exporters that we need."""

import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kerasutils._compat.patching import swapped
from kerasutils._compat.upstream import private_names_of

_EXPORTER = "torch.onnx._internal.exporter"
_PROMOTION = "torch.onnx._internal.fx.passes.type_promotion"


def _private() -> contextlib.AbstractContextManager:
    return private_names_of("torch", ">=2.13,<2.17")


def _name(path: str) -> Any:
    """Look a name up only when it is needed, since the exporters are slow to import."""
    with _private():
        return pkgutil.resolve_name(path)


def assume(fact: Any) -> None:
    """Tell `torch.export` a fact about sizes, which the program then checks."""
    _name("torch:_check")(fact)


def sizes_may_be_1() -> contextlib.AbstractContextManager:
    """Stop `torch.export` from assuming that no size, given or derived, is ever 1."""
    return _name("torch.fx.experimental._config:patch")(backed_size_oblivious=True)


def fixed_size_error() -> type[Exception]:
    """Return what `torch.export` raises when an op fixes a size that was to stay dynamic."""
    return _name("torch._dynamo.exc:UserError")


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
    return _name(f"{_EXPORTER}._torchlib.ops.hop:higher_order_cond")


@contextlib.contextmanager
def converting_quickly(decompose: Callable[[Any, dict], Any]) -> Iterator[None]:
    """Spare the ONNX converter work that it has done before, which is most of its time.

    `decompose` takes the place of `ExportedProgram.run_decompositions`.
    """
    registries, passes = (
        _name(f"{_EXPORTER}._registration:ONNXRegistry"),
        _name(f"{_EXPORTER}._fx_passes"),
    )
    promoter = _name(f"{_PROMOTION}:_TypePromotionInterpreter")
    rule_of = _name(f"{_PROMOTION}:get_type_promotion_rule")

    def run_node(self: Any, node: torch.fx.Node) -> Any:
        """It would run every op again for its dtype, which the trace has noted."""
        is_known = node.op == "call_function" and "val" in node.meta
        is_kept = is_known and not rule_of(node, self.type_promotion_table)
        return node.meta["val"] if is_kept else run(self, node)

    with contextlib.ExitStack() as stack:
        with _private():
            (registry, table), run = _registry_and_table(), promoter.run_node
            for swap in (
                (registries, "from_torchlib", lambda *_, **__: registry),
                (passes, "decompose_with_registry", lambda x, _: decompose(x, table)),
                (promoter, "run_node", run_node),
            ):
                stack.enter_context(swapped(*swap))
        yield


@functools.cache
def _registry_and_table() -> tuple[Any, dict]:
    """Give the converter's translations, and how it decomposes the ops that have none."""
    opset, tables = _name("torch.onnx._constants:ONNX_DEFAULT_OPSET"), _name(f"{_EXPORTER}._decomp")
    registry = _name(f"{_EXPORTER}._registration:ONNXRegistry").from_torchlib(opset)
    translated = set(tables.get_onnx_implemented_overloads(registry))
    return registry, tables.create_onnx_friendly_decomposition_table(translated)


@contextlib.contextmanager
def failing_cleanly() -> Iterator[None]:
    """Keep the older ONNX converter from printing its graph, and from ending the process.

    Its last inference of shapes crashes on some invalid graphs. ONNX's own takes its place.
    """
    with contextlib.ExitStack() as stack:
        with _private():
            for name in ("_jit_onnx_log", "_jit_pass_onnx_graph_shape_type_inference"):
                stack.enter_context(swapped(torch._C, name, lambda *_: None))
        yield


def is_always_decomposed(op: Any) -> bool:
    """Whether `op` is written in other ops, and may give a view or write, as `reshape` may."""
    with _private():
        from torch._export.utils import _is_cia_op, _is_preservable_cia_op
        from torch._ops import OpOverload

    is_composite = isinstance(op, OpOverload) and _is_cia_op(op)
    return is_composite and not _is_preservable_cia_op(op) and not op.__name__.startswith("sym_")
