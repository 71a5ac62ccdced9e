"""What onnxruntime gets wrong in a standard op, against NumPy. No converter takes part."""

import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasutils.export._onnx import repairs
from kerasutils.export._onnx.graphs import onnx_ir
from tests.helpers import assert_close, randn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.slow_on("tensorflow", "jax")
bare_too = pytest.mark.parametrize(
    "is_repaired", [True, pytest.param(False, marks=pytest.mark.xfail(reason="onnxruntime's"))]
)


def graph_of(text, arrays, is_repaired=True, **constants):
    """Make a model of nodes in ONNX's text form, from `x0`, `x1` and so on to `y`."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g () => (float y) {{ {text} }}'
    )
    model.graph.output[0].ClearField("type")
    for number, x in enumerate(arrays):
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        port = onnx.helper.make_tensor_value_info(f"x{number}", kind, [None] * x.ndim)
        model.graph.input.append(port)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, constants.values(), constants))
    if is_repaired:
        repairs.repair(model := onnx_ir().from_proto(model))
        model = onnx_ir().to_proto(model)
    return model


def run(text, *arrays, **options):
    session = onnxruntime.InferenceSession(graph_of(text, arrays, **options).SerializeToString())
    return session.run(None, {f"x{number}": x for number, x in enumerate(arrays)})[0]


def with_gaps(*shape):
    x, rng = randn(*shape), np.random.default_rng(0)
    x.flat[rng.choice(x.size, 9, replace=False)] = [math.nan, math.inf, -math.inf] * 3
    return x


X, AXIS = with_gaps(3, 4, 10), np.int64([2])
ON_NAN = {
    "y = ReduceMax<keepdims=0>(x0, axis)": X.max(2),
    "y = ReduceMin<keepdims=0>(x0, axis)": X.min(2),
    "y = ArgMax<axis=2, keepdims=0>(x0)": X.argmax(2),
    "y = ArgMin<axis=2, keepdims=0>(x0)": X.argmin(2),
    "y = MaxPool<kernel_shape=[5], strides=[5]>(x0)": X.reshape(3, 4, 2, 5).max(3),
}


@bare_too
@pytest.mark.parametrize("text", ON_NAN)
def test_an_extreme_keeps_nan_and_nothing_else_changes(text, is_repaired):
    assert_close(run(text, X, is_repaired=is_repaired, axis=AXIS), ON_NAN[text], equal_nan=True)


def test_a_nan_in_a_ranking_fails():
    """onnxruntime 1.32 ranks it first, and 1.30 among the numbers."""
    with pytest.raises(Exception, match="may hold a NaN"):
        run("y, order = TopK(x0, count)", X, is_repaired=True, count=np.int64([10]))


@bare_too
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_row_is_nan_from_its_first_missing_step_on(kind, gates, is_repaired):
    x, text = randn(5, 4, 2), f"y = {kind}<hidden_size=3>(x0, kernel, recurrent, bias)"
    weights = {"kernel": randn(1, gates * 3, 2), "recurrent": randn(1, gates * 3, 3, seed=1)}
    weights["bias"] = randn(1, gates * 6)
    x[1, 3, 0] = 1e30
    expected = run(text, x, is_repaired=False, **weights)
    # One infinity only saturates the gates. Two meet with opposite signs in some of them.
    x[2, 1, 0], x[3, 2], x[1, 3, 0] = math.nan, math.inf, math.inf
    expected[2:, :, 1] = expected[3:, :, 2] = math.nan
    assert_close(run(text, x, is_repaired=is_repaired, **weights), expected, equal_nan=True)


POOLED = "c = Conv(x0, kernel) r = Relu(c) p = MaxPool<kernel_shape=[2], strides=[2]>(r) "


def test_a_pooled_convolution_is_checked_at_its_input():
    text, kernel = POOLED + "y = Neg(p)", randn(2, 4, 1)
    assert "If" not in [node.op_type for node in graph_of(text, [X], kernel=kernel).graph.node]
    x = randn(3, 4, 10)
    assert_close(run(text, x, kernel=kernel), run(text, x, is_repaired=False, kernel=kernel))
    with pytest.raises(Exception, match="which that op would hide"):
        run(text, X, kernel=kernel)


@bare_too
@pytest.mark.parametrize("depth", [1, 2, 9])
@pytest.mark.parametrize(("size", "weight"), [(1e38, 4), (1e20, 1e20)])
def test_an_overflow_inside_a_pooled_convolution_is_not_hidden(size, weight, depth, is_repaired):
    """Two products overflow with opposite signs, although the input's sum is finite."""
    x, same = np.zeros((1, 2, 4), "float32"), np.eye(2, dtype="float32")[..., None]
    x[0, :, 0] = size
    text = "".join(f"x{n + 1}_ = Conv(x{n}{'_' * bool(n)}, same) " for n in range(depth))
    text += f"large = Mul(x{depth}_, weight) c = Conv(large, kernel) "
    text += "y = MaxPool<kernel_shape=[2], strides=[2]>(c)"
    constants = {"same": same, "weight": np.float32(weight), "kernel": np.float32([[[1], [-1]]])}
    try:
        assert np.isnan(run(text, x, is_repaired=is_repaired, **constants)[0, 0, 0])
    except onnxruntime.capi.onnxruntime_pybind11_state.Fail as error:
        assert "which that op would hide" in str(error)  # noqa: PT017


def test_a_pooled_convolution_whose_gaps_are_filled_still_serves_them():
    text, kernel = POOLED + "lost = IsNaN(p) y = Where(lost, filler, p)", randn(2, 4, 1)
    with np.errstate(invalid="ignore"):
        pooled = np.maximum(kernel[..., 0] @ X, 0).reshape(3, 2, 5, 2).max(3)
    served = run(text, X, kernel=kernel, filler=np.array(-1, "float32"))
    assert_close(served, np.where(np.isnan(pooled), -1, pooled).astype("float32"), 1e-5)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("kind", "answers"), [("Mod", [0, 0, -1]), ("Div", [None, -7, -3])])
def test_the_lowest_integer_divides_by_minus_one(kind, answers, dtype):
    lowest = np.iinfo(dtype).min
    served = run(
        f"y = {kind}(x0, x1)", np.array([lowest, 7, 7], dtype), np.array([-1, -1, -2], dtype)
    )
    assert served.tolist() == [lowest if y is None else y for y in answers]


@st.composite
def einsums(draw):
    sizes = {label: draw(st.integers(0, 3)) for label in "abcde"}
    labels = st.lists(st.sampled_from(sorted(sizes)), min_size=1, max_size=4, unique=True)
    terms = ["".join(term) for term in draw(st.lists(labels, min_size=1, max_size=3))]
    used = draw(st.permutations(sorted(set("".join(terms)))))
    output, leading = "".join(used[: draw(st.integers(0, len(used)))]), draw(st.integers(0, 2))
    arrays = [randn(*[2] * leading, *map(sizes.get, term), seed=len(term)) for term in terms]
    dots = "..." * bool(leading)
    return f"{','.join(dots + term for term in terms)}->{dots}{output}", arrays


@settings(max_examples=60, derandomize=True, deadline=None)
@given(einsums())
def test_an_einsum_takes_any_sizes_and_none(case):
    equation, arrays = case
    names = ", ".join(f"x{number}" for number in range(len(arrays)))
    served = run(f'y = Einsum<equation="{equation}">({names})', *arrays)
    assert_close(served, np.asarray(np.einsum(equation, *arrays)), 1e-4)


def test_a_diagonal_of_nothing_is_an_error():
    text = 'y = Einsum<equation="bii->b">(x0)'
    assert_close(run(text, np.ones((2, 3, 3), "float32")), np.float32([3, 3]))
    with pytest.raises(Exception, match="cannot take an empty tensor"):
        run(text, np.ones((0, 3, 3), "float32"))


@pytest.mark.slow
@pytest.mark.xfail(raises=AssertionError, reason="onnxruntime dies of a signal")
@pytest.mark.parametrize(
    ("text", "arrays"),
    [
        ('y = Einsum<equation="bqf,bkf->bqk">(x0, x1)', "[ones((0, 2, 2), 'f')] * 2"),
        ("y = Div(x0, x1)", "[int32([-(2**31)]), int32([-1])]"),
    ],
)
def test_the_bare_runtime_survives(text, arrays, tmp_path):
    example = [np.ones((1, 1, 1), "float32") if "Einsum" in text else np.int32([1])] * 2
    onnx.save(graph_of(text, example, is_repaired=False), path := tmp_path / "model.onnx")
    code = "import sys, onnxruntime; from numpy import int32, ones; "
    code += (
        f"onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(zip(['x0', 'x1'], {arrays})))"
    )
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode >= 0


@bare_too
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_pooling_fails_exactly_where_its_window_does_not_fit(kind, is_repaired):
    text = "t = Transpose<perm=[0, 2, 1]>(x0) c = Conv<strides=[2], pads=[1, 0]>(t, kernel) "
    text += f"r = Relu(c) y = {kind}<kernel_shape=[3], strides=[3]>(r)"
    options = {"is_repaired": is_repaired, "kernel": randn(2, 4, 3)}
    assert run(text, randn(1, 6, 4), **options).shape == (1, 2, 1)
    with pytest.raises(Exception, match="too short for the window"):
        run(text, randn(1, 5, 4), **options)
