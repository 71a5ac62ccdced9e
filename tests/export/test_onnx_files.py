"""What the ONNX writers promise besides right numbers."""

import logging

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.backends import backend
from kerasutils.export._onnx import files as onnx_files
from kerasutils.export._onnx.graphs import onnx_ir
from kerasutils.export.portable import Export
from tests.export.converting import convert, job_for, operators, serving, write
from tests.helpers import (
    Fn,
    assert_close,
    counter,
    needs_computed_slices,
    randn,
    to_numpy,
    to_tensors,
)

onnx = pytest.importorskip("onnx")


def with_large_weights():
    """They are read at the top, in a loop, in a branch and by a recurrent operator."""
    conv = L.Conv1D(130, 1)
    branch = Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: conv(x), lambda: x), conv)
    loop = ku.layers.Repeat(L.Dense(130, "tanh"), 3)
    return keras.Sequential([keras.Input((None, 130)), L.Dense(130), loop, branch, L.LSTM(40)])


def test_large_weights_reach_the_file_but_not_the_converter(tmp_path, monkeypatch):
    save, sizes = onnx_files.save, []

    def measure_and_save(model, conversion):
        sizes.append(onnx_ir().to_proto(model).ByteSize())
        save(model, conversion)

    monkeypatch.setattr(onnx_files, "save", measure_and_save)
    model, x = with_large_weights(), randn(3, 5, 130)
    serve = convert(model, randn(2, 4, 130), tmp_path)
    assert sizes[0] < 150_000 < 4 * model.count_params() < serve.path.stat().st_size
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert [port.name for port in onnx.load(serve.path).graph.input] == ["x"]
    for inputs in (x, -x):
        assert_close(serve(inputs), to_numpy(model(inputs)), 1e-4)


@pytest.mark.slow_on("jax", "torch")
def test_no_stock_layer_needs_its_weights_as_constants(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "LARGE_WEIGHT", 0)
    layers = [
        *(L.Embedding(9, 4), L.Conv2D(4, 3, 2), L.BatchNormalization(), L.DepthwiseConv2D(2)),
        *(L.SeparableConv2D(4, 2), L.Conv2D(4, 1, groups=2), L.Conv2DTranspose(4, 2, 2)),
        *(L.LayerNormalization(), L.PReLU(), L.EinsumDense("bhwc,cd->bhwd", (None, None, 2))),
    ]
    model, ids = keras.Sequential(layers), np.int32(abs(randn(3, 9, 9)) * 2)
    serve = convert(model, ids[:2], tmp_path, axes=[0])
    assert_close(serve(ids), to_numpy(model(ids)), 1e-3)


@pytest.mark.slow_on("jax", "torch")
def test_weights_past_the_limit_go_into_one_more_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "LARGEST_FILE", 100_000)
    model, x = keras.Sequential([L.Dense(130), L.Dense(131)]), randn(3, 130)
    serve = convert(model, x, tmp_path, axes=[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert serve.path.stat().st_size < 10_000
    assert_close(serve(x), to_numpy(model(x)), 1e-4)


def test_a_failed_check_raises_with_its_message(tmp_path):
    def call(x):
        x = ku.smart_cond(ops.sum(x) > 0, lambda: ku.error_if(x, x > 9, "Too large."), lambda: x)
        return ku.error_if(ku.error_if(x, x < -99, "Too small: é."), x < -99, "Too small: é.")

    serve = convert(Fn(call), randn(2, 2), tmp_path)
    assert_close(serve(np.float32([[10, -20]])), np.float32([[10, -20]]))
    for value, message in ((10, "Too large."), (-100, "Too small: é.")):
        with pytest.raises(Exception, match=message):
            serve(np.float32([[value, 0]]))


@pytest.mark.backends("torch")
@pytest.mark.parametrize("reads", ["two views", "a float of sizes", "a layer that runs again"])
def test_a_branch_stays_real_whatever_it_reads(reads, tmp_path):
    dense = L.Dense(3)

    def call(x):
        first, second, scale = x[:, 0], x[:, 1], (8 / x.shape[0]) ** 0.5
        branches = {
            "two views": lambda: first + second,
            "a float of sizes": lambda: first * scale,
            "a layer that runs again": lambda: dense(first) + dense.bias.value.contiguous(),
        }
        return dense(ku.smart_cond(ops.sum(x) > 0, branches[reads], lambda: first))

    dense.build((None, 3))
    model, x = Fn(call, dense), randn(2, 4, 3)
    serve = convert(model, x, tmp_path, axes=[0])
    assert "If" in operators(serve.path)
    for inputs in (x, -x):
        assert_close(serve(inputs), to_numpy(model(inputs)))


@pytest.mark.backends("torch")
@pytest.mark.parametrize("format", ["onnx"])
def test_a_counter_in_a_branch_leaves_the_branch_real(export):
    count = counter()

    def counted(x):
        count.assign_add(1)
        return x * 2

    model = Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: counted(x), lambda: x), count)
    assert "If" in operators(export(model, randn(2, 3)).report.path)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("format", ["torch"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.pad(x, [(0, 0), (0, -x.shape[1] % 4), (1, 0)]),
        pytest.param(
            lambda x: ops.average_pool(x, 2, 2, "same") + ops.max_pool(x, 2, 2, "same"),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda x: ops.slice(x, (0, ops.argmax(x[0, :, 0]), 0), (x.shape[0], 1, 3)),
            marks=needs_computed_slices,
        ),
    ],
    ids=["padding that may be none", "pooling", "a computed slice"],
)
def test_a_torch_program_serves_every_length(export, function):
    serve = export(Fn(function), randn(2, 5, 3), dynamic_axes=[1])
    for x in (randn(3, 8, 3), randn(1, 7, 3)):
        assert_close(serve(x), to_numpy(function(to_tensors(x))))


@pytest.mark.backends("torch")
def test_a_writer_tells_of_the_sizes_that_python_compared(tmp_path):
    model = Fn(lambda x: x if x.shape[1] <= 100_000 else -x)
    job = job_for(model, randn(2, 4), tmp_path / "model.pt2")
    (test,) = write(job, backend.part(Export).torch_program[0])
    assert (test.axes, test.limits) == (((0, 1),), (100_000,))
    assert test.line.startswith(__file__)
    assert [test.holds([(1, size)]) for size in (100_000, 100_001)] == [True, False]


@pytest.mark.backends("torch")
@pytest.mark.parametrize("made", [{}, {"all": "tf32"}, {"all": "tf32", "matmul": "tf32"}])
def test_full_precision_leaves_what_was_inherited_inheriting(made):
    from torch import backends

    backends.cudnn.allow_tf32 = True  # As after any `torch.export`. No setter restores the default.
    levels = {"all": backends, "matmul": backends.cuda.matmul, "conv": backends.cudnn.conv}

    def settings_under(top):
        own, backends.fp32_precision = backends.fp32_precision, top
        found = [level.fp32_precision for level in levels.values()]
        backends.fp32_precision = own
        return own, found

    try:
        for name, setting in made.items():
            levels[name].fp32_precision = setting
        before = [settings_under(top) for top in ("none", "ieee", "tf32")]
        with backend.runtime.full_precision():
            assert {level.fp32_precision for level in levels.values()} == {"ieee"}
        assert [settings_under(top) for top in ("none", "ieee", "tf32")] == before
    finally:
        for name in made:
            levels[name].fp32_precision = "none"


@pytest.mark.backends("torch")
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_torchs_older_flags_can_be_read_at_full_precision(precision):
    import torch

    def flags():
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        return torch.get_float32_matmul_precision(), cuda.matmul.allow_tf32, cudnn.allow_tf32

    with backend.runtime.full_precision():  # It undoes the levels that the next line sets.
        torch.set_float32_matmul_precision(precision)
        before = flags()
        with backend.runtime.full_precision():
            inside = flags()
        after = flags()
        torch.set_float32_matmul_precision("highest")
    assert (inside, after) == (("highest", False, False), before)


@pytest.mark.backends("jax")
def test_jax_and_logging_are_as_they_were(tmp_path, monkeypatch):
    import jax

    @jax.jit
    def own_function(x):
        return jax.numpy.take(jax.numpy.cumsum(x, axis=0), jax.numpy.arange(2), axis=1)

    monkeypatch.setattr(logging.root, "handlers", [])
    before = dict(vars(jax.numpy)), dict(vars(jax.lax))
    model, x = Fn(own_function), np.ones((2, 3), "float32")
    job = job_for(model, x, tmp_path / "model.onnx", axes=())
    jax.clear_caches()  # So that the converter is the first to trace the function.
    write(job, backend.part(Export).onnx[0])
    assert (vars(jax.numpy), vars(jax.lax), logging.root.handlers) == (*before, [])
    assert jax.numpy.cumsum.__module__.startswith("jax.")
    assert_close(model(x), np.float32([[1, 1], [2, 2]]))


@pytest.mark.backends("jax")
def test_a_size_that_is_declared_with_a_step_can_be_computed_with(tmp_path):
    model = Fn(lambda x: ops.cast(ops.arange(x.shape[1] - 1), "float32") + x[:, 1:])
    job = job_for(model, randn(2, 4), tmp_path / "model.onnx")
    declared = job.inputs[0]._replace(bounds={1: range(4, 99, 3)})
    write(job._replace(inputs=[declared]), backend.part(Export).onnx[1])
    assert_close(serving(job.path)(randn(3, 10)), to_numpy(model(randn(3, 10))))


@pytest.fixture
def keeping_64_bits():
    if not hasattr(keras.config, "set_x64_mode"):
        pytest.skip("Keras has this mode from 3.16 on")
    import jax

    mode, flag = keras.config.x64_mode(), jax.config.jax_explicit_x64_dtypes
    keras.config.set_x64_mode("explicit_x64")
    yield
    jax.config.update("jax_explicit_x64_dtypes", flag)
    keras.config.set_x64_mode(mode)


@pytest.mark.backends("jax")
@pytest.mark.usefixtures("keeping_64_bits")
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda n: ku.smart_cond(n[0, 0] > 0, lambda: n + n, lambda: n), [[2**40 + 5, -(2**35)]]),
        (lambda n: ops.sin(ops.cast(n - n[:, ::-1], "float32")), [[2**40 + 5, 2**40]]),
        (lambda x: x + x, [[1 + 1e-12, 2]]),
        (lambda x: ops.sin(ops.cast(x - x[:, :1], "float32")), [[1e12, 1e12 + 1]]),
    ],
    ids=["int64", "int64 to float32", "float64", "float64 to float32"],
)
def test_64_bits_are_kept(function, x, tmp_path):
    model, x = Fn(function, autocast=False), np.array(x * 2)
    tensor = ops.convert_to_tensor(x, x.dtype.name)
    assert_close(tensor, x, 0)
    expected = to_numpy(model(tensor))
    served = convert(model, x, tmp_path, axes=[0])(x)
    assert_close(served, expected, 1e-14 if expected.itemsize == 8 else 1e-6)


@pytest.mark.parametrize("shape", [(2, 128), (2, 3, 128)])
def test_a_tied_weight_is_read_without_a_transposed_copy(shape, tmp_path, monkeypatch):
    class Tied(keras.Layer):
        def build(self, shape):
            self.table = self.add_weight((200, 128))

        def call(self, x):
            return ops.matmul(x, ops.transpose(self.table))

    monkeypatch.setattr(onnx_files, "_CHUNK", 30_000)  # The last part of it is shorter.
    model, x = Tied(), randn(*shape)
    model.build(shape)
    serve = convert(model, x, tmp_path, axes=(0,))
    assert "Transpose" not in operators(serve.path)
    assert_close(serve(x[:1]), x[:1] @ model.table.numpy().T, 1e-4)
