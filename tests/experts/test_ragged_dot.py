"""`ragged_dot` against a NumPy loop over the groups."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from kerasutils._experts.tiling import Grouped
from kerasutils.backends import backend
from tests.helpers import BACKEND, Fn, assert_close, gradients, randn, to_numpy, to_tensors
from tests.trace.failing import assert_fails

SPREADS = [[100, 1, 199], [0, 300, 0], [3, 0, 4], [0, 0, 0], [63, 64, 65]]
X, WEIGHTS, UPSTREAM = randn(300, 4), randn(3, 4, 5, seed=1), randn(300, 5, seed=2)


def spans(sizes):
    ends = np.cumsum(sizes, dtype=int)
    return enumerate(map(slice, ends - sizes, ends))


def by_hand(x, weights, sizes):
    y = np.zeros((len(x), weights.shape[2]), x.dtype)
    for group, rows in spans(sizes):
        y[rows] = x[rows] @ weights[group]
    return y


def slopes_by_hand(x, weights, sizes, upstream):
    by_weights = np.zeros_like(weights)
    for group, rows in spans(sizes):
        by_weights[group] = x[rows].T @ upstream[rows]
    return [by_hand(upstream, weights.swapaxes(1, 2), sizes), by_weights]


def product():
    return Fn(lambda three: ku.ragged_dot(*three))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backend.part(Grouped), "is_on_cpu", lambda x: False)


def test_each_group_gets_its_own_weights_however_the_rows_are_spread(mode):
    run = mode(product())
    for sizes in SPREADS:
        assert_close(run([X, WEIGHTS, np.int32(sizes)]), by_hand(X, WEIGHTS, sizes))


@pytest.mark.slow_on("jax")
@settings(max_examples=20)
@given(st.lists(st.integers(0, 9), max_size=12), st.integers(0, 3), st.integers(0, 2))
def test_any_groups_and_sizes_empty_ones_too(sizes, spare, width):
    rows = sum(sizes) + spare
    x, weights, upstream = randn(rows, width), randn(len(sizes), width, 2), randn(rows, 2, seed=1)
    assert_close(ku.ragged_dot(x, weights, sizes), by_hand(x, weights, sizes))
    found = gradients(lambda *two: ops.multiply(ku.ragged_dot(*two, sizes), upstream), x, weights)
    assert_close(found, slopes_by_hand(x, weights, sizes, upstream))


def test_fewer_rows_than_groups_and_none_at_all(mode):
    run, weights = mode(product()), randn(9, 4, 5)
    for rows, sizes in ((4, [0, 1, 0, 0, 2, 0, 0, 0, 0]), (0, [0] * 9)):
        assert_close(run([X[:rows], weights, np.int32(sizes)]), by_hand(X[:rows], weights, sizes))


def check_isolation(compiled):
    sizes, x, weights, upstream = [70, 0, 90, 100], X.copy(), randn(4, 4, 5), UPSTREAM.copy()
    weights[1] = x[70:160] = x[260:] = upstream[260:] = np.nan

    def multiply(*two):
        return ku.ragged_dot(*two, ops.array(sizes))

    assert_close(multiply(x, weights), by_hand(x, weights, sizes), equal_nan=True)
    found = gradients(
        lambda *two: ops.multiply(multiply(*two), upstream), x, weights, compiled=compiled
    )
    assert_close(found, slopes_by_hand(x, weights, sizes, upstream), 1e-4, equal_nan=True)
    assert not found[1][1].any()


def test_a_nan_stays_in_its_group_and_an_unused_group_gets_exact_zeros(jit):
    check_isolation(jit)


def test_the_form_for_a_gpu_does_the_same(as_on_a_gpu):
    check_isolation(compiled=True)
    with pytest.raises(Exception, match="must not be negative"):
        ku.ragged_dot(X, WEIGHTS, ops.array([200, 200, 0]))


@pytest.mark.backends("tensorflow")
def test_its_gradient_in_a_graph_for_any_number_of_rows(tf):
    @tf.function(input_signature=[tf.TensorSpec((None, 4)), tf.TensorSpec((3,), "int32")])
    def slopes(x, sizes):
        with tf.GradientTape() as tape:
            tape.watch(two := [x, tf.constant(WEIGHTS)])
            y = ku.ragged_dot(*two, sizes)
        return tape.gradient(y, two, tf.constant(UPSTREAM))

    for sizes in SPREADS:
        assert_close(slopes(X, sizes), slopes_by_hand(X, WEIGHTS, sizes, UPSTREAM), 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow_on("jax")
def test_half_precision_adds_up_in_float32(jit, dtype):
    def total(x, weights):
        y = ku.ragged_dot(ops.cast(x, dtype), ops.cast(weights, dtype), [4096, 0])
        assert keras.backend.standardize_dtype(y.dtype) == dtype
        return ops.cast(y, "float32")

    by_weights = gradients(total, np.ones((4096, 1), "f"), np.ones((2, 1, 1), "f"), compiled=jit)[1]
    assert by_weights.ravel().tolist() == [4096, 0]
    long = ku.ragged_dot(ops.ones((1, 4096), dtype), ops.ones((1, 4096, 1), dtype), [1])
    assert float(long[0, 0]) == 4096


@pytest.mark.backends("tensorflow", "torch", reason="JAX has no 64-bit floats by default")
def test_float64_keeps_its_digits(request):
    make = (
        request.getfixturevalue("tf").constant
        if BACKEND == "tensorflow"
        else request.getfixturevalue("torch").tensor
    )
    x, weights = X.astype("float64") + 1e-10, WEIGHTS.astype("float64")
    found = ku.ragged_dot(make(x), make(weights), SPREADS[0])
    assert_close(to_numpy(found), by_hand(x, weights, SPREADS[0]), 1e-13)


def test_sizes_that_do_not_fit_fail(mode, request):
    run = mode(product())
    for sizes in ([2, 2], [-1, 3], [2**31 - 1, 2**31 - 1]):
        given = [X[:3], WEIGHTS[:2], np.int32(sizes)]
        assert_fails(request, functools.partial(run, given), "must not be negative")


@pytest.mark.slow_on("jax")
def test_sizes_as_people_hand_them_over():
    expected, weights = by_hand(X, WEIGHTS, [3, 0, 4]), keras.Variable(WEIGHTS)
    for sizes in (
        (3, 0, 4),
        np.uint8([3, 0, 4]),
        np.int64([3, 0, 4]),
        ops.array([3, 0, 4], "int16"),
        keras.Variable([3, 0, 4], dtype="int32", trainable=False),
        [ops.array(3), 0, 4],
    ):
        assert_close(ku.ragged_dot(X, weights, sizes), expected)


@pytest.mark.parametrize(
    ("x", "weights", "sizes", "error", "message"),
    [
        (X[0], WEIGHTS, [0] * 3, ValueError, r"`x` must have the shape \(rows, in\)"),
        (X, WEIGHTS[0], [0] * 3, ValueError, "`weights` must have the shape"),
        (X, WEIGHTS, 3, ValueError, "`group_sizes` must have the shape"),
        (X[:, :3], WEIGHTS, [0] * 3, ValueError, "last axis of `x`"),
        (X, WEIGHTS, [0] * 2, ValueError, "a size for each matrix"),
        (X, WEIGHTS, [2**32 + 1, 0, 0], ValueError, "more than the rows"),
        (X, WEIGHTS, [1, -1, 0], ValueError, "must not be negative"),
        (X, WEIGHTS, [1.0, 0, 0], TypeError, "must hold integers"),
        (X, WEIGHTS, [True] * 3, TypeError, "must hold integers"),
        (X > 0, WEIGHTS, [0] * 3, TypeError, "`x` must hold floats"),
        (X, None, [0] * 3, TypeError, "`weights` must be a tensor"),
    ],
)
def test_bad_arguments_are_refused(x, weights, sizes, error, message):
    with pytest.raises(error, match=message):
        ku.ragged_dot(x, weights, sizes)


@pytest.mark.slow_on("jax")
def test_it_is_a_step_of_a_functional_model_that_saves(tmp_path):
    inputs = [keras.Input((4,)), keras.Input((4, 5)), keras.Input((), dtype="int32")]
    outputs = [ku.ragged_dot(*inputs), ku.ragged_dot(inputs[0], WEIGHTS, [1, 2, 3])]
    assert [y.shape for y in outputs] == [(None, 5)] * 2
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    found = keras.saving.load_model(tmp_path / "m.keras")(
        to_tensors([X, WEIGHTS, np.int32(SPREADS[0])])
    )
    assert_close(found, [by_hand(X, WEIGHTS, sizes) for sizes in (SPREADS[0], [1, 2, 3])])


@pytest.mark.parametrize("kind", ["loop", "branch"])
def test_it_has_gradients_inside_our_control_flow(jit, kind):
    x, weights, sizes = X[:9], WEIGHTS[:, :, :4] / 2, [2, 0, 6]

    def twice(x, weights):
        def step(x):
            return ku.ragged_dot(x, weights, ops.array(sizes) * ops.cast(x[0, 0] < 99, "int32"))

        if kind == "loop":
            return ku.smart_while(lambda x: ops.max(x) < 99, step, x, 2)
        return ku.smart_cond(ops.max(x) < 99, lambda: step(step(x)), lambda: x)

    middle, last = slopes_by_hand(by_hand(x, weights, sizes), weights, sizes, np.ones_like(x))
    by_x, first = slopes_by_hand(x, weights, sizes, middle)
    assert_close(gradients(twice, x, weights, compiled=jit), [by_x, first + last], 1e-4)


@pytest.mark.backends("jax")
def test_it_agrees_with_jax_to_the_second_derivative(jax):
    def curvature(dot):
        slope = jax.grad(lambda x, w: ops.sum(ops.sin(dot(x, w, ops.array([3, 0, 4])))))
        return jax.jit(jax.grad(lambda x, w: ops.sum(slope(x, w) ** 2), (0, 1)))(X[:9], WEIGHTS)

    assert_close(curvature(ku.ragged_dot), curvature(jax.lax.ragged_dot), 1e-3)


@pytest.mark.backends("jax")
def test_neither_the_program_nor_its_memory_grows_with_the_groups(jax):
    def lowered(groups):
        specs = [((4096, 32), "float32"), ((groups, 32, 32), "float32"), ((groups,), "int32")]
        return jax.jit(ku.ragged_dot).lower(*(jax.ShapeDtypeStruct(*spec) for spec in specs))

    few, many = lowered(4), lowered(64)
    assert few.as_text().count("\n") == many.as_text().count("\n")
    # A GPU gathers the rows into tiles, multiplies those, and copies a matrix for each.
    copies = 5 if ku.is_gpu_available() else 2
    assert many.compile().memory_analysis().temp_size_in_bytes < copies * 4096 * 32 * 4


@pytest.mark.slow_on("jax")
def test_it_can_be_vectorized():
    sizes = SPREADS[:2]
    found = ops.vectorized_map(lambda own: ku.ragged_dot(X, WEIGHTS, own), ops.array(sizes))
    assert_close(found, np.stack([by_hand(X, WEIGHTS, own) for own in sizes]))


@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward mode calls it.
def test_torchs_transforms_and_forward_mode_agree_with_a_loop_over_the_groups(torch):
    x, weights, sizes = *to_tensors([X[:5], WEIGHTS]), ops.array([1, 0, 3])

    def ours(x, weights):
        return ku.ragged_dot(x, weights, sizes)

    def plain(x, weights):
        return torch.cat([x[:1] @ weights[0], x[1:4] @ weights[2], x.new_zeros(1, 5)])

    def with_dual_weights(function):
        with torch.autograd.forward_ad.dual_level():
            y = function(x, torch.autograd.forward_ad.make_dual(weights, weights))
            return torch.autograd.forward_ad.unpack_dual(y).tangent

    def rows_of_the_jacobian(function):
        y = function(own := x.clone().requires_grad_(), weights)
        return torch.vmap(lambda v: torch.autograd.grad(y, own, v)[0])(ops.array(randn(2, 5, 5)))

    for transform in (
        lambda function: torch.func.jacfwd(function, 1)(x, weights),
        lambda function: torch.func.jacrev(function, 0)(x, weights),
        with_dual_weights,
        rows_of_the_jacobian,
    ):
        assert_close(transform(ours), transform(plain), 1e-4)


@pytest.mark.backends("torch")
def test_the_form_for_a_gpu_casts_weights_once_and_forbids_sums_in_half_precision(
    torch, as_on_a_gpu
):
    settings, copied, were_allowed = torch.backends.cuda.matmul, set(), set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "index_select" and args[0].ndim == 3:
                copied.add(args[0].dtype)
            if "matmul" in function.__name__ and args[0].dtype is torch.bfloat16:
                were_allowed.add(settings.allow_bf16_reduced_precision_reduction)
            return function(*args, **(kwargs or {}))

    layer = ku.layers.StackedExperts(3, 4, dtype="mixed_bfloat16")
    layer.build((None, 4))
    with Watch():
        y = layer(ops.array(X))
    assert (copied, were_allowed) == ({torch.bfloat16}, {False})
    assert settings.allow_bf16_reduced_precision_reduction
    assert torch.autograd.grad(y.sum(), layer.up_kernel.value)[0].dtype is torch.float32


@pytest.mark.backends("tensorflow")
def test_its_gradient_can_be_taken_outside_a_function_that_xla_compiles(tf):
    multiply = tf.function(
        lambda *two: ku.ragged_dot(*two, SPREADS[0]) * UPSTREAM, jit_compile=True
    )
    assert_close(
        gradients(multiply, X, WEIGHTS), slopes_by_hand(X, WEIGHTS, SPREADS[0], UPSTREAM), 1e-4
    )
