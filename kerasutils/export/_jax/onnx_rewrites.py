"""What jax2onnx or LiteRT cannot convert or gets wrong: rewritten in the jaxpr, or mended after.

Each rule takes an equation, and gives a function to call in its place, or None. Each fault has a
strict xfail on the bare converter in tests/export/test_converter_faults.py.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun, jaxprs_in_params

from kerasutils.backends import onnx_ops
from kerasutils.backends.types import Size, Tensor
from kerasutils.export._jax import onnx_internals
from kerasutils.export._onnx.graphs import Builder, Model, Value, rewrite

Replacement: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[[Any], Replacement | None]
_FILLERS = {"conv_general_dilated": 0.0, "reduce_window_sum": 0.0, "reduce_window_max": -jnp.inf}


def rewritten(value: Any, rules: Mapping[str, Rule] | None = None) -> Any:
    """Rewrite a jaxpr, or the jaxprs among an op's parameters, by default for jax2onnx."""
    if type(value) is tuple:
        return tuple(rewritten(each, rules) for each in value)
    if not isinstance(value, ClosedJaxpr):
        return value
    equations = [_rewritten_equation(each, rules or _ONNX_RULES) for each in value.jaxpr.eqns]
    return ClosedJaxpr(value.jaxpr.replace(eqns=equations), value.consts)


def for_litert(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Rewrite a function of flat tensors, each time that it is traced."""
    return lambda *xs: jaxpr_as_fun(rewritten(jax.make_jaxpr(function)(*xs), _LITERT_RULES))(*xs)


def has_float64(jaxpr: Any) -> bool:
    values = [*jaxpr.invars, *(y for equation in jaxpr.eqns for y in equation.outvars)]
    inner = (each for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
    return any(str(x.aval.dtype) == "float64" for x in values) or any(map(has_float64, inner))


def _rewritten_equation(equation: Any, rules: Mapping[str, Rule]) -> Any:
    params = {name: rewritten(value, rules) for name, value in equation.params.items()}
    equation = equation.replace(params=params)
    rule = rules.get(equation.primitive.name)
    if rule is None or (function := rule(equation)) is None:
        return equation
    specs = [x.aval for x in equation.invars]
    is_wide = any(spec.dtype.itemsize == 8 for spec in specs)  # As `autograph`'s numbers are.
    with jax.enable_x64() if is_wide else contextlib.nullcontext():
        (call,) = jax.make_jaxpr(jax.jit(lambda *inputs: function(*inputs)))(*specs).eqns
    return call.replace(
        invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info
    )


def _ours(name: str, equation: Any, **options: Any) -> Replacement:
    results = [(y.aval.shape, y.aval.dtype.name) for y in equation.outvars]
    return lambda *inputs: onnx_ops.record(name, inputs, results, **options)


def _as_tensors(sizes: Iterable[Size]) -> list[Tensor]:
    return [jnp.asarray(size, "int32") for size in sizes]


def _jit(equation: Any) -> Replacement | None:
    """Keras's `argmax` looks for -0.0, and jax2onnx needs opset 26 for the bits of a float."""
    is_of_floats = all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in equation.invars)
    return (
        _ours("SignBit", equation)
        if equation.params["name"] == "signbit" and is_of_floats
        else None
    )


def _sort(equation: Any) -> Replacement | None:
    """jax2onnx sorts only a fixed length."""
    if equation.params["num_keys"] != 1:
        return None
    return _ours("Sort", equation, axis=equation.params["dimension"])


def _top_k(equation: Any) -> Replacement:
    """jax2onnx takes only a fixed `k`, and does not rank -0.0 below 0.0."""
    largest = _ours("Largest", equation, axis=equation.params.get("axis", -1))
    return lambda x: largest(x, *_as_tensors([equation.params["k"]]))


def _cast(equation: Any) -> Replacement | None:
    """ONNX leaves it open what becomes of a float that an integer cannot hold."""
    (x,), to = equation.invars, equation.params["new_dtype"]
    may_overflow = x.aval.dtype.kind == "f" and to.kind in "iu" and to.itemsize <= 4
    return _ours("SaturatingCast", equation, to=to.name) if may_overflow else None


def _quotient(equation: Any) -> Replacement | None:
    """XLA's integer quotient by zero is -1, which a `where` may discard. onnxruntime raises."""

    def divide(x: Tensor, y: Tensor) -> Tensor:
        is_zero = (y == 0).astype(y.dtype)
        return jax.lax.div(x, y + is_zero) * (1 - is_zero) - is_zero

    divisor = equation.invars[1]
    return divide if divisor.aval.dtype.kind == "i" and not isinstance(divisor, Literal) else None


def _bitcast(equation: Any) -> Replacement | None:
    """jax2onnx refuses it below opset 26. `repair` raises the file's opset."""
    to = equation.params["new_dtype"]
    is_as_wide = to.itemsize == equation.invars[0].aval.dtype.itemsize
    return _ours("BitCast", equation, to=to.name) if is_as_wide else None


def _convolution(equation: Any) -> Replacement | None:
    """jax2onnx has convolutions in one and two dimensions only."""
    options, layout = equation.params, equation.params["dimension_numbers"]
    if len(layout.lhs_spec) != 5 or options["batch_group_count"] != 1:
        return _padded_first(equation)
    if set(options["lhs_dilation"]) != {1}:
        return None

    def convolve(x: Tensor, kernel: Tensor) -> Tensor:
        x = jax.lax.transpose(x, layout.lhs_spec)
        for axis, (before, after) in enumerate(options["padding"], 2):
            x = _pad_axis(x, axis, before, after, 0.0)
        (y,) = (y.aval for y in equation.outvars)
        (result,) = onnx_ops.record(
            "Convolution",
            [x, jax.lax.transpose(kernel, layout.rhs_spec)],
            [([y.shape[axis] for axis in layout.out_spec], y.dtype.name)],
            strides=options["window_strides"],
            dilations=options["rhs_dilation"],
            group=options["feature_group_count"],
        )
        return jax.lax.transpose(result, [layout.out_spec.index(axis) for axis in range(5)])

    return convolve


def _tile(equation: Any) -> Replacement:
    """jax2onnx cannot compute a number of repeats from a size."""
    return lambda x: _ours("Tiles", equation)(x, *_as_tensors(equation.params["reps"]))


def _dynamic_slice(equation: Any) -> Replacement:
    """jax2onnx does not move a window back until it fits."""
    return lambda x, *starts: _sliced(x, starts, equation.params["slice_sizes"])


def _sliced(x: Tensor, starts: Iterable[Tensor], sizes: tuple[Size, ...]) -> Tensor:
    inputs = [x, *starts, *_as_tensors(sizes)]
    return onnx_ops.record("Window", inputs, [(sizes, x.dtype.name)])[0]


def _dynamic_update_slice(equation: Any) -> Replacement:
    """jax2onnx takes only fixed sizes."""
    pairs = zip(*(x.aval.shape for x in equation.invars[:2]), strict=True)
    depth = max((axis + 1 for axis, (n, m) in enumerate(pairs) if n != m), default=0)
    return _ours("UpdateWindow", equation, depth=depth)


def _scatter(equation: Any) -> Replacement:
    """In a scan that holds a scatter, jax2onnx gives each broadcast the scan's length."""
    return functools.partial(onnx_internals.disguised, equation)


def _scan(equation: Any) -> Replacement | None:
    """jax2onnx scans only forward, and after no step its stacks have zeros for the other sizes."""
    body, is_reversed = equation.params["jaxpr"], equation.params["reverse"]
    if any(str(y.aval.dtype) in ("int64", "uint64") for y in equation.outvars):
        raise ValueError("jax2onnx cuts the 64-bit integers that a scan gives to 32 bits.")
    may_be_empty = jax.core.min_dim(equation.params["length"], 1) != 1

    def in_order(outer: Iterable[Tensor], inner: list[Any]) -> list[Tensor]:
        # What has an axis more than in the body is scanned or stacked.
        pairs = zip(outer, inner, strict=True)
        return [jax.lax.rev(x, [0]) if is_reversed and x.ndim > y.ndim else x for x, y in pairs]

    def scan(*inputs: Tensor) -> list[Tensor]:
        # Taken before the scan, since jax2onnx reads a size off the latest tensor that has it.
        sizes = [
            _as_tensors(y.aval.shape) if may_be_empty and y.aval.ndim > one.ndim else []
            for y, one in zip(equation.outvars, body.out_avals, strict=True)
        ]
        forward = equation.params | {"reverse": False}
        outputs = equation.primitive.bind(*in_order(inputs, body.in_avals), **forward)
        outputs = [
            onnx_ops.record_like("ExactReshape", y, *shape) if shape else y
            for y, shape in zip(outputs, sizes, strict=True)
        ]
        return in_order(outputs, body.out_avals)

    return scan if is_reversed or may_be_empty else None


def _is_dynamic(sizes: Iterable[Size]) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def _is_derived(size: Size) -> bool:
    return jax.export.is_symbolic_dim(size) and not str(size).isidentifier()


def _broadcast(equation: Any) -> Replacement | None:
    """jax2onnx reads a broadcast's sizes off earlier tensors. For `iota` it computes them."""
    derived = list(filter(_is_derived, equation.params["shape"]))

    def with_sizes_computed(x: Tensor) -> Tensor:
        for size in derived:
            jax.lax.iota("int32", size)
        return equation.primitive.bind(x, **equation.params)

    return with_sizes_computed if derived else None


def _window(dynamic_slice: Callable, equation: Any) -> Replacement | None:
    """JAX makes a `gather` of a slice such as `x[:, -3:]`, and the converters need fixed sizes."""
    options, layout = equation.params, equation.params["dimension_numbers"]

    def taken(x: Tensor, indices: Tensor) -> Tensor:
        starts = [jnp.zeros((), indices.dtype)] * x.ndim
        for number, axis in enumerate(layout.start_index_map):
            starts[axis] = jax.lax.index_in_dim(indices, number, keepdims=False)
        window = dynamic_slice(x, starts, options["slice_sizes"])
        return jax.lax.squeeze(window, layout.collapsed_slice_dims)

    is_in_bounds = options["mode"] is jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    is_one_window = is_in_bounds and equation.invars[1].aval.ndim == 1
    return taken if is_one_window and _is_dynamic(options["slice_sizes"]) else None


def _pad(equation: Any) -> Replacement | None:
    """jax2onnx pads only tensors of fixed sizes, by fixed widths."""

    def padded(x: Tensor, filler: Tensor) -> Tensor:
        for axis, (before, after, between) in enumerate(equation.params["padding_config"]):
            if between:
                raise ValueError("jax2onnx cannot pad between the elements of a dynamic axis.")
            x = _pad_axis(x, axis, before, after, filler)
        return x

    return padded if _is_dynamic(equation.outvars[0].aval.shape) else None


def _padded_first(equation: Any) -> Replacement | None:
    """Pad the input of a strided "same" convolution or pooling, whose widths depend on its size."""
    options, widths = equation.params, equation.params["padding"]
    layout = options.get("dimension_numbers")
    axes = range(len(widths)) if layout is None else layout.lhs_spec[2:]

    def unpadded(x: Tensor, *others: Tensor) -> Tensor:
        for axis, (before, after) in zip(axes, widths, strict=True):
            x = _pad_axis(x, axis, before, after, _FILLERS[equation.primitive.name])
        return equation.primitive.bind(x, *others, **options | {"padding": ((0, 0),) * len(widths)})

    return unpadded if any(map(_is_dynamic, widths)) else None


def _pad_axis(x: Tensor, axis: int, before: Size, after: Size, filler: Any) -> Tensor:
    def fillers(count: int) -> list[Tensor]:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [jax.lax.full(shape, filler, x.dtype)] if count else []

    if not _is_dynamic((before, after)) and min(before, after) >= 0:
        return jax.lax.concatenate([*fillers(before), x, *fillers(after)], axis)
    # Put one filler after the end, and pick it for every position outside `x`.
    size = x.shape[axis]
    positions = jax.lax.iota("int32", size + before + after) - jnp.asarray(before, "int32")
    last = jnp.asarray(size, "int32")
    positions = jnp.where(positions < 0, last, jnp.minimum(positions, last))
    return jnp.take(jax.lax.concatenate([x, *fillers(1)], axis), positions, axis=axis)


def _position(extreme: Callable, equation: Any) -> Replacement | None:
    """LiteRT cannot count along one axis of a tensor of several, if any has a dynamic size."""
    (axis,), dtype = equation.params["axes"], equation.params["index_dtype"]

    def first(x: Tensor) -> Tensor:
        x = jnp.moveaxis(x, axis, -1)
        # A NaN comes first, then the extreme, and of equals the one that is furthest from the end.
        rank = jnp.where(x != x, 2, x == extreme(x, -1, keepdims=True)).astype(dtype)
        size = jnp.asarray(x.shape[-1], dtype)
        return (
            size - 1 - jnp.max(rank * size + size - 1 - jax.lax.iota(dtype, x.shape[-1]), -1) % size
        )

    return first if _is_dynamic(equation.invars[0].aval.shape) else None


_LITERT_RULES: dict[str, Rule] = {
    "argmax": functools.partial(_position, jnp.max),
    "argmin": functools.partial(_position, jnp.min),
    "gather": functools.partial(_window, jax.lax.dynamic_slice),
}
_ONNX_RULES: dict[str, Rule] = {
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _cast,
    "div": _quotient,
    "dynamic_slice": _dynamic_slice,
    # It computes `1 - erf(x)`, which is zero from 4 on.
    "erfc": functools.partial(_ours, "Erfc"),
    "jit": _jit,
    "scan": _scan,
    "sort": _sort,
    "tile": _tile,
    "top_k": _top_k,
    "dynamic_update_slice": _dynamic_update_slice,
    # jax2onnx takes it only at fixed sizes.
    "rem": functools.partial(_ours, "Remainder"),
    # It computes `exp(x) - 1` and `log(1 + x)`, which lose every digit near zero.
    "expm1": functools.partial(_ours, "Expm1"),
    "jax.numpy.expm1": functools.partial(_ours, "Expm1"),  # Its stand-in for that function.
    "log1p": functools.partial(_ours, "Log1p"),
    "broadcast_in_dim": _broadcast,
    "gather": functools.partial(_window, _sliced),
    "pad": _pad,
    **{f"scatter{kind}": _scatter for kind in ("", "-add", "-mul", "-min", "-max")},
    "reduce_window_sum": _padded_first,
    "reduce_window_max": _padded_first,
    "conv_general_dilated": _convolution,
}


_OPSET_OF_BITCAST = 26


def repair(model: Model) -> None:
    """Change a model that jax2onnx has written, in place. Two repairs go by its nodes' names."""
    for node in model.graph.all_nodes():
        if node.op_type == "BitCast":
            model.opset_imports[""] = max(model.opset_imports[""], _OPSET_OF_BITCAST)
        for y in node.outputs:
            if not y.is_graph_output():  # Some are wrong, such as the rank after a shift.
                y.shape = y.type = None
    rewrite(model, {"Reshape": _reshape, "Div": _div, "MaxPool": _pool, "AveragePool": _pool})


def _reshape(op: Builder, x: Value, shape: Value, **_: int) -> list[Value] | None:
    """jax2onnx adds axes by a `Reshape` that reads a size of 0 as "the input's own size"."""
    return op.again(x, shape, allowzero=1) if "bcast_reshape" in op.node.outputs[0].name else None


def _div(op: Builder, size: Value, divisor: Value) -> Value | None:
    """jax2onnx rounds a division of sizes toward zero, which breaks JAX's `-(-n // 2)`."""
    if "dimexpr_div" not in op.node.outputs[0].name:
        return None
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def _pool(op: Builder, x: Value, **options: Any) -> Value | None:
    """jax2onnx puts two axes of size 1 in front, and so pools over more axes than ONNX's three."""
    rank = len(options["kernel_shape"])
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0}
    lists = {name: options[name] for name in neutral if name in options}
    idle = [
        a for a in range(rank) if all(set(v[a::rank]) == {neutral[k]} for k, v in lists.items())
    ]
    if rank <= 3 or len(idle) < 2:
        return None
    order = [idle[0], idle[-1], *(a for a in range(rank) if a not in (idle[0], idle[-1]))]
    for name, values in lists.items():
        options[name] = [values[i + a] for i in range(0, len(values), rank) for a in order[2:]]
    (pooled,) = op.again(op.Transpose(op.Squeeze(x, [0, 1]), perm=order), **options)
    return op.Unsqueeze(op.Transpose(pooled, perm=[*map(order.index, range(rank))]), [0, 1])
