"""Files that are wrong in one narrow way each, which the check must not excuse."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.export.runtimes import only_onnx, quick_on, traced_as
from tests.export.test_proof import wrong_where
from tests.helpers import Fn, assert_close, counter, randn

ONES = np.ones((2, 3), "float32")
only_pt2 = pytest.mark.parametrize("format", ["torch"])


@quick_on("tensorflow")
@only_onnx
def test_a_wrong_answer_to_a_short_input_is_no_mere_warning(export):
    with pytest.raises(ValueError, match=r"differs from the live one when .* has size 1:"):
        export(wrong_where(lambda n: n == 1), randn(2, 9, 3))


@quick_on("tensorflow")
@only_onnx
def test_state_is_compared_even_if_no_output_shows_it(export):
    def counting(step):
        return lambda x: (calls.assign_add(step), x)[1]

    calls, layer = counter(), traced_as(counting(2), counting(1))
    with pytest.raises(ValueError, match=r"differs from the live one.*state 0"):
        export(Fn(layer, layer, calls), ONES)


@quick_on("tensorflow")
@only_onnx
def test_a_failed_check_must_spoil_every_output(export):
    def live(x):
        x = ku.error_if(x, x < 0, "negative input")
        return x, 2 * x

    def traced(x):
        return ops.where(ops.any(x < 0), np.nan, x), 2 * x

    with pytest.raises(ValueError, match="lost a run-time check"):
        export(traced_as(traced, live), ONES)


@quick_on("tensorflow")
@only_onnx
def test_a_branch_that_fails_on_every_input_that_takes_it_is_not_excused(export):
    def live(x):
        return ku.smart_cond(ops.sum(x) >= 0, lambda: x, lambda: -x)

    with pytest.raises(ValueError, match="The exported model fails"):
        export(traced_as(lambda x: live(ku.error_if(x, ops.sum(x) < 0, "no")), live), ONES)


@pytest.mark.backends("torch", reason="only its tensors can be written to")
@only_pt2
def test_a_layer_that_writes_to_its_input_spoils_no_probe(export):
    assert_close(export(traced_as(lambda x: x + 1, lambda x: x.add_(1)), ONES)(ONES), ONES + 1)


@pytest.mark.backends("torch", reason="only there may an output be the very array of the state")
def test_changing_an_output_leaves_the_served_state_alone(tmp_path):
    def add(x):
        total.assign(new := total + x)
        return new

    total = keras.Variable(0 * ONES, trainable=False)
    ku.export_model(Fn(add, total), tmp_path / "m.pt2", ONES, format="torch")
    served = ku.load_export(tmp_path / "m.pt2")
    served(ONES)[:] = 100
    assert_close(served(ONES), 2 * ONES)
