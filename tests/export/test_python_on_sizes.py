"""Python that depends on a dynamic size is exported right, or refused with its line."""

import math
import types

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._probing.batches import Batch
from kerasutils._probing.size_forks import SizeForks
from tests.export.runtimes import NATIVE, formats, only_onnx, quick_on
from tests.helpers import BACKEND, Fn, assert_close, randn

cheaply = quick_on("tensorflow")


class Limited(keras.Layer):
    """Doubles its input at some lengths, as long as it can tell the length."""

    def __init__(self, is_special, **settings):
        super().__init__()
        self.is_special, self.config = is_special, types.SimpleNamespace(**settings)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x * 2 if type(x.shape[1]) is int and self.is_special(self, x.shape[1]) else x


def sequence_model(*layers, width=1):
    return keras.Sequential([keras.Input((None, width)), *layers])


@formats(NATIVE)
@pytest.mark.parametrize(
    ("is_special", "message"),
    [
        (lambda self, n: n > self.config.limit, "has size 513:.* at .*python_on_sizes.py"),
        pytest.param(lambda self, n: n == self.config.limit, "has size 512:", marks=cheaply),
        pytest.param(lambda self, n: 700 < n < 800, "has size 701:", marks=cheaply),
        pytest.param(lambda self, n: n in range(400, 500), "has size 400:", marks=cheaply),
        pytest.param(lambda self, n: abs(n - 1500) < 9, "has size 1492:", marks=cheaply),
        pytest.param(lambda self, n: n // 70_000, "has size 70000, .*too large", marks=cheaply),
        pytest.param(lambda self, n: np.sqrt(n) > 300, "90001, .*too large", marks=cheaply),
        pytest.param(lambda self, n: n > 10**9, "1000000001, .*too large", marks=cheaply),
    ],
    ids=["limit", "equality", "interval", "range", "band", "quotient", "numpy", "huge"],
)
def test_a_python_if_on_a_size_is_found_wherever_its_number_is(export, is_special, message):
    with pytest.raises(ValueError, match=message):
        export(sequence_model(Limited(is_special, limit=512)), randn(2, 5, 1))


@pytest.mark.slow
@only_onnx
def test_a_limit_is_tried_with_a_large_example_and_behind_a_table_of_positions(export):
    table = np.zeros((1030, 600), "float32")
    positions = Fn(lambda x: x + ops.convert_to_tensor(table)[: ops.shape(x)[1]])
    positions.compute_output_shape = lambda shape: shape  # JAX cannot slice it at an unknown size.
    model = sequence_model(positions, Limited(lambda self, n: n > 1024), width=600)
    with pytest.raises(ValueError, match="size 1025"):
        export(model, randn(8, 4, 600))


@pytest.mark.slow
@formats(NATIVE)
def test_a_limit_is_found_behind_a_recurrent_layer(export):
    model = sequence_model(L.GRU(1, return_sequences=True), Limited(lambda self, n: n > 300))
    with pytest.raises(ValueError, match="has size 301"):
        export(model, randn(2, 5, 1))


@pytest.mark.backends("torch", reason="only there does Keras pool real data to infer a shape")
def test_a_pooling_is_followed_without_data():
    def call(inputs):
        devices.append(ops.max_pool(inputs[0], 2).device.type)

    devices, example = [], Batch.read(randn(1, 4, 1), [1])
    assert not list(SizeForks(keras.Layer(), call, example, ["float32"]).search())
    assert set(devices) == {"meta"}


@cheaply
@only_onnx
def test_following_the_python_leaves_no_cache_behind(export):
    def remembers(self, n):
        self.longest = min(max(getattr(self, "longest", 0), n), 10**6)
        return False

    export(sequence_model(layer := Limited(remembers)), randn(2, 5, 1))
    assert not hasattr(layer, "longest")


def known(x):
    """Give the length, or 0 in a trace."""
    return x.shape[1] if type(x.shape[1]) is int else 0


LIMITS = {"long": 2**27 + 5}
WITH_NO_IF = {
    "factor": (lambda x: x * (known(x) > 512), "has size 513:"),
    "maximum": (lambda x: x / max(known(x), 512), "has size 513:"),
    "quotient": (lambda x: x + known(x) // 300, "has size 300:"),
    "growing": (
        lambda x: x * ops.cast(ops.shape(x)[1] * (1 + (known(x) > 700)), "float32"),
        "has size 701:",
    ),
    "array": (lambda x: ops.multiply(x, np.float32([1 + (known(x) > 600)])), "has size 601:"),
    "tensor": (lambda x: (x + 1, x - 1)[known(x) > 400], "has size 401:"),
    "function": (lambda x: (ops.sin, ops.cos)[known(x) > 400](x), "has size 401:"),
    "lookup": (lambda x: x * {333: 2.0}.get(known(x), 1.0), "has size 333:"),
    "frames": (lambda x: x * (1 + ((known(x) - 40) // 16 + 1 == 21)), "has size 360:"),
    "root": (lambda x: x * (1 + (math.isqrt(3 * known(x) + 1) in (40, 50))), "has size 533:"),
    "remainder": (lambda x: x * (1 + (max(known(x), 1) % 100 == 0)), "has size 100:"),
    "shifted remainder": (lambda x: x * (1 + ((known(x) + 5) % 1000 == 782)), "has size 777:"),
    "next period": (lambda x: x * (1 + ((known(x) + 50) % 1000 == 3)), "has size 953:"),
    "remainder of frames": (lambda x: x * (1 + (known(x) // 16 % 100 == 98)), "has size 1568:"),
    "huge": (lambda x: x * (known(x) > LIMITS.get("long")), "134217734, .*too large"),
    "predicate": (
        lambda x: ku.smart_cond(known(x) > 10**6, lambda: -x, lambda: x + 1),
        "1000001, .*too large",
    ),
}


@only_onnx
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=cheaply if x != "factor" else ()) for x in WITH_NO_IF]
)
def test_a_comparison_needs_no_if_to_be_found(export, name):
    function, message = WITH_NO_IF[name]
    with pytest.raises(ValueError, match=message):
        export(Fn(function), randn(2, 5, 1), dynamic_axes=[1])


@cheaply
@only_onnx
def test_a_limit_that_needs_two_axes_to_grow_is_found(export):
    def call(x):
        return x * 2 if min(known(x), known(ops.swapaxes(x, 1, 2))) > 100 else x

    with pytest.raises(ValueError, match=r"axis 1 .* has size 101, and axis 2 .* has size 101"):
        export(Fn(call), randn(2, 5, 6), dynamic_axes=[1, 2])


@cheaply
@only_onnx
@pytest.mark.parametrize(
    "is_special",
    [lambda x: tuple(x.shape[1:]) == (224, 112), lambda x: x.shape[1:] == (224, 112)],
    ids=["tuple", "shape"],
)
def test_an_equality_of_two_axes_is_found(export, is_special):
    with pytest.raises(ValueError, match=r"has size 224, and axis 2 .* has size 112"):
        export(Fn(lambda x: x * 2 if is_special(x) else x), randn(2, 5, 6), dynamic_axes=[1, 2])


@pytest.mark.slow
@only_onnx
@pytest.mark.backends("jax", "torch", reason="TensorFlow's trace fails at `None * 3`")
@pytest.mark.parametrize("first", [ops.sin, "summed"])
def test_an_equality_of_a_symbolic_size_is_found(export, first):
    def call(x):
        x = (summed if first == "summed" else first)(x)
        return x * 2 if x.shape[1] * 3 + 7 == 1507 else x

    with pytest.raises(ValueError, match=r"has size 500|equals a number"):
        export(Fn(call), randn(2, 5, 1), dynamic_axes=[1])


@cheaply
@only_onnx
def test_a_call_may_make_layers_and_compute_with_a_size(export):
    def call(x):
        n = ops.shape(x)[1]
        return L.Add()([x, x / ops.cast(n * n + n // 3, "float32")])

    x = randn(1, 9, 1)
    assert_close(export(Fn(call), randn(2, 5, 1), dynamic_axes=[1])(x), x + x / 84)


@cheaply
@only_onnx
def test_a_comparison_that_the_trace_keeps_is_exported(export):
    model = Fn(lambda x: ops.where(ku.dim_size(x, 1) > 10**6, -x, x))
    x = np.ones((1, 10**6 + 1, 1), "float32")
    assert_close(export(model, randn(2, 5, 1), dynamic_axes=[1])(x), -x)


@ku.autograph
def summed(x):
    total = x[:, 0]
    for i in range(1, ops.shape(x)[1]):
        total = total / 2 + x[:, i]
    return x + total[:, None]


@ku.autograph
def converted_limit(x):
    if type(x.shape[1]) is int and x.shape[1] > 70_000:
        x = x * 2
    return x


def with_a_table(x):
    return ops.add(x, np.zeros((known(x) or 1, 1), "float32"))


@cheaply
@only_onnx
@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        (summed, lambda x: x * 2 if known(x) > 70_000 else x, "asks .* whether a size is known"),
        (summed, converted_limit, "asks .* whether a size is known"),
        (with_a_table, lambda x: x * 2 if known(x) > 70_000 else x, "fills a list or an array"),
        pytest.param(
            summed,
            lambda x: x * 2 if x.shape[1] == 300 else x,
            "has size 300",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["loop", "autograph", "numpy", "equality"],
)
def test_python_that_cannot_be_followed_far_may_not_test_a_size(export, first, then, message):
    with pytest.raises(ValueError, match=message):
        export(Fn(lambda x: then(first(x))), randn(2, 5, 1), dynamic_axes=[1])


@pytest.mark.slow
@only_onnx
def test_a_loop_over_an_axis_needs_declared_sizes_only_if_python_tests_the_size(export):
    def checked(x):
        if known(x) > 70_000:
            raise ValueError("too long")
        return summed(x)

    x, options = randn(1, 9, 1), {"dynamic_axes": {1: "n"}}
    assert_close(export(Fn(summed), randn(2, 5, 1), **options)(x), Fn(summed)(x))
    serve = export(Fn(checked), randn(2, 5, 1), sizes={"n": range(1, 80)}, **options)
    assert_close(serve(x), Fn(summed)(x))


@only_onnx
@cheaply
@pytest.mark.parametrize(
    "kept",
    [
        lambda n: ops.cast(ops.ceil(ops.cast(n, "float32") / 10 * 3), "int32"),
        pytest.param(lambda n: ops.cast(ops.multiply(n, 0.7), "int32"), marks=pytest.mark.slow),
    ],
    ids=["quotient", "product"],
)
def test_a_share_of_a_size_is_right_at_round_lengths_or_refused(export, kept):
    model = Fn(lambda x: ops.sum(ops.where(ops.arange(n := ku.dim_size(x, 1)) < kept(n), x, 0), 1))
    try:
        serve = export(model, randn(2, 8), dynamic_axes=[1])
    except ValueError as error:
        refusal = str(error)
    else:
        refusal = ""
        for x in (np.ones((1, n), "float32") for n in range(10, 200, 10)):
            assert_close(serve(x), model(x))
    assert not refusal or (BACKEND != "tensorflow" and "compute in integers" in refusal)


@cheaply
@only_onnx
def test_a_test_of_the_ratio_of_two_sizes_is_found(export):
    def call(x):
        _, height, width = x.shape
        is_wide = type(height) is int and math.isclose(width / height, 16 / 9, rel_tol=0.001)
        return x * 2 if is_wide else x

    with pytest.raises(ValueError, match=r"test_python_on_sizes\.py"):
        export(Fn(call), randn(1, 5, 5), dynamic_axes=[1, 2])
