"""Keras's distributions on JAX, on the four devices that conftest.py makes of the CPU."""

import functools

import pytest

from tests.distributed.stateful import STEPS, fit, make_model, state
from tests.helpers import assert_close
from tests.modes.models import PARTS, data_parallel, model_parallel, on_one_device, trained

pytestmark = pytest.mark.backends("jax")


@pytest.mark.parametrize(
    "distribution",
    [
        pytest.param(data_parallel, marks=pytest.mark.slow),  # The other splits the batch too.
        functools.partial(model_parallel, (2, 2)),
    ],
    ids=["DataParallel", "ModelParallel"],
)
def test_every_part_equals_one_device(distribution):
    with distribution().scope():
        found = trained(PARTS)
    assert_close(found, on_one_device(), 1e-4)


def test_state_and_draws_equal_one_device_on_every_replica():
    expected = state(fit(make_model()))
    with data_parallel().scope():
        model = fit(make_model())
    for device in range(4):
        assert_close(state(model, lambda v, i=device: v.value.addressable_data(i)), expected)
    assert (expected["count"], expected["step"]) == (STEPS, STEPS)
