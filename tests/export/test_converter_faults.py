"""Each fault of a converter that we repair. If a bare converter passes, its repair can go."""

from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.export.converting import convert, convert_bare
from tests.helpers import (
    BACKEND,
    KERAS,
    Fn,
    assert_close,
    randn,
    run_python,
    to_numpy,
    to_tensors,
)

TF, JAX, TORCH = "tensorflow", "jax", "torch"
KERNEL = randn(3, 3, 2)
WEIGHT = keras.Variable(randn(1, 3, 3))
WHOLE = np.int32(randn(3, 7, 3) * 4)
FAR_OUT = randn(3, 7, 3) * 120
TIED = np.random.default_rng(0).choice(np.float32([-1, -0.0, 0, 2]), (3, 21, 3))


class Fault(NamedTuple):
    backends: set[str]
    function: Callable
    shown_by: np.ndarray = randn(3, 7, 3, seed=1)  # The example has the shape (2, 4, 3).


def batch(x):
    return ops.shape(x)[0]


def length(x):
    return ops.shape(x)[1]


def loudest(x):
    return ops.cast(ops.argmax(x[0, :, 0]), "int32")


def twice(x):
    state = ku.smart_while(
        lambda s: ops.sum(s[0]) < 9, lambda s: (s[0] + 1, s[1], s[1]), (x, x, -x)
    )
    return state[1] + state[2]


def differences(x, **options):
    return ku.smart_scan(lambda last, x: (x, x - last), x[:, 0], x[:, 1:], axis=1, **options)[1]


def scatter_in_a_scan(x):
    def step(total, row):
        table = ops.scatter_update(ops.zeros((5, 3)), ops.argmax(row[:1], 1)[:, None], row[:1])
        return total + ops.ones((batch(x), 3)) * ops.sum(table, 0), None

    return ku.smart_scan(step, x[:, 0], x, axis=1)[0]


def branch_in_a_loop(x):
    def body(x):
        return ku.smart_cond(ops.sum(x) > 0, lambda: x * 2, lambda: -x)

    return ku.smart_while(lambda x: ops.max(x) < 9, body, x)


def convolution_in_a_branch(x):
    return ku.smart_cond(ops.sum(x) > -99, lambda: ops.conv_transpose(x, WEIGHT), lambda: x)


def one_function_called_twice(x):
    import tensorflow as tf

    @tf.function(autograph=False)
    def fold(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: x - 1, lambda: x * 2)

    return fold(fold(x))


def compiled_function(x):
    import tensorflow as tf

    return tf.function(tf.sin, jit_compile=True, autograph=False)(x + 1) + 1


def with_default(x):
    import tensorflow as tf

    def branch():
        return x + tf.compat.v1.placeholder_with_default(tf.ones(1), [None])

    return tf.cond(tf.reduce_sum(x) > -99, branch, lambda: x)


def two_reshapes(x):
    column = ops.reshape(x, (batch(x), length(x) * 3, 1))
    return ops.reshape(column, (batch(column), length(column)))


def in_three_dimensions(x):
    return ops.conv(x[:, :, :, None, None], randn(2, 2, 1, 1, 2), (2, 1, 1), "same")


def loss_of_the_first_class(x):
    return ops.sparse_categorical_crossentropy(ops.zeros(ops.shape(x)[:2], "int32"), x, True)


def three_doublings(x):
    return ops.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y * 2), (0, x))[1]


def pooled(pool, size):
    return lambda x: pool(x, size, 2, "same")


FAULTS = {
    "erfc": Fault({TF, JAX, TORCH}, lambda x: ops.log(ops.erfc(x + 5))),
    "expm1": Fault({TF, JAX, TORCH}, lambda x: ops.expm1(x * 1e-9) * 1e9),
    "log1p": Fault({TF, JAX, TORCH}, lambda x: ops.log1p(x * 1e-9) * 1e9),
    "integer //": Fault({TF, JAX}, lambda n: n // 2, WHOLE),
    "// 0": Fault({JAX}, lambda n: ops.where(n != 0, 9 // n, 0), WHOLE),
    "integer %": Fault({TF, JAX}, lambda n: n % 3, WHOLE),
    "float %": Fault({TF, JAX}, lambda x: x % 0.7, randn(3, 7, 3) * 1e6),
    "argmax": Fault({TF, JAX}, lambda x: ops.argmax(x, 1)),
    "one_hot": Fault({TF, JAX}, lambda n: ops.one_hot(n, 4), WHOLE),
    "where of NaN": Fault({TF}, lambda x: ops.where(x > 0, ops.sqrt(x), 0.0)),
    "where of bools": Fault({JAX, TORCH}, lambda x: ops.where(x > 0, x > 1, x < -1)),
    "roll": Fault({TF}, lambda x: ops.roll(x, 2, 1)),
    "segments": Fault({TF}, lambda n: ops.segment_sum(n[0], n[0, :, 0] % 5 - 2, 3), WHOLE),
    "sort": Fault({JAX}, lambda x: ops.sort(x, 1)),
    "stable sort": Fault({TORCH}, lambda x: x.sort(dim=1, stable=True)[0]),
    "top_k": Fault({JAX}, lambda x: ops.top_k(x[..., 0], (length(x) + 1) // 2)[0]),
    "tile": Fault({JAX}, lambda x: ops.tile(x, (1, (length(x) + 1) // 2, 1))),
    "pad": Fault({JAX}, lambda x: ops.pad(x, [(0, 0), (0, length(x) % 4), (0, 0)])),
    "last steps": Fault({JAX}, lambda x: x[:, -3:]),
    "broadcast": Fault({JAX}, lambda x: ops.zeros((batch(x), length(x) + 1))),
    "no steps": Fault({JAX}, lambda x: x[:, 1:, 0, None] * ops.ones(2), randn(3, 1, 3)),
    "half, rounded up": Fault({JAX, TORCH}, lambda x: ops.zeros((-(-length(x) // 2),))),
    "slice": Fault({TORCH}, lambda x: ops.slice(x, (0, loudest(x), 0), (batch(x), 1, 3))),
    "slice past the end": Fault({JAX}, lambda x: ops.slice(x, (0, 0, loudest(x) + 2), (1, 1, 2))),
    "slice_update": Fault({TF, JAX}, lambda x: ops.slice_update(x, (0, loudest(x), 0), x[:, :1])),
    "scatter": Fault({TORCH}, lambda x: x.index_put([loudest(x)[None] * 0], x[:1] * 2)),
    "take_along_axis": Fault({TORCH}, lambda x: ops.take_along_axis(x, ops.argsort(x, 2), 2)),
    "arange": Fault({TORCH}, lambda x: ops.arange(length(x) + 1)),
    "size as a tensor": Fault({TORCH}, lambda x: x / ops.cast(length(x), "float32")),
    "mean": Fault({TORCH}, lambda x: x - ops.mean(x)),
    "squeeze": Fault({TORCH}, lambda x: x.squeeze(2)),
    "mixed comparison": Fault({TORCH}, lambda x: x.greater(x.int())),
    "same convolution": Fault({JAX, TORCH}, lambda x: ops.conv(x, KERNEL[:2], 2, "same")),
    "same average": Fault({JAX, TORCH}, pooled(ops.average_pool, 2)),
    "same maximum": Fault({JAX, TORCH}, pooled(ops.max_pool, 2)),
    "pooling": Fault({JAX}, lambda x: ops.max_pool(ops.expand_dims(x, -1), (1, 2), (1, 1))),
    "scan of no steps": Fault({TF, JAX}, differences, randn(3, 1, 3)),
    "scatter in a scan": Fault({JAX}, scatter_in_a_scan),
    "branch in a loop": Fault({TORCH}, branch_in_a_loop),
    "convolution in a branch": Fault({TF}, convolution_in_a_branch),
    "one function called twice": Fault({TF}, one_function_called_twice),
    "compiled function": Fault({TF}, compiled_function),
    "placeholder": Fault({TF}, with_default),
    "two reshapes": Fault({TF}, two_reshapes),
    "log_sigmoid": Fault({TORCH}, ops.log_sigmoid, FAR_OUT),
    "tail of a sigmoid": Fault({TF, JAX, TORCH}, lambda x: ops.log(ops.sigmoid(x - 20) + 1e-30)),
    "logaddexp": Fault({TORCH}, lambda x: ops.logaddexp(x, ops.logaddexp2(x, x - 1)), FAR_OUT),
    "hypot": Fault({TORCH}, lambda x: ops.hypot(x, ops.fmax(x, ops.sqrt(x))), TIED),
    "arctan2": Fault({TF, TORCH}, lambda x: ops.arctan2(x[..., 0], x[..., 1]), TIED),
    "copysign": Fault({TF, JAX, TORCH}, lambda x: ops.copysign(x + 3, x), TIED),
    "top_k of zeros": Fault({JAX}, lambda x: ops.top_k(x, 2)[1], TIED),
    "float //": Fault({TF}, lambda x: ops.floor_divide(x, 0.7)),
    "cast": Fault({JAX}, lambda x: ops.cast(x * 1e8, "int32"), FAR_OUT),
    "sum that wraps": Fault({TF}, lambda n: ops.sum(n * 0 + 2**30, 1), WHOLE),
    "integer one_hot": Fault({TF, JAX}, lambda n: ops.one_hot(n % 4, 4, dtype="int32"), WHOLE),
    "cumprod": Fault({JAX, TORCH}, lambda x: ops.cumprod(x, 1)),
    "digitize": Fault({TF}, lambda x: ops.digitize(x, [-1.0, 0.0, 1.0]), TIED),
    "scatter of repeats": Fault({TF}, lambda x: ops.scatter([[0], [0]], x[0, :2], (2, 3))),
    "crossentropy": Fault({TF}, loss_of_the_first_class, FAR_OUT),
    "epsilon": Fault({TORCH}, lambda x: ops.log(ops.abs(x) + 1e-9), TIED),
    "window": Fault({TF, TORCH}, lambda x: ops.multiply(x, ops.bartlett(3))),
    "counted loop": Fault({TORCH}, three_doublings),
    "nearest": Fault(
        {TF}, lambda x: ops.image.resize(x[..., None], (24, 3), "nearest"), randn(1, 224, 3)
    ),
    "resized integers": Fault({TF}, lambda n: ops.image.resize(n[..., None], (2, 2)), WHOLE),
    "mirror": Fault({JAX}, lambda x: ops.pad(x, [(0, 0), (2, 3), (0, 0)], "reflect")),
    "3D convolution": Fault({JAX}, in_three_dimensions),
}
if KERAS < (3, 13):
    # It has no `erfc`, has a `roll` that tf2onnx converts, and reads torch's sizes as ints.
    del FAULTS["erfc"], FAULTS["roll"], FAULTS["size as a tensor"], FAULTS["slice"]
    del FAULTS["hypot"], FAULTS["copysign"]
if BACKEND == JAX:
    import jax

    def backward_sums(x):
        steps = jax.numpy.swapaxes(x, 0, 1)
        return jax.lax.scan(lambda total, x: (total + x,) * 2, steps[0], steps, reverse=True)[1]

    FAULTS["backward scan"] = Fault({JAX}, backward_sums)
    FAULTS["bits"] = Fault({JAX}, lambda x: jax.lax.bitcast_convert_type(x, "int32"))

# The oldest jax2onnx that we support still needs these repairs.
MENDED_UPSTREAM = {"expm1", "log1p", "one_hot"} if BACKEND == JAX else set()

each_fault = pytest.mark.parametrize("name", [n for n in FAULTS if BACKEND in FAULTS[n].backends])


def example_for(fault):
    return (np.abs(randn(2, 4, 3)) * 2).astype(fault.shown_by.dtype)


def assert_serves(serve, fault):
    assert_close(serve(fault.shown_by), to_numpy(fault.function(to_tensors(fault.shown_by))), 1e-4)


@each_fault
def test_the_fault_is_repaired(name, tmp_path):
    fault = FAULTS[name]
    assert_serves(convert(Fn(fault.function), example_for(fault), tmp_path), fault)


@pytest.mark.slow_on(TORCH)
@pytest.mark.xfail(reason="the converter's own fault")
@pytest.mark.filterwarnings("ignore")
@each_fault
def test_the_bare_converter_needs_no_repair(name, tmp_path):
    if (
        name in MENDED_UPSTREAM
        and pytest.importorskip("jax2onnx")
        and version("jax2onnx") >= "0.18"
    ):
        pytest.skip("only an older jax2onnx has this fault")
    if name == "float //" and KERAS < (3, 16):
        pytest.skip("older Keras writes this op another way")
    fault = FAULTS[name]
    assert_serves(convert_bare(fault.function, example_for(fault), tmp_path), fault)


def test_a_loop_may_return_an_unchanged_value_twice(tmp_path):
    fault = Fault({BACKEND}, twice)
    assert_serves(convert(Fn(twice), example_for(fault), tmp_path), fault)


@pytest.mark.backends(TF, JAX)
@pytest.mark.parametrize(
    "bare", [False, pytest.param(True, marks=pytest.mark.xfail(raises=AssertionError))]
)
def test_a_loop_carries_only_what_changes(bare, tmp_path):
    onnx = pytest.importorskip("onnx")

    def call(x):
        return ops.while_loop(lambda y: ops.sum(y) < 9, lambda y: y + x * x, x)

    x = randn(2, 4)
    serve = convert_bare(call, x, tmp_path) if bare else convert(Fn(call), x, tmp_path)
    (loop,) = (node for node in onnx.load(serve.path).graph.node if node.op_type == "Loop")
    body = loop.attribute[0].g
    assert (
        sum(port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for port in body.input) == 1
    )


@pytest.mark.slow
@pytest.mark.backends(JAX)
@pytest.mark.xfail(raises=AssertionError, reason="it replaces `jnp.cumsum`, and logs to the root")
def test_bare_jax2onnx_leaves_the_process_alone():
    pytest.importorskip("jax2onnx")
    code = """
import logging, jax.numpy as jnp, jax2onnx
cumsum = jnp.cumsum
jax2onnx.to_onnx(jnp.sin, [(1,)])
print(jnp.cumsum is cumsum or not logging.root.handlers)
"""
    assert run_python("-c", code).stdout.strip() == "True"
