"""Approved exports, each broken in many small ways. The check must refuse all that matter.

`pytest -m slow -s` prints the score.
"""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.export._formats.runtimes import load_isolated, load_onnx
from kerasutils.export._verify import Verifier
from tests.helpers import Fn

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.slow


def dense(units, activation=None):
    return L.Dense(units, activation, bias_initializer="random_normal")


def branch():
    a, b = dense(4, "tanh"), dense(4)
    return [Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: a(x), lambda: b(x) * 3), a, b)]


def loop():
    step = dense(4, "tanh")

    def call(x):
        return ku.smart_while(lambda h: ops.max(h) < 4, lambda h: h * 1.5 + step(h), x, 6)

    return [Fn(call, step)]


def route():
    router, experts = dense(3), [dense(2, "tanh") for _ in range(3)]
    return [Fn(lambda x: ku.smart_route(ops.argmax(router(x), -1), experts, x), router, *experts)]


def scan():
    def call(x):
        return ku.smart_scan(lambda h, x: (h * 0.9 + x, h - x), x[:, 0], x, axis=1)[1]

    return [dense(3), Fn(call)]


def mean_over_time(x):
    return ops.sum(x, 1) / ops.cast(ku.dim_size(x, 1), "float32")


def attention():
    layer = L.MultiHeadAttention(2, 2)
    return [L.Embedding(12, 4, "he_normal"), Fn(lambda x: x + layer(x, x), layer), dense(3)]


ROWS, SERIES, IDS = ((4,), "float32"), ((None, 4), "float32"), ((None,), "int32")
MODELS = {
    "perceptron": (ROWS, lambda: [dense(8, "relu"), L.LayerNormalization(), dense(3, "softmax")]),
    "masked logits": (ROWS, lambda: [dense(9), Fn(lambda y: ops.where(np.arange(9) < 2, y, -1e9))]),
    "classes": (ROWS, lambda: [dense(8, "tanh"), dense(5), Fn(lambda y: ops.argmax(y, -1))]),
    "hashing": (IDS, lambda: [Fn(lambda n: ops.minimum(n, 70_000) * 31 % 1009 + n // 7)]),
    "branch": (ROWS, branch),
    "loop": (ROWS, loop),
    "route": (ROWS, route),
    "scan": (SERIES, scan),
    "convolution": (SERIES, lambda: [L.Conv1D(3, 3, 2, "same"), Fn(mean_over_time), dense(2)]),
    "attention": (IDS, attention),
}
OTHER_OPS = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Relu": "Abs", "Tanh": "Softsign"}


def draw(form, rng, rows, length):
    shape, dtype = form
    shape = (rows, *(size or length for size in shape))
    return (rng.integers(0, 12, shape) if dtype == "int32" else rng.normal(size=shape)).astype(
        dtype
    )


def graphs_in(graph):
    yield graph
    for field in (field for node in graph.node for field in node.attribute if field.HasField("g")):
        yield from graphs_in(field.g)


def constants_of(model):
    for graph in graphs_in(model.graph):
        yield from graph.initializer
        fields = (node.attribute[0] for node in graph.node if node.op_type == "Constant")
        yield from (field.t for field in fields if field.name == "value")


def broken(path, example):
    """Give copies of the file with one change each, and the kind of that change."""
    original = onnx.load(path)
    for position, tensor in enumerate(constants_of(original)):
        x = onnx.numpy_helper.to_array(tensor)
        changes = {}
        if x.dtype.kind == "f" and x.size:
            changes["a weight by 1%" if x.size > 1 else "a constant"] = x * 1.01
        if x.dtype.kind == "f" and x.size > 1:
            changes["one element by 1%"] = np.where(np.abs(x) == np.abs(x).max(), x * 1.01, x)
        if x.dtype.kind == "i" and x.size == 1:
            changes["a constant"] = x + (-1 if x.item() > 2**30 else 1)
        for kind, new in changes.items():
            model = onnx.load(path)
            new = onnx.numpy_helper.from_array(np.asarray(new, x.dtype), tensor.name)
            list(constants_of(model))[position].CopyFrom(new)
            yield kind, model
    for position, node in enumerate(original.graph.node):
        model = onnx.load(path)
        changed = model.graph.node[position]
        if node.op_type == "If":
            a, b = changed.attribute
            a.name, b.name = b.name, a.name
            yield "a swapped branch", model
        elif node.op_type in OTHER_OPS:
            changed.op_type = OTHER_OPS[node.op_type]
            yield "another op", model
        elif node.op_type == "Shape":
            size = onnx.numpy_helper.from_array(value_in(path, node.output[0], example))
            changed.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=size))
            yield "a frozen size", model


def value_in(path, name, example):
    import onnxruntime

    model = onnx.load(path)
    model.graph.output.add(name=name)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run([name], {model.graph.input[0].name: example})[0]


def answers(path, inputs):
    """Give None for a file that fails."""
    try:
        return list(map(ku.load_export(path), inputs))
    except Exception:
        return None


def are_alike(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-3) for a, b in pairs)


def is_refused(checked, path):
    verifier = Verifier(checked._prober, [], checked._rtol, checked._guards, checked._format)
    try:
        with contextlib.closing(load_isolated(load_onnx, path)) as artifact:
            verifier.verify(artifact)
    except Exception:  # The check's own, or onnxruntime's as it loads the file.
        return True
    return False


def test_every_change_that_alters_an_answer_is_refused(tmp_path, monkeypatch):
    verifiers, verify = [], Verifier.verify
    monkeypatch.setattr(
        Verifier, "verify", lambda *args: verifiers.append(args[0]) or verify(*args)
    )
    made, altering, missed = 0, 0, []
    for name, (form, make) in MODELS.items():
        rng, path = np.random.default_rng(0), tmp_path / f"{name}.onnx"
        model = keras.Sequential([keras.Input(form[0], dtype=form[1]), *make()])
        ku.export_model(model, path, example := draw(form, rng, 4, 5), format="onnx")
        checked = verifiers[-1]
        # Whether a change alters an answer is judged on inputs that the check has never seen.
        inputs = [draw(form, rng, *rng.integers(1, 40, 2)) for _ in range(20)]
        expected = answers(path, inputs)
        assert not is_refused(checked, path)
        for number, (kind, changed) in enumerate(broken(path, example)):
            onnx.save(changed, copy := tmp_path / "broken.onnx")
            made += 1
            if (actual := answers(copy, inputs)) is None or not are_alike(actual, expected):
                altering += 1
                if not is_refused(checked, copy):
                    missed.append(f"{name}, change {number}: {kind}")
    print(f"{made} changes, {altering} alter an answer, {altering - len(missed)} refused")
    assert not missed
    assert altering > 100
