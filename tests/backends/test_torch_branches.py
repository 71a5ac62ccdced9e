import keras
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

pytestmark = [
    pytest.mark.backends("torch"),
    # Keras itself compares traced sizes in Python, and torch has deprecated the tracer.
    pytest.mark.filterwarnings("ignore:Converting a tensor to a Python"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated"),
]

RECORDERS = {
    "trace": lambda torch, layer, x: torch.jit.trace(layer, (x,)),
    "export": lambda torch, layer, x: torch.export.export(layer, (x,)).module(),
    "compile": lambda torch, layer, x: torch.compile(layer, backend="eager"),
}


def _needs_the_tracer(torch):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("torch 2.16 has removed `torch.jit.trace`")


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile reads it, and hides this.
@pytest.mark.parametrize("recorder", RECORDERS)
def test_recording_keeps_both_branches(torch, recorder):
    if recorder == "trace":
        _needs_the_tracer(torch)
    a, b = keras.layers.Dense(2), keras.layers.Dense(2)
    layer = Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: a(x), lambda: b(ops.sqrt(-x))), a, b)
    layer(keras.Input((3,)))
    x = ops.abs(randn(4, 3))
    recorded = RECORDERS[recorder](torch, layer, x)
    assert_close(recorded(x), a(x))
    assert_close(recorded(-x), b(ops.sqrt(x)))


def test_a_trace_never_broadcasts_a_branch(torch):
    _needs_the_tracer(torch)

    def function(x):
        return ku.smart_cond(x.sum() > 0, lambda: x, lambda: x[:, :1])

    with pytest.raises(ValueError, match="The branches differ"):
        torch.jit.trace(function, (torch.ones(2, 3),))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_check_raises_in_compiled_code(torch):
    compiled = torch.compile(lambda x: ku.error_if(x, x < 0, "negative") * 2, backend="eager")
    assert_close(compiled(torch.ones(2)), [2.0, 2.0])
    with pytest.raises(ValueError, match="negative"):
        compiled(-torch.ones(2))
