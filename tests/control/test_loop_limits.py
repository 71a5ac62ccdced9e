"""The edges of a loop's contract: no step at all, a dtype that drifts, and two masks at once."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import assert_close, staged


def test_a_limit_that_is_zero_only_at_run_time_allows_no_step():
    count = staged(lambda most: ku.smart_while(lambda n: n < 9, lambda n: n + 1, 0, most))
    assert [int(count(ops.convert_to_tensor(most))) for most in (0, 2)] == [0, 2]


def test_an_eager_loop_refuses_a_state_that_changes_its_dtype():
    with pytest.raises(ValueError, match=r"`state` changes from int32 .* to float32"):
        ku.smart_while(lambda n: n < 3, lambda n: ops.cast(n + 1, "float32"), ops.array(0))


def test_an_output_with_a_mask_of_its_own_is_masked_at_masked_steps_too():
    xs = np.float32([[[[1], [0]], [[1], [1]], [[0], [1]]]])
    is_real, masking = np.array([[True, False, True]]), keras.layers.Masking()
    _, ys = ku.smart_scan(lambda s, x: (s, masking(x)), 0.0, xs, axis=1, mask=is_real)
    assert_close(get_mask(ys), [[[True, False], [False, False], [False, True]]])
