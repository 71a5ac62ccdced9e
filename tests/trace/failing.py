"""What a failed run-time check must look like."""

import keras
import numpy as np
import pytest

from tests.helpers import BACKEND


def cannot_raise(request):
    """Whether this test runs in a bare function of TensorFlow's XLA, which drops assertions."""
    params = request.node.callspec.params
    name = params.get("mode", params.get("compiled_mode", ""))
    return BACKEND == "tensorflow" and name.startswith("xla")


def assert_fails(request, run, message):
    if cannot_raise(request):
        assert all(np.isnan(y).all() for y in keras.tree.flatten(run()))
    else:
        with pytest.raises(Exception, match=message):
            run()
