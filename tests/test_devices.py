"""What only an accelerator brings out: each on a stand-in for it, and on a real one if present."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils import layers, sparse, torchlike
from kerasutils.backends import backend
from tests.helpers import Fn, assert_close, assert_trains_as_eagerly, gradients, randn, staged

only_torch = pytest.mark.backends("torch")
stand_in_and_gpu = pytest.mark.parametrize(
    "stands_in", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["stand-in", "gpu"]
)
EDGES = np.int32([[0, 1], [1, 0], [1, 0], [2, 2], [0, 1]])

HOST_CALLS = {
    "Cond": lambda x: (layers.Cond(L.Dense(3)), x, {"pred": False}),
    "StochasticDepth": lambda x: (layers.StochasticDepth(L.Dense(3), 0.5), x, {}),
    "skipped block": lambda x: (layers.StochasticDepth(L.Dense(3), 1), x, {"training": True}),
    "WarmupGate": lambda x: (layers.WarmupGate(L.Dense(3), 5), x, {}),
    "Windowed": lambda x: (layers.Windowed(L.Identity(), 3), x, {"mask": x[..., 0] > 0}),
    "GraphConv": lambda x: (
        layers.GraphConv(2),
        [x[0], x.new_tensor(EDGES).int(), x.flatten()[:5]],
        {},
    ),
    "GraphAttention": lambda x: (layers.GraphAttention(2), [x[0], x.new_tensor(EDGES).int()], {}),
}


@only_torch
@stand_in_and_gpu
@pytest.mark.parametrize("name", HOST_CALLS)
def test_a_host_tensor_follows_the_layer_to_its_device(torch, name, stands_in):
    layer, inputs, options = HOST_CALLS[name](torch.ones(2, 4, 3))
    layer(inputs, **options)
    with keras.device("meta") if stands_in else contextlib.nullcontext():
        assert layer(inputs, **options).device == ops.zeros(()).device


@only_torch
@stand_in_and_gpu
def test_host_tensors_follow_a_sparse_tensor_to_its_device(torch, stands_in):
    with keras.device("meta") if stands_in else contextlib.nullcontext():
        a = sparse.SparseTensor(torch.tensor(EDGES), torch.ones(5), (3, 3))
        results = [a.indices, a.values, sparse.spmm(a, torch.ones(3, 2))]
        results.append(sparse.sampling_dot(torch.ones(3, 2), torch.ones(3, 2), a).values)
        assert {x.device for x in results} == {ops.zeros(()).device}


@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
@stand_in_and_gpu
def test_a_window_of_nothing_but_padding_never_meets_cudnn(stands_in):
    class LikeCudnn(L.GRU):
        def inner_loop(self, sequences, initial_state, mask, training=False):
            if self.use_cudnn and ku.constant_value(mask) is not None:
                assert ku.constant_value(mask).any(1).all()
            return super().inner_loop(sequences, initial_state, mask, training)

    gru, x = (LikeCudnn if stands_in else L.GRU)(2, return_sequences=True), randn(1, 8, 3)
    y = layers.Windowed(gru, 4)(x, mask=np.arange(8)[None] < 3)
    assert_close(y[:, :3], gru(x[:, :3]), 2e-3)
    assert gru.use_cudnn == "auto"


@pytest.mark.backends("tensorflow")
@stand_in_and_gpu
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_xla_is_left_off_for_a_predicate_that_it_cannot_read(dtype, stands_in, monkeypatch):
    if stands_in:
        monkeypatch.setattr(backend.runtime, "is_gpu_available", lambda: True)
    inputs, flag = keras.Input((3,)), keras.Variable(1, dtype=dtype, trainable=False)
    model = keras.Model(inputs, layers.Cond(L.Rescaling(2))(inputs, pred=flag))
    assert all(layer.supports_jit for layer in model.layers) == (dtype == "int64")
    assert_close(model.predict_on_batch(randn(2, 3)), randn(2, 3) * 2)


@stand_in_and_gpu
def test_repeated_entries_never_meet_cusparse(stands_in, monkeypatch):
    if stands_in:
        if keras.backend.backend() != "torch":
            pytest.skip("only torch calls cuSPARSE")
        from kerasutils.sparse import _torch as kernels

        monkeypatch.setattr(kernels, "_uses_cusparse", lambda x: True)
        monkeypatch.setattr(kernels, "_csr", None)

    def product(values, x):
        return sparse.spmm(sparse.SparseTensor(EDGES, values, (3, 3)), x) ** 2

    def dense_product(values, x):
        return ops.segment_sum(ops.take(x, EDGES[:, 1], 0) * values[:, None], EDGES[:, 0], 3) ** 2

    arrays = randn(5), randn(3, 2)
    assert_close(gradients(product, *arrays), gradients(dense_product, *arrays))


@stand_in_and_gpu
def test_integer_matrices_multiply_exactly(stands_in):
    a = np.int32([[2**24 + 1, 1], [3, -2]])
    product = torchlike.matmul(a, np.int32([[1, 0], [2, 1]]))
    assert ops.convert_to_numpy(product).tolist() == [[2**24 + 3, 1], [-1, -2]]
    assert ku.device_of(product) == ku.default_device()


@only_torch
@pytest.mark.parametrize(
    ("present", "device", "expected"),
    [
        ("cuda", "cuda", "gpu:1"),
        ("cuda", "cuda:0", "gpu:0"),
        ("mps", "mps", "mps:0"),
        ("mps", "gpu", "mps:0"),
        ("xpu", "xpu", "xpu:1"),
        ("mps", "cuda", None),
        ("cuda", "xpu", None),
    ],
)
def test_torchs_names_for_accelerators(torch, monkeypatch, present, device, expected):
    for name, module in {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}.items():
        monkeypatch.setattr(module, "is_available", lambda name=name: name == present)
    for module in (torch.cuda, torch.xpu):
        monkeypatch.setattr(module, "current_device", lambda: 1)
    chosen, real_scope = [], keras.device
    monkeypatch.setattr(keras, "device", lambda name: chosen.append(name) or real_scope("cpu"))
    assert ku.is_gpu_available()
    with contextlib.nullcontext() if expected else pytest.raises(ValueError, match="no GPU"):
        torchlike.zeros(1, device=device)
    assert chosen == [expected] * bool(expected)


@pytest.mark.gpu
def test_cuda_is_the_default_device():
    assert ku.device_of(torchlike.zeros(1, device="cuda")) == ku.default_device()


@pytest.mark.gpu
def test_branches_train_on_a_gpu_while_sizes_vary():
    block = lambda: layers.StochasticDepth(L.Conv1D(3, 3, padding="same"), 0.4, seed=1)  # noqa: E731
    assert_trains_as_eagerly(lambda x: layers.WarmupGate(block(), 1)(x), tolerance=1e-2)


@ku.autograph
def halved_until_small(x):
    while ops.max(ops.abs(x)) > 0.5:
        x = x / 2
    return x


ROWS, KERNELS = np.float32([[3, -1], [-2, 4], [1, 1]]), randn(2, 2, 2)
FEATURES = {
    "autograph": (halved_until_small, ROWS / 8),
    "loop": (lambda x: ku.smart_while(lambda x: ops.max(x) < 9, lambda x: 2 * x, x), 4 * ROWS),
    "scan": (lambda x: ku.smart_scan(lambda s, v: (s + v, s + v), 0 * x[0], x)[1], ROWS.cumsum(0)),
    "route": (
        lambda x: ku.smart_route(x[:, 0] > 0, [ops.negative, ops.square], x),
        np.where(ROWS[:, :1] > 0, ROWS**2, -ROWS),
    ),
    "experts": (
        lambda x: ku.ragged_dot(x, KERNELS, ops.array([1, 2])),
        np.concatenate([ROWS[:1] @ KERNELS[0], ROWS[1:] @ KERNELS[1]]),
    ),
    "at": (
        lambda x: ku.at(ku.at(x)[x < 0].set(0.0))[1].add(1.0),
        ROWS.clip(0) + np.float32([[0], [1], [0]]),
    ),
    "compress": (lambda x: ku.compress(x, x[:, 0] > 0, 2)[0], ROWS[::2]),
    "error_if": (lambda x: ku.error_if(x, x > 9, "too large"), ROWS),
}


@stand_in_and_gpu
@pytest.mark.parametrize("name", FEATURES)
def test_each_feature_stays_on_the_default_device(name, stands_in):
    function, expected = FEATURES[name]
    for run in [function] if stands_in else [function, staged(function)]:
        result = run(ops.array(ROWS))
        assert ku.device_of(result) == ku.default_device()
        assert_close(result, expected, 5e-3)
    if not stands_in:
        with keras.device("cpu:0"):
            on_cpu = gradients(function, ROWS)
        assert_close(gradients(function, ROWS, compiled=True), on_cpu, 5e-3)


@stand_in_and_gpu
def test_a_run_is_inspected_and_a_failed_check_leaves_the_device_usable(stands_in):
    model = keras.Sequential([keras.Input((2,)), L.Rescaling(2), Fn(FEATURES["error_if"][0])])
    with pytest.raises(ValueError, match="too large"):
        model.predict_on_batch(9 * ROWS)
    assert "rescaling" in str(ku.inspect_run(model, ROWS))
    assert_close(model.predict_on_batch(ROWS), 2 * ROWS)
