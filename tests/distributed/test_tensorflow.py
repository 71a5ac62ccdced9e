"""`MirroredStrategy`, on two of the devices that conftest.py makes of the CPU."""

import keras
import pytest
from keras import ops

from kerasutils import layers
from tests.distributed.stateful import STEPS, block, fit, make_model, state
from tests.helpers import assert_close
from tests.modes.models import X

pytestmark = pytest.mark.backends("tensorflow")


@pytest.fixture
def mirrored(tf):
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()


def test_replicas_that_branch_differently_stay_alike(mirrored):
    with mirrored:
        model = make_model()
    fit(model)
    first, second = (state(model, lambda v, i=i: v.value.values[i].numpy()) for i in (0, 1))
    assert_close(first, second, 0)
    assert (first["count"], first["step"]) == (STEPS, STEPS)


def test_a_cross_replica_op_in_a_branch_is_refused(mirrored):
    with mirrored:
        inputs = keras.Input(X.shape[1:])
        outputs = layers.Cond(block(synchronized=True))(inputs, pred=ops.mean(inputs) > 0)
        model = keras.Model(inputs, outputs)
        model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="cross-replica op"):
        fit(model)
