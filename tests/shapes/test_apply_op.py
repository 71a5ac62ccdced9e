"""`apply_op`, with the same calls on real tensors and plain ints as the oracle."""

import json

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._shapes.expressions import evaluate, expressions_of
from tests.helpers import BACKEND, assert_close, is_older, randn


@keras.saving.register_keras_serializable(package="tests")
def ramp_like(x, length, *, scale):
    return ops.sum(x, 1, keepdims=True) + scale * ops.arange(length, dtype="float32")[:, None]


def smaller(a, b):
    return ops.minimum(a, b) if isinstance(a, keras.KerasTensor) else min(a, b)


# Each takes `call`, a tensor of shape (b, n, 6), `b` and `n`. Then follows the inferred shape.
CALLS = {
    "resize": (
        lambda call, x, b, n: call(ops.image.resize, x[..., None], size=(2 * n + 1, 4)),
        (None, None, 4, 1),
    ),
    "reshape": (lambda call, x, b, n: call(ops.reshape, x, (b * n, 2, -1)), (None, 2, 3)),
    "tile": (lambda call, x, b, n: call(ops.tile, x, (1, (n + 1) // 2, 2)), (None, None, 12)),
    "tile_a_constant": (lambda call, x, b, n: call(ops.tile, randn(1, 3), (b, 1)), (None, 3)),
    "arange": (lambda call, x, b, n: call(ops.arange, n)[None], (1, None)),
    "arange_with_a_step": (lambda call, x, b, n: call(ops.arange, 0, n, step=4), (None,)),
    "zeros": (lambda call, x, b, n: call(ops.zeros, (b, 3, n), dtype=np.int32), (None, 3, None)),
    "broadcast_to": (
        lambda call, x, b, n: call(ops.broadcast_to, x[:, :1, :], (b, n, 6)),
        (None, None, 6),
    ),
    "pad": (
        lambda call, x, b, n: call(ops.pad, x, [(0, 0), (0, -n % 4), (1, 0)], constant_values=2.0),
        (None, None, 7),
    ),
    "slice": (
        lambda call, x, b, n: call(ops.slice, x, (0, n // 2, 1), (b, n - n // 2, 2)),
        (None, None, 2),
    ),
    "top_k": (lambda call, x, b, n: call(ops.top_k, x, k=smaller(n, 3))[0], (None, None, None)),
    "get_item": (
        lambda call, x, b, n: call(ops.get_item, x, (..., slice(None, smaller(n, 6)))),
        (None, None, None),
    ),
    "registered": (lambda call, x, b, n: call(ramp_like, x, n + 1, scale=0.5), (None, None, 6)),
}


def model_of(names):
    x = keras.Input((None, 6))
    sizes = ku.dim_size(x, 0), ku.dim_size(x, 1)
    return keras.Model(x, {name: CALLS[name][0](ku.apply_op, x, *sizes) for name in names})


def plain_calls(x, names):
    def call(op, *args, **kwargs):
        return op(*args, **kwargs)

    return {name: CALLS[name][0](call, ops.array(x), *x.shape[:2]) for name in names}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("apply_op") / "m.keras"
    model_of(CALLS).save(path)
    return path


@pytest.mark.parametrize("jit", [pytest.param(False, marks=pytest.mark.slow_on("jax")), True])
def test_every_call_after_a_reload_at_sizes_that_vary(saved, jit):
    model = keras.saving.load_model(saved, safe_mode=True)
    assert {k: y.shape for k, y in model.output.items()} == {k: c[1] for k, c in CALLS.items()}
    model.compile(jit_compile=jit and keras.backend.backend() != "torch")
    for x in (randn(2, 5, 6), randn(3, 2, 6)):
        actual, expected = model.predict_on_batch(x), plain_calls(x, CALLS)
        if jit and BACKEND == "tensorflow" and is_older("tensorflow", "2.21"):
            del actual["resize"], expected["resize"]  # There XLA's own `resize` is wrong.
        assert_close(actual, expected)


def test_on_real_tensors_it_is_a_plain_call():
    marker = object()
    assert ku.apply_op(lambda x, op: (x, op), marker, op=3) == (marker, 3)


@st.composite
def formulas(draw, depth=3):
    """Give a function of a size and of `ops` or NumPy."""
    if not depth:
        return lambda n, library: n
    inner, number = draw(formulas(depth - 1)), draw(st.integers(1, 5))
    other = draw(st.just(lambda n, library: number) | formulas(depth - 1))
    name = draw(st.sampled_from(["add", "subtract", "multiply", "minimum", "maximum"]))
    return draw(
        st.sampled_from(
            [
                lambda n, library: getattr(library, name)(other(n, library), inner(n, library)),
                lambda n, library: inner(n, library) // number,
                lambda n, library: inner(n, library) % number,
                lambda n, library: abs(-inner(n, library) + number) ** 2,
                lambda n, library: (library.stack([n, inner(n, library)]) * number)[1],
            ]
        )
    )


@given(formulas(), st.integers(0, 9))
def test_arithmetic_on_a_size_is_kept_as_arithmetic(formula, length):
    x, inputs = keras.Input((None,)), []
    (expression,) = expressions_of(formula(ku.dim_size(x, 1), ops), inputs)
    assert [id(each) for each in inputs] == [id(x)]
    assert evaluate(expression, inputs) is None
    assert evaluate(expression, [keras.KerasTensor((1, length))]) == formula(length, np)


def test_one_size_stands_for_a_tuple_and_minus_1_for_the_rest_of_a_slice(jit):
    def calls(x, n, call=ku.apply_op):
        return [
            call(ops.tile, x, n),
            call(ops.reshape, x, ku.dim_size(x, 0) * n),
            call(ops.pad, x, (n, 0)),
            call(ops.slice, x, (1, n // 2), (-1, -1)),
        ]

    inputs = keras.Input((None,))
    model = keras.Model(inputs, calls(inputs, ku.dim_size(inputs, 1)))
    model.compile(jit_compile=jit)
    for x, n in ((randn(2, 3), 3), (randn(3, 4), 4)):
        expected = [np.tile(x, n), x.ravel(), np.pad(x, (n, 0)), x[1:, n // 2 :]]
        assert_close(model.predict_on_batch(x), expected)
    assert_close(calls(x, n), expected)


def test_sizes_by_way_of_floats_a_vector_and_shape(jit):
    x = keras.Input((None, None, 1))
    _, height, width, channels = ku.apply_op(ops.shape, x)
    assert channels == 1
    scaled = ops.cast(ops.cast(height, "float32") * 1.5, "int32")
    outputs = [
        ku.apply_op(ops.image.resize, x, (scaled, 2)),
        ku.apply_op(ops.image.resize, x, ops.stack([height, width]) * 2),
        ku.repeat(x, "b h w 1 -> b h w k", k=scaled),
    ]
    model = keras.Model(x, outputs)
    model.compile(jit_compile=jit)
    shapes = [y.shape for y in model.predict_on_batch(randn(1, 3, 2, 1))]
    assert shapes == [(1, 4, 2, 1), (1, 6, 4, 1), (1, 3, 2, 4)]


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x, n: ku.apply_op(ops.reshape, x, (ku.dim_size(x, 0), n, -1)), (None, None, 6)),
        (lambda x, n: ku.apply_op(ops.reshape, x, (n, -1)), (None, None)),
        (lambda x, n: ku.apply_op(ops.reshape, randn(5, 7), (n, -1)), (None, None)),
        (lambda x, n: ku.apply_op(ops.arange, n, n + 3), (3,)),
        (lambda x, n: ku.apply_op(ops.arange, 0, n, 1000), (None,)),
        (lambda x, n: ku.apply_op(ops.zeros, (n // 4096, n % 2, ops.minimum(n, 1))), (None,) * 3),
        (lambda x, n: ku.apply_op(ops.pad, x, [(0, 0), (0, 50 - n), (0, 0)]), (None, 50, 6)),
        (lambda x, n: ku.apply_op(ops.eye, n, 3), (None, 3)),
        (lambda x, n: ku.apply_op(ops.nn.one_hot, ops.cast(x, "int32"), n), (None, None, 6, None)),
        (lambda x, n: ku.apply_op(ops.add, x, x), (None, None, 6)),
    ],
)
def test_a_size_is_known_exactly_if_no_input_can_change_it(call, shape):
    x = keras.Input((None, 6))
    assert call(x, ku.dim_size(x, 1)).shape == shape


def test_inference_leaves_no_trace_in_the_model():
    x, before = keras.Input((None, 6)), int(L.Reshape((1,)).name.partition("_")[2] or 0)
    ku.apply_op(ops.reshape, x, (ku.dim_size(x, 0), -1))
    assert L.Reshape((1,)).name == f"reshape_{before + 1}"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, n: ku.apply_op("reshape", x), TypeError, "function of `keras.ops`"),
        (lambda x, n: ku.apply_op(lambda x: x, x), TypeError, "register_keras_serializable"),
        (lambda x, n: ku.apply_op(np.tile, x, n), TypeError, "function of `keras.ops`"),
        (lambda x, n: ku.apply_op(ops.map, ops.sin, x), TypeError, "can save tensors, sizes"),
        (lambda x, n: ku.apply_op(ops.tile, keras.Variable([1.0]), (n,)), TypeError, "a variable"),
        (lambda x, n: ku.apply_op(ops.reshape, x, x.shape), ValueError, "Use `dim_size"),
        (lambda x, n: ku.apply_op(ops.dtype, x), TypeError, "must give tensors"),
        (lambda x, n: ku.apply_op(ops.split, x, n, axis=2), ValueError, "number or the rank"),
        (lambda x, n: ku.apply_op(ops.image.resize, x, (n,)), ValueError, "tuple of 2 integers"),
    ],
)
def test_what_cannot_be_a_step_is_refused(call, error, message):
    x = keras.Input((None, 6))
    with pytest.raises(error, match=message):
        call(x, ku.dim_size(x, 1))


def crafted(change):
    """Load a model whose one step has been changed in its config."""
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(model_of(["tile"]))))
    change(config["config"]["layers"][-1])
    return keras.saving.deserialize_keras_object(config)


@pytest.mark.parametrize(
    "name",
    [
        "builtins.print",
        "keras.utils.get_source_inputs",
        "keras.ops.tile.__globals__",
        "keras.ops.__class__",
        "keras.ops.image",
        "kerasutils>Cond",
    ],
)
def test_a_config_can_name_no_other_function(name):
    with pytest.raises(ValueError, match="nor a registered one"):
        crafted(lambda step: step["config"].update(op=name))


def test_a_config_cannot_pass_a_function_to_an_op():
    function = keras.saving.serialize_keras_object(keras.activations.relu)
    with pytest.raises(ValueError, match="takes only tensors"):
        crafted(lambda step: step["inbound_nodes"][0]["args"].append(function))
    # Among the arguments, it stays a dict.
    arguments = [function, {"__input__": 0}]
    with pytest.raises(Exception, match="callable"):
        crafted(lambda step: step["config"].update(op="keras.ops.map", args=arguments))
