"""Values, shapes, dtypes and gradients, with real torch as the oracle."""

import keras
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from keras import ops

from kerasutils import torchlike
from tests.helpers import BACKEND, Fn, assert_close, gradients, randn, slow_modes, to_numpy

torch = pytest.importorskip("torch")
CLIP_TIE = 1 if torch.__version__ < "2.14" else 0.5

# Each takes the module, two tensors of one shape, a dimension and a flag.
CALLS = {
    "cat": lambda t, x, y, d, f: t.cat((x, y, x), dim=d),
    "stack": lambda t, x, y, d, f: t.stack([x, y], d),
    "chunk": lambda t, x, y, d, f: t.chunk(x, 3 + f, d),
    "flatten": lambda t, x, y, d, f: t.flatten(x, d) if f else t.flatten(x, end_dim=d),
    "clone": lambda t, x, y, d, f: t.clone(x),
    "sum": lambda t, x, y, d, f: [t.sum(x), t.sum(x, d, f), t.sum(x, dim=(), keepdim=f)],
    "mean": lambda t, x, y, d, f: [t.mean(x, [d], f), t.mean(x, dtype=torch.float32)],
    "prod": lambda t, x, y, d, f: [t.prod(x, d, keepdim=f)],
    "min": lambda t, x, y, d, f: [t.min(x), *t.min(x, d, f), t.min(x, y)],
    "max": lambda t, x, y, d, f: [t.max(x), t.max(x, dim=d).values, t.max(x, d, f).indices],
    "softmax": lambda t, x, y, d, f: t.softmax(x, d, dtype=torch.float32 if f else None),
    "add": lambda t, x, y, d, f: [t.add(x, y), t.add(x, 0.5), t.add(x, y, alpha=2)],
    "sub": lambda t, x, y, d, f: [t.sub(x, y, alpha=3), t.sub(2, x)],
    "mul": lambda t, x, y, d, f: [t.mul(x, y), t.mul(x, 2.0), t.mul(x, t.full((), 2.0))],
    "div": lambda t, x, y, d, f: [t.div(x, 2), t.div(x, t.add(t.abs(y), 1))],
    "rounded div": lambda t, x, y, d, f: t.div(x, -2, rounding_mode="trunc" if f else "floor"),
    "pow": lambda t, x, y, d, f: [t.pow(x, 2), t.pow(2.0, y), t.pow(t.abs(x), 1.5), t.pow(x, 0)],
    "roots": lambda t, x, y, d, f: [t.sqrt(t.abs(x)), t.rsqrt(t.abs(x))],
    "clamp": lambda t, x, y, d, f: [t.clamp(x, -0.5, 1.5), t.clamp(x, 2, 1), t.clamp(x, max=y)],
    "matmul": lambda t, x, y, d, f: t.matmul(x, t.ones(x.shape[-1], *[2] * f, dtype=x.dtype)),
    "zeros_like": lambda t, x, y, d, f: t.zeros_like(x, dtype=torch.bool if f else None),
    "reshape": lambda t, x, y, d, f: [t.reshape(x, (-1,)), t.reshape(x, [-1, 1, x.shape[-1]])],
    "transpose": lambda t, x, y, d, f: [
        t.transpose(x, d, -1),
        t.permute(x[None, ...], (-1, *range(len(x.shape)))),
    ],
    "squeeze": lambda t, x, y, d, f: [t.unsqueeze(x, d), t.squeeze(t.unsqueeze(x, -1), (-2, -1))],
    "unflatten": lambda t, x, y, d, f: t.unflatten(x, d, (1, -1)),
    "split": lambda t, x, y, d, f: t.split(x, [2, 0, x.shape[-1] - 2] if f else 4, -1),
    "broadcast_to": lambda t, x, y, d, f: t.broadcast_to(
        x[..., None], (2, *[-1] * len(x.shape), 3)
    ),
    "where": lambda t, x, y, d, f: [
        t.where(x > y, x, y),
        t.where(x > 0, 0.5, y),
        t.where(x > 0, 1, 0),
    ],
    "masked_fill": lambda t, x, y, d, f: t.masked_fill(x, y > 0, -3),
    "gather": lambda t, x, y, d, f: t.gather(x, d, t.argmax(y, d, True)[..., :3]),
    "topk": lambda t, x, y, d, f: t.topk(x, 2, -1, f).values,
    "argmax": lambda t, x, y, d, f: [t.argmax(x), t.argmax(x, d, f), t.argmax(x, keepdim=True)],
    "cumsum": lambda t, x, y, d, f: [t.cumsum(x, d), t.cumsum(x > 0, d, dtype=torch.float32)],
    "triangles": lambda t, x, y, d, f: [
        t.tril(x[None, ...], d),
        t.triu(x[..., None, :], diagonal=f + 0),
    ],
    "ones_like": lambda t, x, y, d, f: t.ones_like(x, dtype=torch.bool if f else None),
    "curves": lambda t, x, y, d, f: [t.exp(x), t.log(t.add(t.abs(x), 1)), t.tanh(x), t.sigmoid(x)],
    "full": lambda t, x, y, d, f: t.full((2,), t.max(x)),
}
NO_GRADIENT = ("zeros_like", "ones_like", "argmax", "full")
each_call = pytest.mark.parametrize("name", CALLS)
few = settings(max_examples=max(settings().max_examples // 5, 1))
# Few shapes, since JAX compiles every op anew for each.
cases = st.sampled_from([(6,), (2, 1, 7)]).flatmap(
    lambda shape: st.tuples(
        st.just(shape), st.integers(-len(shape), len(shape) - 1), st.booleans(), st.integers(0, 99)
    )
)


def flat(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def assert_same(ours, theirs):
    for a, b in zip(to_numpy(flat(ours)), flat(theirs), strict=True):
        dtype = str(b.dtype).removeprefix("torch.")
        assert a.dtype.name == (dtype.replace("64", "32") if BACKEND == "jax" else dtype)
        expected, tolerance = b.detach().double().numpy(), 2e-2 if "16" in dtype else 1e-5
        assert_close(a, expected, tolerance, dtype=a.dtype.name, equal_nan=True)


@pytest.mark.slow_on("jax")  # It compiles each op anew, and runs them all in a layer below.
@each_call
@few
@given(cases, st.sampled_from(["float32", "float16", "int32"]))
def test_values_shapes_and_dtypes(name, case, dtype):
    shape, dim, flag, seed = case
    assume(dtype != "int32" or name not in ("mean", "softmax"))
    # Small integers, so that there are ties and zeros.
    arrays = np.random.default_rng(seed).integers(-2, 3, (2, *shape)).astype(dtype)
    expected = CALLS[name](torch, *map(torch.tensor, arrays), dim, flag)
    assert_same(CALLS[name](torchlike, *map(ops.convert_to_tensor, arrays), dim, flag), expected)


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("name", [name for name in CALLS if name not in NO_GRADIENT])
@settings(max_examples=max(settings().max_examples // 12, 1))
@given(cases)
def test_gradients(name, case):
    shape, dim, flag, seed = case
    arrays = randn(2, *shape, seed=seed)

    def total(t, x, y):
        results = [r for r in flat(CALLS[name](t, x, y, dim, flag)) if "float" in str(r.dtype)]
        return sum(t.sum(t.mul(r, r)) for r in results)

    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(total(torch, *tensors), tensors, materialize_grads=True)
    actual = gradients(lambda x, y: total(torchlike, x, y), *arrays)
    assert_close(actual, [gradient.numpy() for gradient in expected], 1e-4)


def every_call(t, x, y):
    return [r for call in CALLS.values() for r in flat(call(t, x, y, -1, True))]


X, Y = randn(2, 4, 3, 5)


@each_call
def test_every_function_takes_variables(name):
    expected = CALLS[name](torch, torch.tensor(X), torch.tensor(Y), -1, True)
    assert_same(CALLS[name](torchlike, keras.Variable(X), keras.Variable(Y), -1, True), expected)


def test_the_other_functions_take_variables():
    x, y = keras.Variable(X), keras.Variable(Y)
    assert_close([torchlike.dot(x, y), torchlike.narrow_row_set(x, 0, 4, y)], [(X * Y).sum(-1), Y])


@slow_modes("tensorflow:xla", "tensorflow:stateless", fixture="compiled_mode")
def test_every_function_in_a_layer(compiled_mode):
    ours = compiled_mode(Fn(lambda inputs: every_call(torchlike, *inputs)))([X, Y])
    assert_same(ours, every_call(torch, torch.tensor(X), torch.tensor(Y)))


def test_every_function_on_keras_tensors_saves_and_loads(tmp_path):
    x, y = keras.Input((3, 5)), keras.Input((3, 5))
    rows = torchlike.narrow_row_set(torchlike.cat([x, x]), 1, 5, y)
    outputs = [*every_call(torchlike, x, y), torchlike.dot(x, y), rows]
    keras.Model([x, y], outputs).save(tmp_path / "m.keras")
    *actual, dots, rows = to_numpy(keras.saving.load_model(tmp_path / "m.keras")([X, Y]))
    assert_same(actual, every_call(torch, torch.tensor(X), torch.tensor(Y)))
    assert_close([dots, rows], [(X * Y).sum(-1), np.concatenate([X[:1], Y, X[1:]])])
    for spec, array in zip(outputs, actual, strict=False):
        assert all(size in (None, real) for size, real in zip(spec.shape, array.shape, strict=True))


@pytest.mark.parametrize(
    "call",
    [
        lambda t, new: t.chunk(t.ones(6), 4),
        lambda t, new: t.chunk(t.ones(0), 2),
        lambda t, new: [t.arange(3), t.arange(5, 0, -2), t.arange(0, 1, 0.25), t.arange(end=0)],
        lambda t, new: [
            *t.topk(new([[3, -128, 9]], "int8"), 2, 1, False),
            *t.topk(t.arange(4.0), 3),
        ],
        lambda t, new: [
            t.squeeze(t.ones(1, 2, 1)),
            t.reshape(t.ones(1), ()),
            *t.split(t.ones(0), 2),
        ],
        lambda t, new: t.cat([t.zeros(0), t.ones(2, 2)], 1),
        lambda t, new: t.cat([new([1], "int32"), new([0.5], "float16")]),
        lambda t, new: [t.flatten(t.ones(())), t.sum(t.ones(()), -1), *t.max(t.ones(()), 0)],
        lambda t, new: [t.sum(new([True, True], "bool")), t.sum(new([200, 200], "uint8"))],
        lambda t, new: [t.add(b := new([True, False], "bool"), b), t.mul(b, b), t.mul(b, 0.5)],
        lambda t, new: t.max(new([1, np.nan, 9, np.nan], "float32"), 0),
        lambda t, new: t.min(new([0.0, -0.0], "float32"), 0),
        lambda t, new: t.clamp(new([np.nan, -1], "float32"), min=0),
        lambda t, new: t.div(new([2**24 + 1, -7], "int32"), 1, rounding_mode="trunc"),
        lambda t, new: t.dot(new([1, 2], "int32"), new([3, 4], "int32")),
        lambda t, new: [t.full((2,), 3), t.full([1], 0.5), t.full((), 2.7, dtype=torch.int32)],
        lambda t, new: [
            t.max(a := new([True, True, False], "bool"), b := new([True, False, False], "bool")),
            *[t.min(a, b), t.max(b), *t.min(a, 0), t.max(b, new([0.5], "float32"))],
        ],
        lambda t, new: t.cat([t.zeros(0), new([[1, 2]], "int32")]),
        lambda t, new: [
            t.clamp(x := new([1, 2], "float32"), min=new([np.nan, 3], "float32")),
            *[t.clamp(x, np.nan, 2), t.clamp(x, 0, np.nan)],
        ],
        pytest.param(
            lambda t, new: t.clamp(new([1], "int32"), max=np.nan),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="torch drops the NaN"),
        ),
        lambda t, new: [
            t.add(x := new([0], "int32"), y := new([200], "uint8"), alpha=2),
            *[t.sub(x, y, alpha=-1), t.add(new([0], "int8"), y, alpha=2), t.add(y, y, alpha=-1)],
            t.add(t.zeros(1), new([300], "float16"), alpha=1000),
            t.add(new([False], "bool"), new([True], "bool"), alpha=2),
        ],
        lambda t, new: t.dot(new([300, -300], "float16"), new([300, 300], "float16")),
        lambda t, new: [t.max(x := new([1, 5], "int32"), other=t.ones(1)), t.min(x, other=x)],
        lambda t, new: [
            *[t.full((2,), t.full((), value)) for value in (2.5, 3, True)],
            t.full((2,), new(2.5, "float16")),
            t.full((), t.full((), 2.7), dtype=torch.int32),
        ],
        lambda t, new: [
            t.zeros(2, 3),
            t.ones([2], dtype=torch.long),
            t.ones(size=(1,), device="cpu"),
        ],
    ],
)
def test_corners(call):
    expected = call(torch, lambda x, dtype: torch.tensor(np.array(x, dtype)))
    assert_same(call(torchlike, lambda x, dtype: np.array(x, dtype)), expected)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_ties_nans_and_infinities_along_a_dim(mode, dim):
    choices = np.float32([-np.inf, np.finfo("float32").min, -0.0, 0, 1, np.inf, np.nan])
    x = np.random.default_rng(0).choice(choices, (3, 4, 5))

    def extremes(t, x):
        return [*t.max(x, dim), *t.min(x, dim, keepdim=True)]

    assert_same(mode(Fn(lambda x: extremes(torchlike, x)))(x), extremes(torch, torch.tensor(x)))


def test_a_tie_along_a_dim_sends_its_gradient_to_one_element():
    (got,) = gradients(lambda x: torchlike.min(x, 0).values, np.float32([2, 1, 1]))
    assert got.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("function", "by_backend"),
    [
        (torchlike.abs, {"jax": 1, "tensorflow": 0, "torch": 0}),
        (lambda x: torchlike.clamp(x, 0, 1), {"jax": 0.5, "tensorflow": 1, "torch": CLIP_TIE}),
        (lambda x: torchlike.clamp(x, min=0), {"jax": 1, "tensorflow": 1, "torch": 1}),
        (lambda x: torchlike.max(x, ops.zeros(1)), {"jax": 0.5, "tensorflow": 1, "torch": 0.5}),
    ],
)
def test_gradients_at_a_tie_are_as_documented(function, by_backend):
    assert gradients(function, np.float32([0]))[0].item() == by_backend[BACKEND]


def test_reductions_over_several_dims():
    x = torch.tensor(X)
    assert_same(torchlike.prod(X, (0, 1)), x.prod(1).prod(0))
    assert_same(torchlike.prod(X, keepdim=True), x.prod().reshape(1, 1, 1))
    assert_same(torchlike.mean(X, keepdim=True), torch.mean(x, None, True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_scalar_factor_is_not_rounded_to_half_precision(mode, dtype):
    def scale(t, x):
        factors = [1e5, 100_000, 1.003, t.full((), 1e5)]
        rounded = [t.div(x, 1e5, rounding_mode=way) for way in ("floor", "trunc")]
        return [*rounded, *(f(x, factor) for f in (t.mul, t.div) for factor in factors)]

    x = np.float32([0.001, 0, 300, -1.99])
    ours = mode(Fn(lambda x: scale(torchlike, ops.cast(x, dtype))))(x)
    for a, b in zip(ours, scale(torch, torch.tensor(x).to(getattr(torch, dtype))), strict=True):
        np.testing.assert_allclose(a.astype("float32"), b.float().numpy(), 1e-2)
        assert a.dtype.name == dtype


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda t, x, y: t.pow(x, 0),
        lambda t, x, y: t.pow(x, 0.0),
        lambda t, x, y: t.pow(x, y),
        lambda t, x, y: t.pow(t.sum(t.mul(x, 0)), y),
        lambda t, x, y: t.div(x, y, rounding_mode="floor"),
        lambda t, x, y: t.div(x, y, rounding_mode="trunc"),
        lambda t, x, y: t.div(3, x, rounding_mode="floor"),
    ],
)
def test_gradients_at_zero(call, compiled):
    arrays = np.float32([[0, 0, 0, 2, 2], [0, 1, 2, 0, 3]])
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(call(torch, *tensors).sum(), tensors, materialize_grads=True)
    actual = gradients(lambda x, y: call(torchlike, x, y), *arrays, compiled=compiled)
    assert_close(actual, [gradient.numpy() for gradient in expected])


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8"])
def test_integer_matmul_is_exact(mode, dtype):
    def products(t, x):
        row = t.flatten(x[:1, :1])
        return [t.matmul(x, x), t.matmul(x, row), t.matmul(row, x), t.matmul(row, row)]

    x = np.random.default_rng(0).integers(0, 2**14, (2, 3, 3)).astype(dtype)
    ours = mode(Fn(lambda x: products(torchlike, x)))(x)
    for a, b in zip(ours, products(torch, torch.tensor(x)), strict=True):
        np.testing.assert_array_equal(a, b.numpy(), strict=True)


@pytest.mark.backends("tensorflow", "torch", reason="JAX has no int64")
def test_integers_accumulate_in_64_bits(mode):
    def totals(t, x):
        return [t.sum(x), t.sum(x, 1, True), t.prod(x, 1)]

    x = np.full((2, 2), 2**30, "int32")
    assert_same(mode(Fn(lambda x: totals(torchlike, x)))(x), totals(torch, torch.tensor(x)))


def test_integer_steps_save_and_load(tmp_path):
    def steps(t, x):
        product = t.matmul(x, t.ones(3, 2, dtype=torch.int32))
        return [product, t.sum(x), t.sum(x, (1, 0), True), t.prod(x, 1)]

    inputs, x = keras.Input((3,), dtype="int32"), np.int32([[1, 2, 3], [4, 5, 6]])
    model = keras.Model(inputs, steps(torchlike, inputs))
    assert model.output_shape == [(None, 2), (), (1, 1), (None,)]
    model.save(tmp_path / "m.keras")
    assert_same(keras.saving.load_model(tmp_path / "m.keras")(x), steps(torch, torch.tensor(x)))


@pytest.mark.parametrize("name", ["sum", "prod", "mean"])
def test_a_reduction_runs_in_the_dtype_of_out(name):
    x, out = np.float16([60000, 60000, 7]), keras.Variable(0.0)
    expected = getattr(torch, name)(torch.tensor(x), 0, out=torch.zeros(()))
    assert_same(getattr(torchlike, name)(x, 0, out=out), expected)
