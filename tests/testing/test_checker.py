"""What the checker promises, whatever the check."""

import random

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import ops

from kerasutils import sparse, testing
from kerasutils.testing import allclose, array_equal, check_layer, layer_report
from tests.helpers import randn

X = randn(4, 3)


class Crashes(keras.Layer):
    def call(self, x):
        raise KeyError("<b>[red]bold[/red]</b>")


def test_one_error_lists_every_failure_and_keeps_the_cause():
    class Twice(Crashes):
        def get_config(self):
            raise ValueError("no config")

    with pytest.raises(AssertionError, match=r"(?s)\[outputs\].*KeyError.*\[config\]") as info:
        check_layer(Twice, X, checks=["outputs", "gradients", "config"])
    assert isinstance(info.value.__cause__, KeyError)
    assert len(info.value.report.failures) == 2


def test_a_layers_words_stay_text_in_a_table_and_in_html():
    report = layer_report(Crashes, X, checks=["outputs"])
    assert "<b>[red]bold[/red]</b>" in str(report)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;[red]bold" in report._repr_html_()


def test_expected_failures_are_strict():
    options = {"checks": ["outputs"], "expected_failures": {"outputs": "known"}}
    assert check_layer(Crashes, X, **options)["outputs"].status == "xfailed"
    with pytest.raises(AssertionError, match="expected to fail"):
        check_layer(keras.layers.ReLU, X, **options)


def test_a_skip_says_why():
    result = layer_report(keras.layers.Flatten, X, checks=["masks"])["masks"]
    assert (result.status, "declares no mask" in result.message) == ("skipped", True)


def test_global_state_is_left_as_it_was(tmp_path, monkeypatch):
    def draws(between):
        # On Keras 3.12, `set_random_seed` does not reset the global seed generator.
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(5)
        keras.random.normal(())
        name = keras.layers.Dense(1).name
        between()
        number = int(keras.layers.Dense(1).name.split("_")[-1]) - int(f"0{name[6:]}")
        return random.random(), np.random.rand(), float(keras.random.normal(())), number

    monkeypatch.chdir(tmp_path)
    checks = ["saving", "mixed_precision"]
    checked = draws(lambda: check_layer(lambda: keras.layers.Dense(2), X, checks=checks))
    assert checked == draws(lambda: None)
    assert keras.config.dtype_policy().name == "float32"
    assert not any(tmp_path.iterdir())


@pytest.mark.backends("tensorflow")
def test_tracing_many_layers_logs_no_warning(tf, caplog):
    filters = list(tf.get_logger().filters)
    for _ in range(7):
        check_layer(lambda: keras.layers.Dense(2), randn(2, 3), checks=["training"])
    assert "retracing" not in caplog.text
    assert tf.get_logger().filters == filters


def test_the_checks_are_seeded():
    class Noisy(keras.Layer):
        def call(self, x):
            return x + np.random.normal()

    reports = [str(layer_report(Noisy, X, checks=["outputs"], seed=seed)) for seed in (0, 0, 1)]
    assert reports[0] == reports[1] != reports[2]


def test_an_input_may_have_no_batch_axis():
    class Shift(keras.Layer):
        def call(self, x, by):
            return x + by

    example, axes = testing.Arguments(X, by=randn(3)), testing.Arguments(None, by={0: None})
    assert layer_report(Shift, example, dynamic_axes=axes, checks=["dynamic sizes"]).ok
    assert not layer_report(Shift, example, checks=["dynamic_sizes"]).ok


LAYER = keras.layers.ReLU()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"make_layer": LAYER}, TypeError, "lambda: MyLayer"),
        ({"make_layer": lambda: LAYER}, ValueError, "same layer twice"),
        ({"make_layer": dict}, TypeError, "must return a Keras layer"),
        ({"example": keras.KerasTensor((2,))}, TypeError, "real data"),
        ({"more_examples": X}, TypeError, "must be a list"),
        ({"also": ["exports"]}, ValueError, "no check named 'exports'"),
        ({"expected_failures": ["masks"]}, TypeError, "must be a dict"),
        ({"expected_failures": {"gpu": "why"}}, ValueError, "only if named in `also`"),
    ],
)
def test_a_wrong_call_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        layer_report(**{"make_layer": keras.layers.ReLU, "example": X, **changes})


def test_the_pytest_form_has_one_case_for_each_layer_and_check():
    options = {"checks": ["masks"], "expected_failures": {"masks": "known"}}
    cases = [
        (keras.layers.Flatten, X),
        (Crashes, X, options),
        (Crashes, X, {"checks": ["outputs"]}),
    ]
    mark = testing.parametrize_with_checks(cases)
    checks = {parameter.id: parameter.values[0] for parameter in mark.args[1]}
    assert len(checks) == 14
    checks["Flatten-outputs"]()
    with pytest.raises(pytest.skip.Exception):
        checks["Flatten-masks"]()
    with pytest.raises(pytest.xfail.Exception):
        checks["Crashes-masks"]()
    with pytest.raises(AssertionError, match="KeyError"):
        checks["Crashes-outputs"]()


def test_tensors_of_any_framework_compare(tf, jax, torch):
    values = [[1.5, 0.0]]
    tensors = [
        values,
        keras.Variable(values),
        tf.constant(values, tf.bfloat16),
        tf.sparse.from_dense(values),
        jax.numpy.array(values, "bfloat16"),
        torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(values).to_sparse(),
        scipy.sparse.csr_array(np.array(values)),
        sparse.SparseTensor([[0, 1], [0, 0], [0, 0]], [0.0, 1.0, 0.5], (1, 2)),
    ]
    for a in tensors:
        assert all(array_equal(a, b) is True and allclose(a, b) is True for b in tensors)
        assert not allclose(a, np.array([[1.5, 0.01]]))
        assert not allclose(np.array([1.5, 0.0]), a)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.ones((2, 1)), np.ones((2, 2))),
        (1.0, np.ones(1)),
        ([X], [X, X]),
        ([], np.zeros((0, 3))),
        ([[], []], np.zeros((2, 0, 3))),
        ({"a": X}, {"b": X}),
        ({"a": X}, [X]),
        ([None], [0]),
        (np.nan, np.nan),
    ],
)
def test_what_differs_is_unequal(a, b):
    assert not allclose(a, b)
    assert not array_equal(b, a)


def test_tolerances_and_exactness():
    assert allclose(ops.ones(2), ops.ones(2) + 1e-5)
    assert not allclose(ops.ones(2), ops.ones(2) + 1e-5, 0, 0)
    assert not array_equal(np.int64(2**60), np.int64(2**60 + 1))
    assert array_equal(np.nan, np.nan, equal_nan=True)
    assert array_equal([[], []], np.zeros((2, 0)))
    huge = sparse.random((10**6, 10**6), 1e-10, seed=0)
    assert array_equal(huge, sparse.transpose(sparse.transpose(huge)))
