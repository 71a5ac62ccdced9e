"""Writing ONNX from JAX, with jax2onnx."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from kerasutils._compat.patching import swapped
from kerasutils._compat.upstream import ignoring_logs, ignoring_warnings, require
from kerasutils.backends import backend, onnx_ops
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob, Tensor
from kerasutils.export._jax import onnx_internals
from kerasutils.export._jax.onnx_rewrites import has_float64, repair, rewritten
from kerasutils.export._jax.symbolic_shapes import (
    abstract_inputs,
    constraints,
    live_dtype,
    offset_of,
)
from kerasutils.export._onnx import files
from kerasutils.export._onnx.graphs import onnx_ir


class _SharedScope(jax.export.SymbolicScope):
    """jax2onnx deep-copies sizes, and JAX fails to copy a scope once it has cached some bounds."""

    def __deepcopy__(self, memo: dict) -> "_SharedScope":
        return self


def write_onnx(job: ExportJob, control_flow: bool = True, primitives: bool = False) -> None:
    """Convert with jax2onnx, which gets some models right only in one of these ways.

    Args:
        job: What to write.
        control_flow: If false, evaluate both branches and select: some ops fail inside an `If`.
        primitives: Whether to trace first, past the converter's replacements for `jnp` functions.
    """
    conversion, scope = files.Conversion(job), _SharedScope(constraints(job))
    avals = abstract_inputs(job, scope)
    avals += [ShapedArray(x.variable.shape, x.dtype) for x in conversion.weights]
    arange, full = jax.numpy.arange, jax.numpy.full

    @functools.cache
    def trace() -> ClosedJaxpr:
        # The replacements for these two refuse Keras's `stop=None`, and a symbolic size.
        with swapped(jax.numpy, "arange", arange), swapped(jax.numpy, "full", full):
            return jax.make_jaxpr(conversion.run)(*avals)

    def function(*tensors: Tensor) -> list[Tensor]:
        _show_symbols(job, tensors, scope)
        # It is rewritten while jax2onnx traces, so that the new parts use the replacements too.
        outputs = jaxpr_as_fun(rewritten(trace()))(*map(_widened, tensors, avals))
        if failures := list(_unequal_axes(job, tensors)):
            failed = functools.reduce(jax.lax.bitwise_or, failures)
            outputs = [backend.checks.spoil(y, failed) for y in outputs]
        return outputs

    with (
        targeting(is_onnx=True, has_assertions=False, has_control_flow=control_flow),
        onnx_ops.recorded_by(onnx_internals.record),
        side_effects_undone(),
        onnx_internals.converting_our_operators(),
    ):
        # jax2onnx traces in a mode of its own, and has either float32 or float64 throughout.
        is_double = live_dtype("float64") == "float64" and has_float64(trace().jaxpr)
        if primitives:
            trace()
        model = onnx_ir().from_proto(_converted(function, avals, is_double, job))
    repair(model)
    _declare(model.graph, avals, trace().out_avals)
    files.save(model, conversion)


def _show_symbols(job: ExportJob, tensors: Sequence[Tensor], scope: _SharedScope) -> None:
    """jax2onnx finds `n` only as the size of some tensor, and not inside a declared `3 * n + 1`."""
    for x, tensor in zip(job.inputs, tensors, strict=False):
        for axis, bounds in x.bounds.items():
            result = jax.export.symbolic_shape(x.symbols[axis], scope=scope), "float32"
            options = {"axis": axis, "step": bounds.step, "offset": offset_of(bounds)}
            onnx_ops.record("OnePerStep", [tensor], [result], **options)


def _unequal_axes(job: ExportJob, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Check that axes of one name have one size. JAX assumes so, and jax2onnx never looks."""
    firsts: dict[str, tuple[int, int]] = {}
    for number, x in enumerate(job.inputs):
        for axis, symbol in x.symbols.items():
            first, first_axis = firsts.setdefault(symbol, (number, axis))
            if (first, first_axis) != (number, axis):
                pair, axes = [tensors[first], tensors[number]], {"axis": first_axis, "other": axis}
                (differ,) = onnx_ops.record("SizesDiffer", pair, [((), "bool")], **axes)
                message = (
                    f"Axis {axis} of `{x.name}` must have the size of axis {first_axis} of "
                    f"`{job.inputs[first].name}`."
                )
                yield onnx_ops.record_like("Check", differ, message=message)


def _widened(x: Tensor, aval: ShapedArray) -> Tensor:
    """jax2onnx narrows a 64-bit input. `_declare` undoes that, and this op hides it till then."""
    if x.dtype == aval.dtype:
        return x
    return onnx_ops.record("Unchanged", [x], [(x.shape, aval.dtype.name)])[0]


def _declare(graph: Any, inputs: list[ShapedArray], outputs: list[ShapedArray]) -> None:
    """Give the ports the dtypes of the trace, where jax2onnx has changed their widths."""
    ir = onnx_ir()
    for x, aval in zip(graph.inputs, inputs, strict=True):
        if aval.dtype.itemsize == 8:
            x.type = ir.TensorType(ir.DataType.from_numpy(aval.dtype))
    for number, (y, aval) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        if y.dtype.itemsize > aval.dtype.itemsize:
            dtype = ir.DataType.from_numpy(aval.dtype)
            graph.outputs[number] = narrow = ir.val(f"{y.name}/narrow_{number}", dtype, y.shape)
            graph.append(ir.node("Cast", [y], {"to": dtype}, outputs=[narrow]))
            y.type = y.shape = None  # It may have been declared wider than it is.


def _converted(function: Any, avals: list[ShapedArray], is_double: bool, job: ExportJob) -> Any:
    names = [f"input_{number}" for number in range(len(avals))]  # It keeps the inputs it can name.
    to_onnx = require("jax2onnx", "onnx").to_onnx
    if "enable_double_precision" in inspect.signature(to_onnx).parameters:  # Before 0.20.
        to_onnx = functools.partial(to_onnx, enable_double_precision=is_double)
    else:  # It refuses 64-bit inputs unless JAX's default has them. `_widened` brings them back.
        avals = [x.update(dtype=jax.dtypes.canonicalize_dtype(x.dtype)) for x in avals]

    def describe(equations: list[JaxprEqn]) -> tuple[str, str]:
        scope = "/".join(str(equation.source_info.name_stack) for equation in equations)
        return equations[-1].primitive.name, scope

    with files.naming_the_op("jax2onnx", job, JaxprEqn, describe):
        return to_onnx(function, avals, input_names=names)


@contextlib.contextmanager
def side_effects_undone() -> Iterator[None]:
    """Undo what jax2onnx does to the whole process."""
    # Its plugins replace `jnp.cumsum` for good as they are imported, and add names of their own.
    saved = {module: dict(vars(module)) for module in (jax.numpy, jax.lax)}
    # It logs to the root logger, which gives itself a handler unless it has one.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with (
            # A `jit` function that is traced now must not find its way into JAX's cache for later.
            _tracing_key()(object()),
            # jax2onnx asks JAX for float64 in its own replacements, and JAX warns.
            ignoring_warnings("Explicitly requested dtype float64"),
            # It leaves inner values untyped, and ONNX's writer says so of each.
            ignoring_logs("onnx_ir.serde", "The value type for shape"),
        ):
            yield
    finally:
        logging.root.removeHandler(handler)
        for module, names in saved.items():
            for name in vars(module).keys() - names.keys():
                delattr(module, name)
            vars(module).update(names)


_tracing_key = functools.cache(jax.make_user_context)
