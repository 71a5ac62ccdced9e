"""A failed check raises from Keras's trainer, and leaves the model as it was before that step."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, Fn, assert_close, randn, staged, to_numpy

X, Y = randn(8, 3, 2), randn(8, 3, 2, seed=1)
BAD = X.copy()
BAD[5, 2, 1] = 99  # In the third batch of two.
MESSAGE = 'it\'s "too" large'
COMPILATIONS = {
    "tensorflow": {"graph": {}, "xla": {"jit_compile": True}, "eager": {"run_eagerly": True}},
    "jax": {"jit": {}, "eager": {"run_eagerly": True}},
    "torch": {"eager": {}},
}[BACKEND]
STAGED = {"jit_compile": BACKEND != "torch"}
each_compilation = pytest.mark.parametrize("options", COMPILATIONS.values(), ids=COMPILATIONS)


def small(x):
    return ku.error_if(x, x > 50, MESSAGE)


def unused(x):
    small(x)
    return x


@ku.autograph
def asserting(x):
    assert ops.max(x) < 50, MESSAGE


class Net(keras.Model):
    """Writes statistics and a seed before its check, and a counter after it."""

    def __init__(self, check):
        super().__init__()
        self.check = check
        self.norm, self.dropout = L.BatchNormalization(), L.Dropout(0.3, seed=0)
        self.dense = L.Dense(2, kernel_initializer="ones")
        self.calls = self.add_weight(
            shape=(), initializer="zeros", trainable=False, aggregation="only_first_replica"
        )

    def call(self, x, training=None):
        y = self.dense(self.dropout(self.norm(x, training=training), training=training))
        hidden = ops.cast(ops.argmax(self.check(x), -1) < 0, "float32")  # Always zero.
        self.calls.assign_add(1)
        return y + hidden[..., None]


def compiled_net(check=small, kind=Net, optimizer="adam", metrics=("mae",), **options):
    model = kind(check)
    model(X[:2])
    model.compile(optimizer, "mse", metrics=list(metrics), **options)
    return model


def state_of(model):
    return to_numpy([*model.variables, *model.optimizer.variables, *model.metrics_variables])


def fit(model, x, y=Y):
    return model.fit(x, y[: len(x)], batch_size=2, shuffle=False, verbose=0)


def assert_stops_at_the_third_step(make, x=BAD, y=Y, error=ValueError):
    """Compare with a twin that is given only the batches before the bad one."""
    model, twin = make(), make()
    with pytest.raises(error, match=r"too. large"):
        fit(model, x, y)
    fit(twin, X[:4])
    assert_close(state_of(model), state_of(twin))
    assert_close(fit(model, X).history, fit(twin, X).history)
    assert_close(state_of(model), state_of(twin))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(x, id=name, marks=[pytest.mark.slow] * bool(x.get("run_eagerly")))
        for name, x in COMPILATIONS.items()
    ],
)
def test_fit_raises_and_keeps_the_training_so_far(options):
    assert_stops_at_the_third_step(lambda: compiled_net(**options))


@pytest.mark.slow_on("tensorflow", "jax")
@each_compilation
def test_no_later_step_of_the_same_execution_counts(options):
    if BACKEND == "torch" and keras.__version__ < "3.14":
        pytest.skip("Keras takes one step at a time on torch.")
    assert_stops_at_the_third_step(lambda: compiled_net(steps_per_execution=4, **options))


@pytest.mark.slow_on("tensorflow", "jax")
@each_compilation
def test_every_method_raises_and_changes_nothing(options):
    model = compiled_net(unused, **options)
    model.train_on_batch(X, Y)
    before = to_numpy([*model.variables, *model.optimizer.variables])
    for name in (
        "fit",
        "evaluate",
        "predict",
        "train_on_batch",
        "test_on_batch",
        "predict_on_batch",
    ):
        arguments = [BAD] if "predict" in name else [BAD, Y]
        with pytest.raises(ValueError, match=r"too. large") as caught:
            getattr(model, name)(*arguments, **({} if "_" in name else {"verbose": 0}))
        assert_close(to_numpy([*model.variables, *model.optimizer.variables]), before, 0)
    assert MESSAGE in str(pickle.loads(pickle.dumps(caught.value)))
    assert np.isfinite(model.predict(X, verbose=0)).all()


class Cell(L.SimpleRNNCell):
    def call(self, x, states):
        return super().call(unused(x), states)


def in_layer(make):
    layer = make()
    layer(X)
    return Fn(layer, layer)


def in_remat():
    with keras.RematScope("full"):
        return Fn(unused)


PLACES = {
    "branch": lambda: lambda x: ku.smart_cond(ops.max(x) > 9, lambda: unused(x), lambda: x),
    "loop": lambda: lambda x: ku.smart_scan(lambda s, row: (s, unused(row)), 0, x, axis=1)[1],
    "assert": lambda: lambda x: asserting(x) or x,
    "own branch": lambda: lambda x: ops.cond(ops.max(x) > 9, lambda: unused(x), lambda: x),
    "own loop": lambda: lambda x: ops.fori_loop(0, 2, lambda _, x: unused(x), x),
    "cell": lambda: L.RNN(Cell(2, kernel_initializer="ones"), return_sequences=True),
    "vectorized": lambda: lambda x: ops.vectorized_map(small, x),
    "vectorized, unused": lambda: lambda x: ops.vectorized_map(unused, x),
    "vectorized twice": lambda: lambda x: ops.vectorized_map(PLACES["vectorized, unused"](), x),
    "remat": in_remat,
}


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("place", PLACES)
def test_wherever_the_check_stands(place, jit):
    def make():
        keras.utils.set_random_seed(0)
        return compiled_net(PLACES[place](), jit_compile=jit)

    assert_stops_at_the_third_step(make, error=(ValueError, AssertionError, RuntimeError))


def checked_error(y, predictions):
    return ops.abs(small(y) - predictions)


@pytest.mark.slow_on("tensorflow", "jax")
@each_compilation
def test_a_check_in_a_metric_undoes_the_update_before_it(options):
    def make():
        return compiled_net(ops.copy, metrics=[checked_error], **options)

    assert_stops_at_the_third_step(make, X, np.where(BAD > 50, BAD, Y))


class OwnStep(Net):
    def train_step(self, *arguments):
        result = super().train_step(*arguments)
        asserting(ops.convert_to_tensor(arguments[-1][0]))
        return result


@pytest.mark.slow_on("tensorflow", "jax")
@each_compilation
def test_a_check_at_the_end_of_a_step_of_ones_own(options):
    assert_stops_at_the_third_step(
        lambda: compiled_net(ops.copy, OwnStep, **options), error=(ValueError, AssertionError)
    )


class LateCheck(Net):
    def train_step(self, data):
        logs = super().train_step(data)
        if ops.max(data[0]) > 50:
            small(data[0])
        return logs


@pytest.mark.backends("torch")
def test_a_check_that_first_appears_after_a_later_update():
    assert_stops_at_the_third_step(lambda: compiled_net(ops.copy, LateCheck))

    def late_error(y, predictions):
        return checked_error(y, predictions) if ops.max(y) > 50 else y - predictions

    bad = np.where(BAD > 50, BAD, Y)
    assert_stops_at_the_third_step(lambda: compiled_net(ops.copy, metrics=[late_error]), X, bad)


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_weight_that_a_layer_writes_before_the_check_is_put_back():
    def make():
        keras.utils.set_random_seed(0)
        layers = [
            keras.Input((3, 2)),
            L.SpectralNormalization(L.Dense(2)),
            Fn(lambda x: small(x * x)),
        ]
        model = keras.Sequential(layers)
        model.compile("sgd", "mse")
        return model

    assert_stops_at_the_third_step(make)


@pytest.mark.backends("jax")
@pytest.mark.slow
def test_a_check_in_a_shard_map(jax):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows")
    check = jax.shard_map(small, mesh=mesh, in_specs=rows, out_specs=rows)
    assert_stops_at_the_third_step(lambda: compiled_net(check))


@pytest.mark.backends("jax")
def test_a_check_that_would_cost_the_weights_is_refused(jax):
    model = compiled_net(jax.custom_batching.sequential_vmap(small))
    with pytest.raises(ValueError, match="inside `custom_vmap_call`"):
        model.predict_on_batch(X)
    assert np.isfinite(model.get_weights()[0]).all()


@pytest.mark.slow_on("tensorflow")
def test_a_loaded_model_with_scaled_losses(tmp_path):
    inputs = keras.Input((3, 2))
    keras.Model(inputs, L.Dense(2)(small(inputs))).save(tmp_path / "m.keras")

    def make():
        model = keras.saving.load_model(tmp_path / "m.keras")
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(momentum=0.5))
        model.compile(optimizer, "mse", **STAGED)
        return model

    assert_stops_at_the_third_step(make)


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_weights_are_not_replaced_by_their_averages():
    model = compiled_net(optimizer=keras.optimizers.SGD(use_ema=True))
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"too. large"):
        fit(model, BAD[4:])
    assert_close(model.get_weights(), before)


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_failure_in_validation_swaps_the_averages_back():
    models = [compiled_net(optimizer=keras.optimizers.SGD(0.1, use_ema=True)) for _ in range(2)]
    options = {"validation_data": (BAD, Y), "callbacks": [keras.callbacks.SwapEMAWeights()]}
    with pytest.raises(ValueError, match=r"too. large"):
        models[0].fit(X, Y, batch_size=2, shuffle=False, verbose=0, **options)
    for start in range(0, len(X), 2):
        models[1].train_on_batch(X[start : start + 2], Y[start : start + 2])
    assert_close(*(to_numpy(model.trainable_weights) for model in models), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_caught", [False, True])
def test_a_failure_in_validation_skips_the_averaging_only_if_it_ends_fit(is_caught):
    model, seen = compiled_net(optimizer=keras.optimizers.SGD(use_ema=True)), []

    def validate(*_):
        seen.append(to_numpy(model.dense.kernel).copy())
        with contextlib.suppress(*[ValueError] * is_caught):
            model.evaluate(BAD, Y, verbose=0)

    callback = keras.callbacks.LambdaCallback(on_epoch_end=validate)
    with contextlib.nullcontext() if is_caught else pytest.raises(ValueError, match=r"too. large"):
        model.fit(X, Y, batch_size=2, callbacks=[callback], verbose=0)
    assert np.array_equal(to_numpy(model.dense.kernel), seen[0]) != is_caught


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("steps", [1, 2])
def test_a_check_in_the_dataset_does_not_undo_the_step_before_it(tf, steps):
    model, twin = compiled_net(steps_per_execution=steps), compiled_net()
    data = tf.data.Dataset.from_tensor_slices((BAD, Y)).batch(2).map(lambda x, y: (small(x), y))
    with pytest.raises(ValueError, match=r"too. large"):
        model.fit(data, shuffle=False, verbose=0)
    fit(twin, X[:4])
    assert_close(state_of(model), state_of(twin))


@pytest.mark.slow
@pytest.mark.backends("jax", "torch")
def test_a_size_that_is_refused_in_the_middle_of_an_execution_keeps_the_steps_before_it():
    def no_single_row(x):
        return ku.error_if(x, x.shape[0] == 1, MESSAGE)

    model, twin = compiled_net(no_single_row, steps_per_execution=3), compiled_net(no_single_row)
    with pytest.raises(ValueError, match=r"too. large"):
        fit(model, X[:5])
    fit(twin, X[:4])
    assert_close(state_of(model), state_of(twin))
    assert_close(*(each.predict(X, batch_size=3, verbose=0) for each in (model, twin)))


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
def test_each_thread_gets_its_own_failure():
    model = keras.Sequential([keras.Input((3, 2)), Fn(unused)])
    model.compile(jit_compile=True)
    model.predict_on_batch(X)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(model.predict_on_batch, x) for x in [X, BAD] * 100]
    assert [call.exception() is None for call in calls] == [True, False] * 100


@pytest.mark.backends("torch")
def test_the_buffers_of_a_torch_module_are_put_back(torch):
    norm = torch.nn.BatchNorm1d(3)
    model = keras.Sequential([keras.Input((3, 2)), L.TorchModuleWrapper(norm)])
    model.compile("sgd", checked_error)
    with pytest.raises(ValueError, match=r"too. large"):
        model.train_on_batch(X, BAD)
    assert not norm.running_mean.any()


@pytest.mark.backends("torch")
def test_a_buffer_that_cannot_be_written_does_not_hide_the_failure(torch):
    module = torch.nn.Identity()
    module.register_buffer("positions", torch.arange(3).expand(2, 3))
    model = keras.Sequential([keras.Input((3, 2)), L.TorchModuleWrapper(module), Fn(small)])
    with pytest.raises(ValueError, match=r"too. large"):
        model.predict_on_batch(BAD)


@pytest.mark.slow_on("tensorflow")
def test_the_first_of_two_failures_is_reported():
    def twice(x):
        return ku.error_if(y := small(x), ops.isnan(y), "it is NaN")

    with pytest.raises(ValueError, match=r"too. large"):
        compiled_net(twice, **STAGED).predict_on_batch(BAD)


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_function_that_was_compiled_before_the_step_reports_to_it():
    function = staged(unused)
    function(ops.array(X[:2]))
    assert_stops_at_the_third_step(lambda: compiled_net(function, **STAGED))


@pytest.mark.slow_on("tensorflow")
def test_a_size_that_does_not_fit_raises_with_its_message():
    def paired(pair):
        ku.assert_shapes([(pair[0], "b n"), (pair[1], "b n")])
        return ops.sum(pair[0], 1) + ops.sum(pair[1], 1)

    inputs = [keras.Input((None,)), keras.Input((None,))]
    model = keras.Model(inputs, Fn(paired)(inputs))
    model.compile(**STAGED)
    for size in (2, 3, 4):
        model.predict_on_batch([randn(2, size)] * 2)
    with pytest.raises(ValueError, match=r"`n` .*in axis 1 of tensor 0"):
        model.predict_on_batch([randn(2, 5), randn(2, 6)])


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize(
    "place", ["branch", "assert", "own branch", "own loop", "vectorized, unused"]
)
def test_under_bare_xla_every_output_is_spoiled_and_no_write_is_made(tf, place):
    total, check = keras.Variable(0.0), PLACES[place]()

    @tf.function(jit_compile=True, autograph=False)
    def run(x):
        index = ops.argmax(check(x)[0, 0])
        total.assign_add(1)
        return index, ops.ones(2)

    good = X[0, 0].argmax().astype("int32"), np.ones(2, "float32")
    assert_close(run(X), good)
    assert_close(run(BAD), (np.int32(-(2**31)), np.float32([np.nan] * 2)), equal_nan=True)
    assert_close(run(X), good)
    assert float(total) == 2


def index_after(tf, check):
    return tf.function(lambda x: ops.argmax(check(x)[0, 0]), jit_compile=True, autograph=False)


def assert_is_spoiled_by_bad_inputs(run):
    assert [int(run(x)) < 0 for x in (X, BAD, X)] == [False, True, False]


@pytest.mark.backends("tensorflow")
def test_a_trace_that_xla_functions_share_reports_to_each(tf):
    inner = tf.function(unused, autograph=False)
    outer = tf.function(inner.__call__, autograph=False)
    for check in (inner, inner, outer, outer):
        assert_is_spoiled_by_bad_inputs(run := index_after(tf, check))
    assert inner.experimental_get_tracing_count() == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"too.* large"):
        outer(BAD)
    assert_is_spoiled_by_bad_inputs(run)


@pytest.mark.backends("tensorflow")
def test_a_trace_whose_check_xla_would_drop_is_refused(tf):
    inner = tf.function(unused, autograph=False)
    tf.function(inner.__call__)(X)
    with pytest.raises(ValueError, match="XLA would drop the check"):
        index_after(tf, inner)(X)
    assert_is_spoiled_by_bad_inputs(index_after(tf, inner.python_function))


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("place", ["own branch", "own loop"])
def test_an_xla_function_is_saved_with_its_checks(tf, place, tmp_path):
    module = tf.Module()
    module.run = index_after(tf, PLACES[place]())
    module.run(X)
    tf.saved_model.save(module, tmp_path)
    assert_is_spoiled_by_bad_inputs((_loaded := tf.saved_model.load(tmp_path)).run)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("place", ["branch", "assert", "own loop", "vectorized, unused"])
def test_in_a_plain_graph_nothing_is_written_after_a_failure(tf, place):
    total, check = keras.Variable(0.0), PLACES[place]()

    @tf.function(autograph=False)
    def run(x):
        check(x + 0 * tf.reduce_sum(tf.linalg.expm(tf.eye(64) * x[0, 0, 0])))  # A slow check.
        total.assign_add(1)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"too.* large"):
        run(BAD)
    assert float(total) == 0


@pytest.mark.backends("jax")
@pytest.mark.parametrize("place", ["assert", "own loop"])
def test_under_bare_jit_an_unused_check_raises(jax, place):
    run = jax.jit(lambda x: [PLACES[place]()(x), 2 * x][1])
    with pytest.raises(Exception, match=r"too. large"):
        to_numpy(run(BAD))
    assert_close(run(X), 2 * X)


class Teacher(Net):
    """Moves a frozen layer towards the trained one before the check, as BYOL does."""

    def __init__(self, check):
        super().__init__(check)
        self.teacher = L.Dense(2, kernel_initializer="zeros", trainable=False)
        self.teacher.build((None, 2))

    def call(self, x, training=None):
        if training:
            self.teacher.kernel.assign((self.teacher.kernel + self.dense.kernel) / 2)
        return super().call(x, training)


class LateReset(Net):
    """Writes a trainable weight only on some steps, as a codebook's dead entries are reset."""

    def call(self, x, training=None):
        ku.smart_cond(ops.max(x) > 50, self.reset, lambda: None) if self.dense.built else None
        return super().call(x, training)

    def reset(self):
        self.dense.kernel.assign(ops.zeros((2, 2)))


@pytest.mark.slow_on("tensorflow", "jax")
@each_compilation
@pytest.mark.parametrize("kind", [Teacher, LateReset])
def test_any_weight_that_a_step_assigns_is_put_back(kind, options):
    assert_stops_at_the_third_step(lambda: compiled_net(kind=kind, **options))


@pytest.mark.slow_on("tensorflow")
@pytest.mark.backends("tensorflow", "torch", reason="JAX's steps carry one optimizer")
@each_compilation
def test_an_optimizer_in_a_container_is_put_back(options):
    class TwoUpdates(Net):
        def train_step(self, data):
            self.others["bias"].apply([ops.ones(2)], [self.dense.bias])
            return super().train_step(data)

    model = compiled_net(kind=TwoUpdates, **options)
    model.others = {"bias": keras.optimizers.Adam()}
    model.others["bias"].build([model.dense.bias])
    fit(model, X[:4])
    before = to_numpy(model.others["bias"].variables)
    with pytest.raises(ValueError, match=r"too. large"):
        fit(model, BAD[4:])
    assert_close(to_numpy(model.others["bias"].variables), before, 0)


@pytest.mark.slow_on("tensorflow", "jax")
@each_compilation
def test_the_step_that_builds_the_model_is_undone(options):
    model = Net(small)
    model.compile("sgd", "mse", **options)
    with pytest.raises(ValueError, match=r"too. large"):
        fit(model, BAD[4:])
    assert not to_numpy(model.norm.moving_mean).any()


@pytest.mark.backends("torch")
@pytest.mark.parametrize("how", ["through data", "bound anew", "frozen"])
def test_a_torch_modules_running_mean_is_put_back(torch, how):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            if how == "frozen":
                self.mean = torch.nn.Parameter(torch.zeros(3, 2), requires_grad=False)
            else:
                self.register_buffer("mean", torch.zeros(3, 2))

        def forward(self, x):
            if how == "bound anew":
                self.mean = self.mean + x.mean(0)
            else:
                self.mean.data.add_(x.mean(0))
            return x

    wrapper = L.TorchModuleWrapper(Running(), output_shape=(None, 3, 2))
    model = keras.Sequential([keras.Input((3, 2)), wrapper, Fn(small), L.Dense(2)])
    model.compile("sgd", "mse")
    model.train_on_batch(0 * X, Y)  # Keras makes a call of its own before the first.
    model.make_train_function(force=True)
    before = to_numpy(wrapper.module.mean).copy()
    with pytest.raises(ValueError, match=r"too. large"):
        fit(model, BAD)
    assert_close(to_numpy(wrapper.module.mean), before + X[:4].sum(0) / 2)


@pytest.mark.slow_on("jax")
def test_a_message_may_hold_any_character():
    message = "σ ≥ 0 \\ 'é'\nend"  # noqa: RUF001
    with pytest.raises(ValueError, match="end") as caught:
        compiled_net(lambda x: ku.error_if(x, x > 50, message)).predict_on_batch(BAD)
    assert message in str(caught.value)
