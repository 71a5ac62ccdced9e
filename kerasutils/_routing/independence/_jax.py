"""Reading a jaxpr for the proof that rows are independent."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal

from kerasutils._routing.independence import proof
from kerasutils._routing.independence.proof import Kind, Op, Value, inlined_loop, merged
from kerasutils._routing.independence.watching import NotIndependent, check_arithmetic, watching
from kerasutils.backends import backend
from kerasutils.backends.jax.internals import carry_range
from kerasutils.backends.portable.loops import Flat, Step, floats
from kerasutils.backends.trace import Slot

_ON_MATRICES = "cholesky eig eigh geqrf householder_product lu qr svd triangular_solve"
_KINDS = proof.kinds(
    batched=f"""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
    device_put digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag
    integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min mul name ne neg
    nextafter not or polygamma population_count pow real reduce_precision rem round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square stage stop_gradient sub tan tanh xor zeta
    argmax argmin conv_general_dilated dot_general reduce reduce_prod reduce_sum reduce_xor
    concatenate dynamic_slice dynamic_update_slice pad rev slice split squeeze stack transpose
    unstack gather scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub
    cumlogsumexp cummax cummin cumprod cumsum fft sort top_k
    reduce_window reduce_window_max reduce_window_min reduce_window_sum
    random_fold_in random_seed random_unwrap random_wrap
    lu_pivots_to_permutation {_ON_MATRICES}
    """,
    broadcast="broadcast_in_dim iota random_split tile",
    random="random_bits random_gamma",
    extreme="reduce_and reduce_max reduce_min reduce_or",
    reshape="reshape",
)
_MOVES = "broadcast_in_dim convert_element_type device_put reshape stage"
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# The parameters that only say what shapes the results have.
_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes", "sizes", "reps")


class Reader(proof.Reader):
    def trace(self, function: Step, examples: Flat, rows: int) -> list[Value]:
        specs = [jax.core.ShapedArray((rows, *x.shape[1:]), x.dtype) for x in examples]
        with watching(Tracer, "shape", "size", indexers=(Tracer, _at_type())):
            traced = jax.make_jaxpr(lambda arguments: function(arguments))(specs)
        return _read(traced, [Value(x.shape, position=i) for i, x in enumerate(specs)])


def _at_type() -> type:
    return type(jax.device_put(np.zeros(0)).at)


def _read(jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*map(_constant, consts), *arguments], strict=True))

    def value(x: Any) -> Value:
        return _constant(x.val) if isinstance(x, Literal) else values[x]

    for equation in jaxpr.eqns:
        results = _results(equation, list(map(value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(value, jaxpr.outvars))


def _constant(x: Any) -> Value:
    if isinstance(x, jax.Array):
        return Value(x.shape, captured=x)
    return Value(np.shape(x), constant=np.asarray(x))


def _results(equation: Any, inputs: list[Value]) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    if name == "custom_vjp_call" and not _in_gradient.get():
        results = _read(params["call_jaxpr"], inputs)
        gradients = _gradients(equation, inputs, results)
        return [proof.with_gradients(y, gradients) for y in results]
    if name in _CALLS:
        return _read(params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "optimization_barrier":
        return [merged(name, [x], inputs) for x in inputs]
    if name == "cond":
        branches = [_read(branch, inputs[1:]) for branch in params["branches"]]
        return [merged(name, options, inputs[:1]) for options in zip(*branches, strict=True)]
    if name == "while":
        return _while(params, inputs)
    if name == "scan":
        return _scan(params, inputs, *carry_range(equation))
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        own = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return _read(params["jaxprs"].solve, own + inputs[sum(lengths) :])
    shapes = [getattr(y.aval, "shape", ()) for y in equation.outvars]
    if not any(shapes) and all(x.constant is not None for x in inputs):
        # The result may have been folded, to choose a branch, and be of no further use.
        check_arithmetic(name, [1, *(x.constant for x in inputs)], None, False)
    if name == "gather" or name.startswith(("scatter", "dynamic_")):
        inputs, along = _indexing(params, inputs)
    else:
        along = _along(name, params, inputs[0].shape if inputs else (), shapes[0] if shapes else ())
    options = {key: str(x) for key, x in params.items() if key not in _SIZES}
    op = Op(name, _KINDS.get(name, Kind.UNKNOWN), inputs, along, options)
    return [Value(shape, op, i) for i, shape in enumerate(shapes)]


_in_gradient = Slot(False)  # A rule calls its own function again.


def _gradients(equation: Any, inputs: list[Value], results: list[Value]) -> list[Value]:
    """Read a custom gradient. The results stand in for their own gradients."""
    primitive, count = equation.primitive, len(inputs)

    def call(xs: Flat) -> Flat:
        return primitive.bind(*xs, **primitive.get_bind_params(equation.params))

    def pulled_back(values: Flat) -> Flat:
        return backend.loops.vjp(call, values[:count], floats(values[count:]))[1]

    specs = [x.aval for x in (*equation.invars, *equation.outvars)]
    try:
        traced = jax.make_jaxpr(pulled_back)(specs)
    except NotImplementedError:  # Its author says that no training can use it.
        return []
    except Exception as error:
        raise NotIndependent(f"has a custom gradient that fails with {error!r}") from error
    with _in_gradient.holding(True):
        return _read(traced, inputs + results)


def _while(params: dict, inputs: list[Value]) -> list[Value]:
    a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def step(state: list[Value]) -> list[Value]:
        goes_on = _read(params["cond_jaxpr"], inputs[:a] + state)
        return _read(params["body_jaxpr"], inputs[a:b] + state) + goes_on

    return inlined_loop("while", inputs[b:], step)[:-1]


def _scan(params: dict, inputs: list[Value], a: int, b: int) -> list[Value]:
    if a == b:  # With no carry it is a map, which may go along the rows.
        xs = inputs[a:]
        ys = _read(params["jaxpr"], inputs[:a] + [Value(x.shape[1:], position=-1) for x in xs])
        return [Value((params["length"], *y.shape), Op("scan", Kind.BATCHED, [y, *xs])) for y in ys]

    def moved(x: Value, shape: tuple) -> Value:
        return Value(shape, Op("scan", Kind.BATCHED, [x], options=params["length"]))

    slices = [moved(x, x.shape[1:]) for x in inputs[b:]]
    results = inlined_loop(
        "scan", inputs[a:b], lambda state: _read(params["jaxpr"], inputs[:a] + state + slices)
    )
    return [moved(y, (params["length"],) * (i >= b - a) + y.shape) for i, y in enumerate(results)]


def _along(name: str, params: dict, shape: tuple, result: tuple) -> Sequence[Any]:
    if name.startswith("cum") or name in ("sort", "top_k", "iota"):
        return [(shape or result)[params.get("dimension", params.get("axis", -1))]]
    if name.startswith("reduce_window"):
        spans = zip(params["window_dimensions"], params["padding"], strict=True)
        return [n for n, span in zip(shape, spans, strict=True) if span != (1, (0, 0))]
    if name == "pad":
        return [n for n, pads in zip(shape, params["padding_config"], strict=True) if any(pads)]
    if name == "conv_general_dilated":
        return [shape[axis] for axis in params["dimension_numbers"].lhs_spec[1:]]
    if name in ("rev", "reshape"):  # A reshape with `dimensions` transposes first.
        return [shape[axis] for axis in params["dimensions"] or ()]
    if name == "fft":
        return shape[-len(params["fft_lengths"]) :]
    if name == "tile":
        return proof.tiled_sizes(shape, result)
    return shape[-2:] if name in _ON_MATRICES.split() else ()


def _indexing(params: dict, inputs: list[Value]) -> tuple[list[Value], Sequence[Any]]:
    """Give the inputs that matter to a read or a write at indices, and its `Op.along`."""
    (x, *others), numbers = inputs, params.get("dimension_numbers")
    updates = [] if "slice_sizes" in params else [others.pop(0 if numbers is None else 1)]
    window = list(updates[0].shape if updates else params["slice_sizes"])
    if numbers is None:  # A start on an axis that is taken whole is clamped to 0.
        starts = [start for i, start in enumerate(others) if window[i] != x.shape[i]]
        return [x, *updates, *starts], proof.partly_covered(x.shape, window)
    if updates:
        window = [window[i] for i in numbers.update_window_dims]
        for i in sorted([*numbers.inserted_window_dims, *numbers.operand_batching_dims]):
            window.insert(i, 1)
    axes = numbers.scatter_dims_to_operand_dims if updates else numbers.start_index_map
    columns = dict(zip(axes, _columns(others[0], len(axes)), strict=True))
    own = [i for i, column in columns.items() if window[i] == 1 and _is_range(column, x.shape[i])]
    for i in [*own, *numbers.operand_batching_dims]:
        window[i] = x.shape[i]
    indices = [column for i, column in columns.items() if i not in own]
    return [x, *updates, *indices], proof.partly_covered(x.shape, window)


def _columns(indices: Value, count: int) -> Sequence[Value]:
    """Give the index for each of `count` axes, if `indices` is joined from those."""
    parts = indices.op.inputs if indices.op and indices.op.name == "concatenate" else []
    is_split = [x.shape for x in parts] == [(*indices.shape[:-1], 1)] * count
    return parts if is_split else [indices] * count


def _is_range(x: Value, length: Any) -> bool:
    """Like `proof.is_range`, through the ops with which `jnp` prepares an index."""
    while (op := x.op) and op.name in ("broadcast_in_dim", "select_n"):
        x, test = op.inputs[op.name == "select_n"], op.inputs[0].op
        # It adds the length to the negative indices, of which a range has none.
        is_sign_test = test and test.name == "lt" and test.inputs[1].constant == 0
        if op.name == "select_n" and not (test and is_sign_test and test.inputs[0] is x):
            return False
    return op.along == [length] if op and op.name == "iota" else proof.is_range(x, length, _MOVES)
