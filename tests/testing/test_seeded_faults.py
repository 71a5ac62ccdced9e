"""Ten correct layers, each with one small fault at a time. docs/checking.md gives the score."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.testing import layer_report
from tests.helpers import BACKEND, randn

pytestmark = pytest.mark.slow
X = randn(4, 5, 3)


def loop(self, x, h, mask):
    step = lambda state: (state[0] + 1, ops.sin(state[1]) + h)  # noqa: E731
    return ku.smart_while(lambda state: state[0] < 3, step, (ops.array(0), h), 4)[1]


def route(self, x, h, mask):
    return ku.smart_route(ops.cast(x[:, 0, 0] > 0, "int32"), [ops.sin, lambda h: h * 2], h)


def attention(self, x, h, mask):
    scores = ops.einsum("bqd,bkd->bqk", h, h)
    return ops.matmul(ops.softmax(ops.where(mask[:, None], scores, -1e4)), h)


def scan(self, x, h, mask):
    return ku.smart_scan(lambda total, h: (total / 2 + h,) * 2, h[:, 0], h, axis=1)[1]


# What the layer makes of `h`, the tensor that a fault is put into.
HOSTS = {
    "plain": lambda self, x, h, mask: h,
    "masked logits": lambda self, x, h, mask: ops.where(np.array([True, False, False]), h, -6e4),
    "integers": lambda self, x, h, mask: ops.cast(ops.cast(h, "float32") * 300, "int32"),
    "probabilities": lambda self, x, h, mask: ops.softmax(h * 2),
    "zero gate": lambda self, x, h, mask: x + 8 * self.gate * h,
    "branch": lambda self, x, h, mask: ku.smart_cond(x[0, 0, 0] > 0, lambda: h * h, lambda: -h),
    "loop": loop,
    "route": route,
    "attention": attention,
    "scan": scan,
}


def swapped_when_traced(self, h, training):
    return ops.where((h > 0) != ku.is_symbolic_tensor(h), h, h * 0.9)


def python_counter(self, h, training):
    self.calls += training
    return h * (1.01 if self.calls > 1000 else 1.0)


def noise(self, h, seed):
    return h + 0.01 * keras.random.normal(ops.shape(h), dtype=h.dtype, seed=seed)


def overflow(self, h, training):
    return h + ops.sin(ops.square(h * 900)) * 1e-7


# name: (what it does to `h`, the check that must fail)
FAULTS = {
    "1% when traced": (lambda s, h, t: h * (1.01 if ku.is_symbolic_tensor(h) else 1.0), "compiled"),
    "swapped when traced": (swapped_when_traced, "compiled"),
    "python counter": (python_counter, "compiled"),
    "numpy draw": (lambda s, h, t: h * float(np.random.uniform(1, 1.02)) if t else h, "compiled"),
    "frozen size": (lambda s, h, t: h * 1.01 if h.shape[1] == 64 else h, "dynamic_sizes"),
    "batch from build": (lambda s, h, t: h * (1.01 if s.batch == 4 else 1.0), "dynamic_sizes"),
    "dropped argument": (lambda s, h, t: h * s.factor, "config"),
    "number outside the weights": (lambda s, h, t: h * s.drawn, "saving"),
    "noise in inference": (lambda s, h, t: noise(s, h, s.seeds), "outputs"),
    "int seed": (lambda s, h, t: noise(s, h, 3) if t else h, "outputs"),
    "padding leaks": (lambda s, h, t: h + 0.01 * ops.mean(h, 1, keepdims=True), "masks"),
    "stopped gradient": (lambda s, h, t: ops.stop_gradient(h), "gradients"),
    "overflow": (overflow, "mixed_precision"),
}
NEED_A_TRACE = ("1% when traced", "swapped when traced", "python counter")


class Host(keras.Layer):
    def __init__(self, host, fault=None, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.host, self.fault, self.factor, self.supports_masking = host, fault, factor, True
        self.dense, self.calls = L.Dense(3, dtype=self.dtype_policy), 0
        self.seeds = keras.random.SeedGenerator(0)

    def build(self, shape):
        self.dense.build(shape)
        self.batch, self.drawn = shape[0], float(np.random.uniform(1, 1.1))
        if self.host == "zero gate":
            self.gate = self.add_weight(shape=(), initializer="zeros")

    def call(self, x, training=False, mask=None):
        h = self.dense(x)
        h = h if self.fault is None else FAULTS[self.fault][0](self, h, bool(training))
        mask = ops.ones_like(x[..., 0], "bool") if mask is None else mask
        return HOSTS[self.host](self, x, h, mask)

    def get_config(self):
        own = {} if self.fault == "dropped argument" else {"factor": self.factor}
        return super().get_config() | {"host": self.host, "fault": self.fault} | own


@pytest.mark.parametrize("host", HOSTS)
def test_the_layer_passes_without_a_fault(host):
    assert layer_report(lambda: Host(host), X, dynamic_axes=[1]).failures == []


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_fails_its_check(fault, host):
    if BACKEND == "torch" and fault in NEED_A_TRACE:
        pytest.skip("nothing is traced on torch, so it changes no answer")
    if (host, fault) == ("integers", "stopped gradient"):
        pytest.skip("integers have no gradient to stop")
    check = FAULTS[fault][1]
    checks = None if BACKEND == "torch" else [check]  # There, all of them cost little.
    report = layer_report(lambda: Host(host, fault, 1.01), X, dynamic_axes=[1], checks=checks)
    assert [failure.name for failure in report.failures] == [check]
