"""The check goes where the example does not: far-out floats, NaN, empty axes, rare branches."""

import contextlib
import operator
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.export._formats import runtimes
from kerasutils.export.portable import Export, Work
from tests.export.runtimes import (
    NATIVE,
    every_format_onnx_first,
    formats,
    only_onnx,
    onnx_first,
    quick_on,
    traced_as,
)
from tests.helpers import Fn, assert_close, randn

cheaply = quick_on("tensorflow")
X = randn(2, 3)


def identity(x):
    return x


def fails(serve, x):
    try:
        return np.isnan(serve(x)).all()
    except Exception:
        return True


def first_and_last_maximum(x):
    return ops.argmax(x, 1), 2 - ops.argmax(ops.flip(x, 1), 1)


@cheaply
@only_onnx
@pytest.mark.parametrize(
    ("traced", "eager", "where"),
    [
        (lambda x: ops.maximum(x, -15.0), identity, "about 10:"),
        (lambda x: ops.minimum(x, 1e5), identity, "all sizes"),
        (lambda x: ops.where(x > 0, 1.0, -1.0), ops.sign, "all 0"),
        (lambda x: ops.floor(x + 0.5), ops.round, "whole and half"),
        (*(lambda x, i=i: first_and_last_maximum(x)[i] for i in (1, 0)), "all 0"),
    ],
    ids=["tail", "huge", "zero", "half", "tie"],
)
def test_a_fault_at_unusual_floats_is_found(export, traced, eager, where):
    with pytest.raises(ValueError, match=f"differs from the live one on [^:]*{where}.* `values`"):
        export(traced_as(traced, eager), X)


@cheaply
@only_onnx
@pytest.mark.parametrize(("limit", "served"), [(1e8, 1e6), (1e20, 1e18), (1e35, 1e30)])
def test_a_file_that_is_wrong_only_for_huge_floats_fails_on_them(export, limit, served):
    serve = export(traced_as(lambda x: ops.minimum(x, limit), identity), X)
    assert_close(serve(np.float32([[served, np.nan, -1]])), [[served, np.nan, -1]], equal_nan=True)
    assert fails(serve, np.float32([[2 * limit, 0, 0]]))
    assert any(f"floats beyond {served:g}" in line for line in serve.report.refuses)


@cheaply
@only_onnx
def test_a_sum_that_overflows_only_in_the_runtimes_order_is_not_served(export):
    model = Fn(lambda x: ops.sum(x, 1))
    serve, rng = export(model, randn(2, 8), dynamic_axes=[1]), np.random.default_rng(0)
    for x in np.float32(rng.uniform(-2e38, 2e38, (60, 1, 13))):
        expected = ku.constant_value(model(x))
        assert fails(serve, x) or not np.isfinite(expected) or np.isfinite(serve(x))


@cheaply
@formats("onnx", "openvino", "litert")
@pytest.mark.parametrize("dtype", ["bool", "int32"])
@pytest.mark.parametrize("reduce", [ops.max, ops.softmax])
def test_a_wholly_masked_row_gets_the_models_answer_or_an_error(export, reduce, dtype):
    model = Fn(lambda x: reduce(ops.where(ops.cast(x[1], "bool"), x[0], -np.inf), 1))
    serve = export(model, [X, np.ones((2, 3), dtype)])
    partly, wholly = ([X, np.array([[1, 0, 1], [n, 0, 0]], dtype)] for n in (1, 0))
    assert_close(serve(partly), model(partly))
    assert fails(serve, wholly) or not np.isfinite(serve(wholly)[1]).any()


@formats("litert")
def test_a_runtime_that_makes_nan_of_a_huge_float_fails_on_it(export):
    model = Fn(lambda x: ops.tanh(2 * ops.sigmoid(x)))  # LiteRT's sigmoid is NaN from 1e28 on.
    serve, x = export(model, X), np.float32([[-1e29, 1, 2]])
    assert fails(serve, x) or np.allclose(serve(x), model(x))


@cheaply
@only_onnx
def test_a_mask_that_is_all_true_in_the_example_is_varied(export):
    ignores_it = traced_as(
        lambda x: ops.where(x[1], x[0], x[0]), lambda x: ops.where(x[1], x[0], 0)
    )
    with pytest.raises(ValueError, match="on the example redrawn"):
        export(ignores_it, [X, np.ones((2, 3), bool)])


@pytest.mark.slow
@formats("litert")
@pytest.mark.parametrize("key", [np.s_[None, None], np.s_[:, None, ..., None, 0, None]], ids=str)
def test_new_axes_export_to_litert(export, key):
    serve, x = export(Fn(lambda x: x[key]), randn(2, 4, 3), dynamic_axes=[1]), randn(3, 5, 3)
    assert_close(serve(x), x[key])


@pytest.mark.slow
@formats("litert")
def test_causal_attention_and_cumprod_export_to_litert(export):
    x = keras.Input((None, 3))
    model = keras.Model(x, L.MultiHeadAttention(1, 2)(x, ops.cumprod(x, 1), use_causal_mask=True))
    assert_close(export(model, randn(2, 4, 3))(x := randn(3, 7, 3)), model(x))


@cheaply
@only_onnx
def test_far_out_floats_get_no_more_tolerance_than_others(export):
    wrong = traced_as(lambda x: ops.where(ops.abs(x) > 30, x * 1.0008, x), identity)
    with pytest.raises(ValueError, match="differs from the live one on floats"):
        export(keras.Sequential([L.Dense(8), wrong]), X)


@only_onnx
@pytest.mark.backends("jax", reason="only XLA ranks a NaN by its sign")
def test_a_nan_with_a_minus_sign_is_ranked_as_the_model_does_or_refused(export):
    model, x = Fn(lambda x: ops.top_k(x, 1)[0]), np.float32([[1, -np.nan, 2]])
    serve = export(model, X, dynamic_axes={0: None})
    assert fails(serve, x) or serve(x) == model(x)


@cheaply
@only_onnx
def test_floats_stay_within_their_declared_range(export):
    model = traced_as(lambda x: ops.clip(x, -9.0, 9.0), identity)
    assert_close(export(model, X, values={"input_0": (-9, 9)})(3 * X), 3 * X)
    with pytest.raises(ValueError, match="outside its `values`"):
        export(model, X, values={"input_0": (0, 9)})
    with pytest.raises(TypeError, match="must be a pair"):
        export(model, X, values={"input_0": range(9)})


@cheaply
@only_onnx
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_a_model_that_is_unstable_or_overflows_far_out_is_not_refused(export, dtype):
    norm = L.LayerNormalization(epsilon=1e-12) if dtype == "float32" else L.Identity()
    layers = [L.Dense(8, dtype=dtype), norm, L.Dense(3, "softmax", dtype=dtype)]
    assert export(keras.Sequential([keras.Input((3,)), *layers]), X).report.probes > 20


@pytest.mark.slow_on("jax", "torch")
@only_onnx
def test_the_order_of_saturated_values_is_no_mismatch(export):
    def best(squash):
        return lambda x: ops.argmax(squash(x), 1)

    def flushed(x):
        return ops.where(x < -30, 0.0, ops.sigmoid(x))

    assert export(traced_as(best(flushed), best(ops.sigmoid)), X).report.probes > 20


@cheaply
@only_onnx
def test_a_threshold_on_a_sigmoid_is_no_mismatch(export):
    model = keras.Sequential([L.Dense(4, "sigmoid"), Fn(lambda p: ops.cast(p > 0.5, "int32"))])
    assert_close(export(model, X)(3 * X), model(3 * X))


@formats("openvino")
def test_a_mask_is_summed_although_large_integers_would_round(export):
    serve = export(Fn(lambda mask: ops.sum(mask, 1)), mask := np.int32([[1, 1, 0], [1, 0, 0]]))
    assert_close(serve(mask), np.int32([2, 1]))
    large = mask * 123_456_789
    assert fails(serve, large) or (serve(large) == large.sum(1)).all()


def filled(x):
    return ops.where(ops.isnan(x), 0.0, x)


@cheaply
@every_format_onnx_first
def test_a_file_that_would_hide_a_nan_fails_on_it(export):
    serve = export(traced_as(filled, identity), X)
    assert "when `input_0` holds NaN" in serve.report.refuses
    assert fails(serve, np.float32([[1, np.nan, 2]]))
    assert_close(serve(np.float32([[1, np.inf, 2]])), np.float32([[1, np.inf, 2]]))


@cheaply
@only_onnx
def test_a_model_that_fills_missing_values_serves_them(export):
    model, x = keras.Sequential([keras.Input((4, 1)), Fn(filled), L.GRU(2)]), randn(2, 4, 1)
    serve = export(model, x)
    x[0, 2] = np.nan
    assert_close(serve(x), model(x), 1e-4)


@pytest.mark.slow
@only_onnx
def test_a_file_that_would_loop_for_ever_on_a_nan_fails_on_it(export, monkeypatch):
    def halved(read):
        return lambda x: ku.smart_while(lambda x: ~ops.all(read(x) < 1), lambda x: x / 2, x)

    monkeypatch.setattr("kerasutils.export._verify._SPARE_SECONDS", 2)
    serve = export(traced_as(halved(identity), halved(filled)), X, dynamic_axes={0: None})
    assert fails(serve, X * np.nan)


@pytest.mark.backends("tensorflow")
def test_tensorflows_eager_ops_are_counted():
    x = ops.ones((3, 4))
    with backend.part(Export).metering(work := Work(max_steps=9)):
        x @ ops.transpose(x)
    x + x
    assert (2 <= work.steps <= 4, work.largest) == (True, 12)


@cheaply
@only_onnx
def test_a_nan_that_is_born_inside_may_not_be_lost(export):
    with pytest.raises(ValueError, match=r"negated: .*not nan"):
        export(traced_as(lambda x: filled(ops.sqrt(x)), ops.sqrt), np.abs(X))


@cheaply
@every_format_onnx_first
def test_an_empty_length_gives_the_models_answer_or_an_error(export):
    def mean(least):
        def call(x):
            return ops.sum(x, 1) / ops.maximum(ops.sum(ops.ones_like(x), 1), least)

        return call

    serve = export(traced_as(mean(1.0), mean(0.0)), X, dynamic_axes=[1])
    assert "when axis 1 of `input_0` has size 0" in serve.report.refuses
    assert fails(serve, randn(2, 0))


@pytest.mark.slow
@only_onnx
def test_attention_on_an_empty_batch_does_not_end_the_serving_process(export):
    x = keras.Input((None, 4), name="x")
    model = keras.Model(x, L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    code = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]); "
        "session.run(None, {'x': numpy.ones((0, 5, 4), 'float32')})"
    )
    path = export(model, randn(2, 5, 4)).report.path
    assert subprocess.run([sys.executable, "-c", code, path], capture_output=True).returncode >= 0


@cheaply
def test_a_crash_ends_one_call_of_an_isolated_runtime(tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert").mkdir()
    (tmp_path / "ai_edge_litert/__init__.py").touch()
    (tmp_path / "ai_edge_litert/interpreter.py").write_text(
        "import os\n"
        "class Interpreter:\n"
        "    def __init__(self, model_content): pass\n"
        "    def __call__(self, x): return os.abort() if x < 0 else {'y': 1 / x}\n"
        "    def get_signature_runner(self): return self\n"
        "    get_input_details = get_output_details = dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model").touch()
    artifact = runtimes.load_isolated(runtimes.load_litert, tmp_path / "model")
    with contextlib.closing(artifact):
        with pytest.raises(runtimes.Crash):
            artifact.run({"x": -1}, ["y"])
        with pytest.raises(RuntimeError, match="division by zero"):
            artifact.run({"x": 0}, ["y"])
        assert artifact.run({"x": 4}, ["y"]) == [0.25]


LOWEST = np.int32([[-(2**31), -1]])


@every_format_onnx_first
@pytest.mark.parametrize("divide", [operator.mod, operator.floordiv], ids=["%", "//"])
def test_the_lowest_integer_by_minus_one_gives_the_models_answer_or_an_error(export, divide):
    model = Fn(lambda n: divide(n[:, 0], ops.where(n[:, 1] == 0, 1, n[:, 1])))
    serve = export(model, np.int32([[7, 2]]), dynamic_axes={0: None})
    with contextlib.suppress(RuntimeError):
        assert_close(serve(LOWEST), model(LOWEST))


@formats("torch")
def test_a_truncating_division_of_the_lowest_integer_ends_no_process(export):
    model = Fn(lambda n: n[:, 0].div(n[:, 1], rounding_mode="trunc"))
    assert export(model, np.int32([[7, 2]]), dynamic_axes={0: None})(LOWEST) == LOWEST[0, 0]


@cheaply
@only_onnx
def test_a_file_that_is_wrong_at_the_lowest_integer_fails_there(export):
    model = traced_as(lambda n: ops.maximum(n, 1 - 2**31), identity)
    serve = export(model, np.int32([[1, 2]]))
    assert_close(serve(LOWEST // 2), LOWEST // 2)
    assert fails(serve, LOWEST)
    assert not export(model, np.int32([[1, 2]]), values=range(-9, 9)).report.refuses


@pytest.mark.slow
@formats(NATIVE)
@pytest.mark.backends("jax", reason="only it compiles the live model")
def test_a_loop_over_nothing_but_an_empty_batch_does_not_end_the_export(export):
    model = Fn(lambda x: ops.while_loop(lambda x: ops.any(x > 1), lambda x: x / 2, x))
    assert_close(export(model, X)(9 * X), model(9 * X))


def test_a_call_of_several_arguments_is_told_what_to_do(tmp_path):
    class Scaled(keras.Layer):
        def call(self, x, scale, training=False):
            return x * scale

    with pytest.raises(TypeError, match=r"takes \['x', 'scale'\]. Take one tuple"):
        ku.export_model(Scaled(), tmp_path / "m.onnx", (X, X), format="onnx")


@pytest.mark.slow
@onnx_first
@pytest.mark.backends("torch", reason="only there is a traced input narrowed in some ops alone")
def test_an_integer_that_keras_would_cut_gets_no_answer(export):
    serve = export(Fn(lambda t: t - ops.min(t, 1, keepdims=True)), t := np.int64([[5, 9]]))
    assert serve(t).tolist() == [[0, 4]]
    assert fails(serve, t + 2**40)


@pytest.mark.slow
@formats("onnx", "openvino", "litert")
@pytest.mark.parametrize("make", [lambda: L.Conv1D(2, 5), lambda: L.AveragePooling1D(5)])
def test_a_window_that_does_not_fit_gives_no_answer(export, make):
    model = keras.Sequential([keras.Input((None, 1)), make(), L.GlobalAveragePooling1D()])
    assert fails(export(model, randn(2, 9, 1)), randn(2, 4, 1))


def is_rare(x):
    return ops.max(x) == 77


def rare_index(x):
    return 2 * ops.cast(is_rare(x), "int32")


@ku.autograph
def converted_if(x, rare):
    if is_rare(x):
        x = rare(x)
    return x


CONSTRUCTS = {
    "cond": lambda x, rare: ku.smart_cond(is_rare(x), lambda: rare(x), lambda: x),
    "nested": lambda x, rare: ku.smart_cond(
        is_rare(x), lambda: ku.smart_cond(ops.min(x) == 76, lambda: rare(x), lambda: -x), lambda: x
    ),
    "case": lambda x, rare: ku.smart_case([(~is_rare(x), lambda: x)], lambda: rare(x)),
    "switch": lambda x, rare: ku.smart_switch(
        rare_index(x), [lambda: x, lambda: -x, lambda: rare(x)]
    ),
    "route": lambda x, rare: ku.smart_route(x[:, 0] == 77, [ops.negative, rare], x),
    "loop": lambda x, rare: ku.smart_while(is_rare, rare, x),
    "size": lambda x, rare: ku.smart_cond(ku.dim_size(x, 1) > 10**5, lambda: rare(x), lambda: x),
    "autograph": converted_if,
}


@onnx_first
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=cheaply if x in ("cond", "route") else pytest.mark.slow)
        for x in CONSTRUCTS
    ],
)
def test_a_branch_that_no_input_takes_is_forced(export, name):
    def model(error):
        def rare(x):
            return x + (error if current_target().is_export else 0) + 1

        return Fn(lambda x: CONSTRUCTS[name](x, rare))

    options = {"dynamic_axes": {0: None, 1: "n" if name == "size" else None}}
    report = export(model(0.0), X, **options).report
    assert not [line for line in report.left_out if "No input took" in line]
    with pytest.raises(ValueError, match=r"differs from the live one .* if it is made to take"):
        export(model(0.5), X, **options)


@cheaply
@every_format_onnx_first
def test_a_branch_that_cannot_be_forced_raises_unless_an_example_takes_it(export, tmp_path):
    def call(x):
        return ku.smart_cond(is_rare(x), lambda: -ku.error_if(x, ~is_rare(x), "no"), lambda: x)

    place = f"`true_fn` of the layer `odd` .{__file__}:{call.__code__.co_firstlineno + 1}"
    model, rare, options = Fn(call, name="odd"), X * 0 + 77, {"dynamic_axes": {0: None}}
    with pytest.warns(UserWarning, match=place):
        serve = export(model, X, **options)
    assert_close(serve(X), X)
    assert fails(serve, rare)
    files = (file for file in tmp_path.rglob("*") if file.is_file())
    assert not any(__file__.encode() in file.read_bytes() for file in files)
    assert_close(export(model, X, more_examples=[rare], **options)(rare), -rare)


@ku.autograph
def raising_if_rare(x):
    if is_rare(x):
        raise ValueError("too rare")
    return x


@cheaply
@only_onnx
def test_a_branch_that_only_raises_needs_no_warning(export):
    serve = export(Fn(raising_if_rare), X, dynamic_axes={0: None})
    with pytest.raises(Exception, match="too rare"):
        serve(X * 0 + 77)


@cheaply
@only_onnx
def test_a_forced_branch_gets_far_out_floats_too(export):
    def model(rare):
        return lambda x: CONSTRUCTS["cond"](x, rare)

    with pytest.raises(ValueError, match=r"on floats of .* if it is made to take"):
        export(traced_as(model(lambda x: ops.maximum(x, -50.0)), model(identity)), X)


@ku.autograph
def running_sums(x):
    total, totals = x[:, 0], []
    for i in range(1, ops.shape(x)[1]):
        total = total + x[:, i]
        totals.append(total)
    for earlier in totals[::-1]:
        total = total / 2 + earlier
    return total


@pytest.mark.slow
@only_onnx
def test_a_loop_that_every_input_ran_is_not_called_untaken(export):
    report = export(Fn(running_sums), X, dynamic_axes={1: "n"}, sizes={"n": range(2, 6)}).report
    assert not [line for line in report.left_out if "No input took" in line]


@cheaply
@only_onnx
def test_a_size_that_is_too_large_to_try_is_named(export):
    report = export(L.Rescaling(2), randn(2, 2, 2**14), dynamic_axes=[1]).report
    assert any("axis 1 of `input_0` has size 257" in line for line in report.left_out)


@quick_on("torch")
@formats(NATIVE)
def test_with_a_gpu_only_the_example_runs_on_it(export, monkeypatch):
    """An index past a table of positions would ruin torch's CUDA context."""

    @contextlib.contextmanager
    def device(name):
        devices.append(name)
        yield
        devices.pop()

    def call(x):
        if not ku.is_symbolic_tensor(x) and devices != ["cpu:0"]:
            on_gpu.add(tuple(x.shape))
        return x

    devices, on_gpu = [], set()
    monkeypatch.setattr(backend.runtime, "is_gpu_available", lambda: True)
    monkeypatch.setattr(keras, "device", device)
    export(Fn(call), X, dynamic_axes=[1])
    assert on_gpu == {X.shape}


@cheaply
@only_onnx
def test_the_error_for_bfloat16_names_the_dtype_to_use(export):
    with pytest.raises(ValueError, match='policy is "float32"'):
        export(L.Dense(2, dtype="mixed_bfloat16"), X)


@cheaply
@only_onnx
def test_an_error_is_a_few_lines(export, monkeypatch):
    def dump(job):
        raise RuntimeError("graph():\n" + "%x = call(%y)\n" * 5000 + "the reason")

    part = backend.part(Export)
    monkeypatch.setattr(part, "onnx", [part.onnx[0]._replace(write=dump)])
    with pytest.raises(ValueError, match="the reason") as caught:
        export(L.Dense(2), X)
    assert len(str(caught.value)) < 900


@pytest.mark.backends("jax", reason="only it compiles the live model")
def test_a_python_loop_over_a_length_is_not_compiled_at_long_lengths():
    traced = []

    def total(weights, x):
        traced.extend([len(x)] * ku.is_symbolic_tensor(x))
        return sum(x[i] for i in range(len(x)))

    run = backend.part(Export).runner(total)
    answers = [int(run(Work(), {}, ops.ones(n))) for n in (3, 3, 4, 60, 200)]
    assert (answers, traced) == ([3, 3, 4, 60, 200], [3, 4, 60])


@formats("openvino", "litert", slow=["litert"])
def test_a_nan_that_arises_from_a_row_of_padding_passes_a_relu(export):
    layers = [L.Masking(-9.0), L.GlobalAveragePooling1D(), L.Dense(4, "relu"), L.Dense(2)]
    model = keras.Sequential([keras.Input((3, 2)), *layers])
    serve, x = export(model, randn(2, 3, 2)), randn(2, 3, 2, seed=1)
    assert_close(serve(x), model(x))
    assert fails(serve, np.full((1, 3, 2), -9, "float32"))
