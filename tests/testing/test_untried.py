"""What a check could not try never counts as passed, and no value hides another's error."""

import sys

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.testing import Arguments, check_layer, layer_report
from tests.export.runtimes import NATIVE, skip_without_runtime
from tests.helpers import BACKEND, is_older, randn
from tests.testing.test_defects import Subject, add_positions, also_in_build, same_shape, variant

X = randn(4, 5, 3)
traced = pytest.mark.backends("tensorflow", "jax")


def factor_if_traced(y):
    return 2.0 if ku.is_symbolic_tensor(y) else 1.0


def result_of(make, check, example=X, **options):
    return layer_report(make, example, checks=[check], **options)[check]


@traced
@pytest.mark.parametrize("kept", [[True, True, False], [True, False, False]])
def test_huge_values_hide_no_difference(kept):
    make = variant(lambda s, y, t: ops.where(np.array(kept), y * factor_if_traced(y), -1e9))
    assert "differs from eager" in result_of(make, "compiled").message


def gate(self, shape):
    self.gate = self.add_weight(shape=(), initializer="zeros")


@pytest.mark.parametrize(
    ("branch", "check"),
    [
        pytest.param(lambda y: y * factor_if_traced(y), "compiled", marks=traced),
        (lambda y: ops.flip(y, 1), "masks"),
    ],
)
def test_a_weight_that_starts_at_zero_hides_nothing(branch, check):
    make = variant(lambda s, y, t: y + s.gate * branch(y), build=also_in_build(gate))
    assert result_of(make, check).status == "failed"


def bounded(finish):
    return variant(lambda s, y, t: finish(ku.error_if(y, ops.abs(y) > 4, "out of range")))


def test_padding_that_the_layer_refuses_is_a_skip_and_hides_no_leak():
    result = result_of(bounded(lambda y: y), "masks")
    assert (result.status, "out of range" in result.message) == ("skipped", True)
    assert result_of(bounded(lambda y: ops.flip(y, 1)), "masks").status == "failed"


def test_padding_outside_the_domain_of_an_op_is_no_leak():
    def call(self, x, mask=None):
        weights = 1.0 if mask is None else ops.cast(mask, x.dtype)[..., None]
        return ops.sum(ops.sqrt(x) * weights, 1)

    make = variant(call=call, compute_mask=lambda s, x, mask: None)
    result = result_of(make, "masks", np.abs(X) + 2)
    assert (result.status, "NaN" in result.message) == ("skipped", True)


def test_a_mask_of_zeros_that_the_layer_refuses_is_a_skip():
    def call(self, x, mask=None):
        return x * 2 if mask is None else ku.error_if(x * 2, ~ops.any(mask), "all padding")

    make = variant(call=call, compute_mask=lambda s, x, mask: ops.ones(ops.shape(x)[:2], "bool"))
    result = result_of(make, "masks")
    assert (result.status, "all padding" in result.message) == ("skipped", True)


def test_a_mask_that_one_of_two_inputs_fails_on_is_a_skip():
    class SecondOnly(keras.Layer):
        def call(self, inputs, mask=None):
            assert mask[0] is None
            return ops.sum(inputs[0], 1)

    result = result_of(SecondOnly, "masks", [X, X])
    assert (result.status, "fails with a mask on input 0" in result.message) == ("skipped", True)


def test_an_example_with_no_room_for_padding_is_a_skip():
    assert result_of(Subject, "masks", X[:, :1]).status == "skipped"


def test_a_pass_names_the_length_that_the_layer_refused():
    make = variant(add_positions, compute_output_shape=same_shape)
    result = result_of(make, "dynamic_sizes", dynamic_axes=[1])
    assert result.status == "passed"
    assert "refuses size 11, 10, 6 and takes 4" in result.message


def test_a_check_that_was_asked_for_fails_without_its_runtime(monkeypatch):
    skip_without_runtime(NATIVE)  # That format is tried first.
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(AssertionError, match=r"(?s)\[export\].*onnxruntime.*\[onnx\]") as caught:
        check_layer(L.ReLU, X, checks=["outputs"], also=["export"])
    assert isinstance(caught.value.__cause__, ImportError)


def test_half_precision_is_not_passed_if_no_training_step_runs():
    assert (
        result_of(variant(lambda s, y, t: ops.sqrt(y * 0)), "mixed_precision").status == "skipped"
    )


def test_the_words_of_an_error_do_not_excuse_it():
    def refuses(self, y, training):
        if self.compute_dtype != "float32":
            raise ValueError("not implemented for 'Half'. No OpKernel")
        return y

    assert result_of(variant(refuses), "mixed_precision").status == "failed"


def test_a_missing_kernel_is_a_skip():
    def factored(self, y, training):
        if self.compute_dtype != "float16":
            return y
        if BACKEND == "tensorflow":
            import tensorflow as tf

            return tf.linalg.det(y[:, :3])
        framework = __import__(BACKEND)
        return (framework.linalg if BACKEND == "torch" else framework.lax.linalg).qr(y)[1]

    result = result_of(variant(factored), "mixed_precision")
    status, words = "skipped", "float16 kernel"
    if BACKEND == "jax" and not is_older("jax", "0.11"):  # It refuses the dtype on any device.
        status, words = "failed", "not take half"
    assert (result.status, words in result.message) == (status, True), result.message


class WithOption(Subject):
    """It is wrong only when it is called with its option."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.constant = np.random.normal(size=3).astype("float32")

    def call(self, x, shifts=False):
        return ops.sqrt(x * self.scale * 0) + self.constant if shifts else x * self.scale


@pytest.mark.parametrize("check", ["saving", "training"])
def test_no_further_example_is_dropped(check):
    assert (
        result_of(WithOption, check, more_examples=[Arguments(X, shifts=True)]).status == "failed"
    )


def dropout_then(finish):
    def call(self, y, training):
        return finish(keras.random.dropout(y, 0.2, seed=self.seeds)) if training else y

    return variant(call)


@pytest.mark.backends("tensorflow")
def test_other_random_numbers_under_xla_excuse_no_other_difference(tf):
    def factor():
        graph = tf.compat.v1.get_default_graph()
        return 1.2 if tf.inside_function() and graph._get_control_flow_context() else 1.0

    assert result_of(dropout_then(lambda y: y), "compiled").status == "passed"
    message = result_of(dropout_then(lambda y: y * factor()), "compiled").message
    assert "Under XLA, call 2 (in training)" in message


@traced
@pytest.mark.slow_on("tensorflow")
def test_a_draw_in_a_routed_branch_excuses_no_other_difference():
    def make():
        wrong = variant(lambda s, y, t: y * factor_if_traced(y) if t else y)
        experts = [L.Dropout(0.1), L.Dropout(0.1)]
        return keras.Sequential([ku.layers.MixtureOfExperts(experts, 1), wrong()])

    assert "beyond chance" in result_of(make, "compiled").message


@pytest.mark.slow
@pytest.mark.backends("torch")
def test_torch_compile_forgives_no_difference_in_training(torch):
    def make(factor):
        return dropout_then(lambda y: y * (factor if torch.compiler.is_compiling() else 1.0))

    assert result_of(make(1.0), "torch_compile").status == "passed"
    assert result_of(lambda: L.Dropout(0.5), "torch_compile").status == "passed"
    assert "in training" in result_of(make(1.01), "torch_compile").message
