"""A check that fails on one device undoes the step on all of them."""

import keras
import pytest

from tests.helpers import BACKEND
from tests.trace.test_failed_steps import assert_stops_at_the_third_step, compiled_net

pytestmark = [pytest.mark.backends("tensorflow", "jax"), pytest.mark.slow]


@pytest.mark.parametrize("steps", [1, 4])
def test_fit_raises_and_keeps_the_training_so_far(request, steps):
    if BACKEND == "jax":
        with keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:2]).scope():
            assert_stops_at_the_third_step(lambda: compiled_net(steps_per_execution=steps))
        return
    if steps > 1:
        pytest.skip("Keras cannot run several steps with a Dropout under a strategy.")
    strategy = request.getfixturevalue("tf").distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def make():
        with strategy.scope():
            return compiled_net(steps_per_execution=steps)

    assert_stops_at_the_third_step(make)
