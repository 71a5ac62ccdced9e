import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from kerasutils.testing import check_model, model_report
from tests.helpers import assert_close, randn

X = randn(4, 5, 3)
QUICK = ["outputs", "dynamic_sizes", "config"]
# Taking a model apart is the same on every backend, and costs least on torch.
on_torch = pytest.mark.slow_on("tensorflow", "jax")


class Scale(keras.Layer):
    def __init__(self, factor=1.0, fault=None, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.fault, self.supports_masking = factor, fault, True

    def call(self, x, offsets, training=False):
        if self.fault == "typo" and training:
            return x.missing
        return x * self.factor + offsets

    def get_config(self):
        own = {"fault": self.fault} | ({} if self.fault == "config" else {"factor": self.factor})
        return {**super().get_config(), **own}


class Block(keras.Layer):
    def __init__(self, fault=None, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.supports_masking = fault, True
        self.norm = L.BatchNormalization(dtype=self.dtype_policy)
        self.scale = Scale(2.0, fault, name=f"{self.name}_scale", dtype=self.dtype_policy)

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        # The offsets have no batch axis.
        return self.scale(self.norm(x)[..., None], offsets=ops.ones(4, x.dtype)[None, None, None])[
            ..., 0
        ]

    def get_config(self):
        return {**super().get_config(), "fault": self.fault}


def model_with(fault):
    inputs = keras.Input((None, 3))
    x = Block(name="second")(Block(name="first")(inputs))
    return keras.Model(inputs, L.Dense(2)(Block(fault, name="third")(x)), name="whole")


@on_torch
def test_a_correct_model_passes_and_is_left_unchanged():
    model = model_with(None)
    weights, attributes = model.get_weights(), [set(vars(layer)) for layer in model.layers]
    report = check_model(model, X)
    assert [each.layer for each in report] == [
        "first_scale, second_scale, third_scale",
        "first, second, third",
        "whole",
    ]
    assert report["second"]["training"].status == report["whole"]["saving"].status == "passed"
    assert_close(model.get_weights(), weights, 0)
    assert [set(vars(layer)) for layer in model.layers] == attributes


@pytest.mark.parametrize(("fault", "check"), [("typo", "outputs"), ("config", "config")])
@on_torch
def test_a_fault_is_laid_at_the_innermost_layer_that_has_it(fault, check):
    with pytest.raises(AssertionError, match=r"^third_scale failed 1 check") as caught:
        check_model(model_with(fault), X, checks=QUICK)
    assert [(f.layer, f.name) for f in caught.value.report.failures] == [("third_scale", check)]
    assert not any(name in str(caught.value) for name in ("first", "second", "whole"))
    assert "third_scale" in str(caught.value.report)


def test_compiling_a_model_is_no_fault_of_its_config():
    model = keras.Sequential([keras.Input((5, 3)), L.Dense(2)])
    model.compile("adam", keras.losses.Huber(2.0), metrics=["mae"])
    assert check_model(model, X, checks=["config"])[model.name]["config"].status == "passed"


@on_torch
def test_a_failure_can_be_expected_by_layer():
    expected = {"third_scale": {"outputs": "known"}}
    report = check_model(model_with("typo"), X, checks=QUICK, expected_failures=expected)
    assert report["third_scale"]["outputs"].status == "xfailed"


def test_a_baked_in_batch_size_and_a_layer_that_cannot_be_copied():
    class Baked(keras.Layer):
        def call(self, x):
            return ops.reshape(x, (4, 15))

    class Opaque(keras.Layer):
        def __init__(self, part, **kwargs):
            super().__init__(**kwargs)

        def call(self, x):
            return x

        def get_config(self):
            return super().get_config()

    model = keras.Sequential([Opaque(object(), name="opaque"), Baked(name="baked")])
    failures = model_report(model, X, checks=QUICK).failures
    assert [(f.layer, f.name) for f in failures] == [
        ("opaque", "config"),
        ("baked", "dynamic_sizes"),
    ]


def test_a_fault_of_the_whole_is_laid_at_the_model():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, ops.log(inputs), name="whole")
    (failure,) = model_report(model, np.zeros((2, 3)), checks=QUICK).failures
    assert (failure.layer, failure.name) == ("whole", "outputs")


def test_a_recurrent_cell_and_a_layer_that_needs_its_mask_are_captured():
    class Cell(keras.Layer):
        state_size = 3

        def call(self, x, states):
            return x + states[0], [x + states[0]]

    class Count(keras.Layer):
        def call(self, x, mask=None):
            return x * ops.cast(mask, x.dtype)[..., None]

    inputs = keras.Input((5, 3))
    with pytest.warns(UserWarning, match="mask"):
        counted = Count(name="count")(L.Masking()(inputs))
    model = keras.Model(inputs, L.RNN(Cell(name="cell"))(counted))
    report = check_model(model, X, checks=["outputs", "dynamic_sizes"])
    assert report["cell"]["dynamic_sizes"].status == report["count"]["outputs"].status == "passed"
