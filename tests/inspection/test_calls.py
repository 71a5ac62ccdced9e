"""What `inspect_run` lists, what it keeps, and what it leaves alone."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.backends import owner_of
from kerasutils.inspection._summaries import summary_of
from tests.helpers import Fn, assert_close, randn, to_numpy


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.wide, self.norm = L.Dense(5, name="wide"), L.BatchNormalization(name="norm")
        self.unused, self.drop = L.Dense(5, name="unused"), L.Dropout(0.5, name="drop")
        self.seen = keras.metrics.Mean()

    def call(self, x):
        x = self.norm(self.wide(x))
        x = ku.smart_cond(ops.max(x) > 1e9, lambda: self.unused(x), lambda: x)
        self.add_loss(ops.mean(x * x))
        self.seen.update_state(x)
        return self.drop(self.drop(ku.watch(x * 2, "doubled")))


def paths(report):
    return [call.path for call in report.calls]


def state_of(model):
    return to_numpy([*model.variables, *model.metrics_variables, *model.losses])


def test_calls_come_in_order_with_their_numbers():
    model, x = Net(), randn(4, 3)
    report = ku.inspect_run(model, x, keep=["wide", "doubled"])
    assert [(call.path, call.depth, call.parameters) for call in report.calls] == [
        ("net", 0, 0),
        ("net/wide", 1, 20),
        ("net/norm", 1, 20),
        ("net/doubled", 1, 0),
        ("net/drop", 1, 0),
        ("net/drop", 1, 0),
    ]
    wide, (found,) = to_numpy(model.wide(x)), report.calls[1].outputs
    assert (found.shape, found.dtype, found.nonfinite) == ((4, 5), "float32", 0)
    assert_close(np.array([found.min, found.max]), np.array([wide.min(), wide.max()], float))
    assert found.mean == pytest.approx(wide.mean(), abs=1e-6)
    assert_close(dict(report.outputs), {"wide": [wide], "doubled": [model(x)]})
    assert report.first_nonfinite is report.first_nonfinite_gradient is report.loss is None
    (choice,) = report.control
    assert (choice.kind, choice.path, choice.value) == ("cond", "net", False)
    assert choice.line.startswith(f"{__file__}:")


@pytest.mark.parametrize("ending", ["plain", "gradient", "error"])
def test_the_model_is_left_as_it_was(ending):
    def end(x):
        return x + keras.random.normal(()) if ending != "error" else ops.reshape(x, (7,))

    model, x = keras.Sequential([Net(), Fn(lambda x: x)]), randn(4, 3)
    model(x, training=True)
    model.compile("sgd", "mse")
    model.layers[1].function = end if ending != "gradient" else ops.abs
    before, methods = state_of(model), dict(vars(keras.Layer))
    targets = randn(4, 5) if ending == "gradient" else None

    def dropped():
        try:
            report = ku.inspect_run(model, x, training=True, targets=targets, keep="*")
        except Exception as error:
            report = error.report
        return report.outputs["drop"], report.calls[0].outputs

    first, second = dropped(), dropped()
    assert (first[1] == []) == (ending == "error")
    assert (first[0][0] == 0).any()
    assert_close(second[0], first[0], 0)
    assert first[1] == second[1]
    assert_close(state_of(model), before, 0)
    assert dict(vars(keras.Layer)) == methods
    assert "call" not in vars(model.layers[0])
    assert_close(model.layers[0](x, training=True), first[0][1])


def test_a_layer_is_built_as_in_a_real_call():
    class Preset(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=(), initializer="zeros")
            self.scale.assign(3.0)
            self.shift = keras.Variable(np.float32(1))

        def call(self, x):
            return x * self.scale + self.shift

    preset = Preset(name="preset")
    model = Fn(preset, preset)
    model.built = True
    assert_close(ku.inspect_run(model, [1.0, 2.0], keep="preset").outputs["preset"][0], [4.0, 7.0])
    assert_close(preset.get_weights(), [3.0, 1.0])


def test_keep_takes_names_paths_and_globs():
    def block(name):
        return keras.Sequential([L.Dense(2, name="dense"), L.ReLU(name=f"{name}_relu")], name=name)

    inputs = keras.Input((2,))
    model, x = keras.Model(inputs, block("b")(block("a")(inputs)), name="net"), randn(3, 2)
    outputs = ku.inspect_run(model, x, keep=("dense", "net/a", "*_relu", "b/dense")).outputs
    assert {name: len(arrays) for name, arrays in outputs.items()} == {
        **{"dense": 2, "net/a": 1, "a_relu": 1, "b_relu": 1, "b/dense": 1}
    }
    assert_close(outputs["b_relu"], [model(x)])
    assert_close(outputs["*_relu"][0], outputs["net/a"][0])
    assert list(ku.inspect_run(model, x, keep="dens?").outputs) == ["net/a/dense", "net/b/dense"]
    with pytest.raises(KeyError, match="Name it in `keep`"):
        outputs["b"]
    with pytest.raises(ValueError, match=r"'dnese' in `keep` matches no .* nearest are 'dense'"):
        ku.inspect_run(model, x, keep=["dnese"])
    skipped = ku.inspect_run(keras.Sequential([Net()], name="top"), x, keep=["top/net/unused"])
    assert skipped.outputs == {"top/net/unused": []}


def test_no_tensor_is_held():
    alive, references = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(y := x + 1))
        return y

    steps = [Fn(step) for _ in range(6)]

    def chain(x):
        for layer in steps:
            x = layer(x)
        return x

    model = Fn(chain, *steps)
    model.built = True
    model(np.ones(2))
    references.clear()
    report = ku.inspect_run(model, np.ones(2))
    assert alive[6:] == alive[:6]  # At each step, as many as in a plain call.
    gc.collect(1)
    assert (report.outputs, [reference() for reference in references]) == ({}, [None] * 6)


def test_a_write_in_place_is_seen_and_spares_what_was_kept():
    def add(x):
        y = first(x)
        y += 5
        return second(y)

    first, second = L.Rescaling(2, name="first"), L.Identity()
    report = ku.inspect_run(Fn(add, first, second), np.ones(2), keep="first")
    assert [call.outputs[0].max for call in report.calls] == [7, 2, 7]
    assert_close(report.outputs["first"][0], [2.0, 2.0])


def test_steps_and_rows_are_counted_and_an_idle_branch_is_not_listed():
    double, busy, idle = L.Rescaling(2, name="double"), L.Dense(1, name="busy"), L.Dense(1)

    def both(x):
        x = ku.smart_while(lambda h: ops.max(h) < 8, double, x, max_steps=9)
        return ku.smart_route(ops.cast(x[:, 0] > 0, "int32"), [None, busy, idle], x)

    model = Fn(both, double, busy, idle, name="both")
    report = ku.inspect_run(model, np.float32([[1], [-1], [-2]]))
    assert paths(report) == ["both", *["both/double"] * 3, "both/busy"]
    assert report.calls[-1].outputs[0].shape == (1, 1)
    assert [choice[:3] for choice in report.control] == [
        ("loop", "both", 3),
        ("route", "both", (2, 1, 0)),
    ]


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")  # Keras 3.16, of its RNNs.
def test_layers_that_trace_their_sublayers_show_each_real_step():
    cells = L.StackedRNNCells([L.GRUCell(2), L.GRUCell(2, name="top")], name="stack")
    layers = [L.Embedding(5, 2, mask_zero=True), L.RNN(cells, return_sequences=True, name="rnn")]
    model = keras.Sequential([*layers, L.TimeDistributed(L.Dense(1, name="each"))])
    ids = np.int32([[1, 2, 3], [4, 1, 2]])
    report = ku.inspect_run(model, ids, keep=["top", "rnn", "each"])
    states = np.stack([output for output, _ in report.outputs["top"]], 1)
    assert_close(states, report.outputs["rnn"][0])
    assert_close(np.stack(report.outputs["each"], 1), model(ids))
    assert report.calls[1].outputs[0].has_mask
    assert not report.calls[1].inputs[0].has_mask


def test_kerass_own_control_flow_and_remat_show_only_what_runs():
    taken, other = L.Rescaling(2, name="taken"), L.Rescaling(3)
    with keras.RematScope("full"):
        choose = Fn(lambda x: ops.cond(x[0] > 0, lambda: taken(x), lambda: other(x)), taken, other)
    choose.built = True
    report = ku.inspect_run(choose, np.ones(2))
    assert [(call.name, call.outputs[0].max) for call in report.calls[1:]] == [("taken", 2)]


def test_a_layer_made_inside_a_call_is_listed():
    report = ku.inspect_run(Fn(lambda x: L.ReLU(name="fresh")(x), name="maker"), randn(2))
    assert paths(report) == ["maker", "maker/fresh"]


def test_several_arguments_and_outputs():
    attention, x = L.MultiHeadAttention(1, 2, name="attention"), randn(1, 3, 2)
    for inputs in (x, x), {"query": x, "value": x}:
        options = {"return_attention_scores": True}
        report = ku.inspect_run(attention, inputs, keep="attention", call_kwargs=options)
        assert [y.shape for y in report.calls[0].outputs] == [(1, 3, 2), (1, 1, 3, 3)]
        assert_close(report.outputs["attention"][0], attention(x, x, **options))


def test_an_error_carries_the_calls_so_far():
    first, strict = L.Dense(4, name="first"), L.Dense(2, name="strict")
    strict.build((None, 3))
    model = Fn(lambda x: strict(first(x)), first, strict, name="net")
    model.built = True
    with pytest.raises(ValueError, match=r"`net/strict` raised .* of shape \(2, 4\)") as caught:
        ku.inspect_run(model, randn(2, 3))
    report = caught.value.report
    assert paths(report) == ["net", "net/first", "net/strict"]
    assert (report.failed.name, report.failed.outputs) == ("strict", [])


def test_each_thread_hears_only_itself():
    model = Net()
    model(randn(2, 3))

    def work(rows):
        if rows % 2:
            return model.wide(randn(rows, 3)).shape[0]
        report = ku.inspect_run(model, randn(rows, 3), training=True)
        assert len(report.calls) == 6
        (found,) = {call.outputs[0].shape[0] for call in report.calls}
        return found

    methods, sizes = dict(vars(keras.Layer)), [2, 3, 4, 3] * 4
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, sizes)) == sizes
    assert dict(vars(keras.Layer)) == methods


def test_watch_does_nothing_otherwise(mode):
    x = randn(2, 3)
    assert ku.watch(x, "x") is x
    assert_close(mode(Fn(lambda x: ku.watch(x, "x") + 1))(x), x + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ku.inspect_run(ops.relu, [1.0]), TypeError, "must be a Keras model or layer"),
        (lambda: ku.inspect_run(L.ReLU(), keras.Input((2,))), TypeError, "looks at real values"),
        (lambda: ku.inspect_run(L.ReLU(), [1.0], keep=[1]), TypeError, "names, paths or globs"),
        (lambda: ku.inspect_run(Net(), [[1.0]], targets=[1.0]), ValueError, "Call `compile`"),
        (lambda: ku.inspect_run(L.ReLU(), [1.0]).to_text(0), ValueError, "at least 1"),
        (lambda: ku.watch("x", 1.0), TypeError, "`name` must be a string"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@given(
    hnp.arrays(
        st.sampled_from(["float16", "float32", "float64", "int64", "uint8", "bool"]),
        hnp.array_shapes(min_dims=0, min_side=0),
    )
)
def test_a_summary_agrees_with_numpy(x):
    found, finite = summary_of(x, owner_of(x).describe(x)), x[np.isfinite(x)]
    assert (found.shape, found.dtype) == (x.shape, x.dtype.name)
    assert (found.nonfinite, found.nan) == (x.size - finite.size, np.isnan(x).sum())
    assert sum(found.histogram) == finite.size
    if not finite.size:
        assert found.min is found.max is found.mean is None
        return
    assert (found.min, found.max) == (finite.min().item(), finite.max().item())
    exact, scale = finite.astype(np.longdouble), max(abs(found.min), abs(found.max))
    assert abs(found.mean - exact.mean()) <= 1e-5 * scale + 1e-300


def test_a_large_histogram_samples_every_channel():
    x = np.tile(np.float32([0, 0, 0, 1]), 4096 * 4)
    counts = summary_of(x, owner_of(x).describe(x)).histogram
    assert counts[-1] / sum(counts) == pytest.approx(0.25, abs=0.03)
