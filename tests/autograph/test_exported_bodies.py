"""In an export, the body of a loop stands once, unless its first step does something of its own."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

onnx = pytest.importorskip("onnx")


def until_a_break(x):
    steps, is_done = 0, False
    while steps < 30 and not is_done:
        x, steps = ops.tanh(x) * 0.8, steps + 1
        is_done = ops.max(ops.abs(x)) < 0.1
    return x * steps


def over_a_range(x):
    for t in range(20):
        x = ops.tanh(x) / (t + 1)
        if ops.max(ops.abs(x)) < 0.1:
            break
    return x


def over_columns(x):
    state = x[:, 0]
    for column in ops.transpose(x):
        state = ops.tanh(state + column)
    return state


def after_a_prompt(x):
    cache = None
    while True:
        cache = x = ops.tanh(x if cache is None else x + cache) * 0.4
        if not ops.max(ops.abs(x)) > 0.1:
            return x


def python_s_own(x):
    steps = 0
    while steps < 3:
        x, steps = ops.tanh(x), steps + 1
    return ops.concatenate([x] * steps, 1)


def count(graph, kind):
    inner = (x.g for node in graph.node for x in node.attribute if x.HasField("g"))
    return sum(node.op_type == kind for node in graph.node) + sum(count(x, kind) for x in inner)


COPIES = {until_a_break: 1, over_a_range: 1, over_columns: 1, after_a_prompt: 2, python_s_own: 3}


@pytest.mark.slow
@pytest.mark.parametrize("program", COPIES)
def test_how_often_the_body_stands(program, tmp_path):
    model = keras.Sequential([keras.Input((4,)), Fn(ku.autograph(program))])
    ku.export_model(model, path := tmp_path / "m.onnx", randn(2, 4), format="onnx")
    assert count(onnx.load(path).graph, "Tanh") == COPIES[program]
    x = np.float32([[3, -1, 0.5, 2]])
    assert_close(ku.load_export(path)(x), program(ops.array(x)))
