"""The hook into Keras's trainer, and the private names with which a traced graph is edited."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers as L

from kerasutils._compat import trainer_internals
from kerasutils._compat.patching import is_anything_patched, wrapped
from tests.helpers import BACKEND, assert_close, randn, run_python

X = randn(4, 2)


def small_model(**options):
    model = keras.Sequential([keras.Input((2,)), L.BatchNormalization(), L.Dense(2, name="dense")])
    model.compile("sgd", "mse", **options)
    return model


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_run_is_published_with_its_arguments_while_it_lasts(monkeypatch):
    model, seen = small_model(run_eagerly=True), []
    monkeypatch.setattr(trainer_internals, "before_runs", [seen.append])
    inside = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(trainer_internals.current_run())
    )
    model.fit(X, X, 3, validation_data=(X, X), callbacks=[inside], verbose=0)
    assert [run.method for run in seen] == ["fit", "evaluate", "fit"]
    assert (seen[0].arguments["batch_size"], seen[0].arguments["shuffle"]) == (3, True)
    assert trainer_internals.current_run() is None
    assert "validation_split" in inspect.signature(keras.Model.fit).parameters


def test_a_guard_that_cannot_be_made_leaves_the_trainer_as_it_was(monkeypatch):
    def moved(model, kind):
        raise ImportError("a private name has moved")

    trainer = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))
    monkeypatch.setattr(keras.Model, "export", keras.Model.export.__wrapped__)
    for name in ("fit", "evaluate", "predict", "train", "test"):
        for method in {name, f"make_{name}_function"} & vars(trainer).keys():
            monkeypatch.setattr(trainer, method, getattr(trainer, method).__wrapped__)
    trainer_internals.install(moved)
    model = small_model(run_eagerly=True)
    assert_close(model.predict(X, verbose=0), model(X))
    assert inspect.isfunction(model.predict_function)


@pytest.mark.slow
@pytest.mark.backends("jax")  # One is enough.
def test_a_backend_that_cannot_train_still_predicts():
    code = "import keras, kerasutils; keras.Sequential([keras.layers.ReLU()]).predict_on_batch(x)"
    run = run_python("-c", f"import numpy; x = numpy.ones((1, 1)); {code}", backend="numpy")
    assert run.returncode == 0, run.stderr


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("jit", [False, True])
def test_a_model_with_no_check_has_the_graph_that_it_would_without_the_hook(jit):
    def graph_of(make):
        make(model := small_model(jit_compile=jit))
        graph = model.predict_function.get_concrete_function([(X,)]).graph.as_graph_def()
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        return sorted((node.op, len(node.input)) for body in bodies for node in body)

    make = keras.Model.make_predict_function
    assert graph_of(make) == graph_of(make.__wrapped__)


@pytest.mark.slow_on("tensorflow", "jax")
def test_frozen_and_quantized_weights_are_no_state_of_the_forward_pass():
    model = small_model()
    model.trainable = False
    model.get_layer("dense").quantize("int8")
    found = {variable.name for variable in trainer_internals.forward_pass_state(model)}
    assert found - {"seed_generator_state"} == {"moving_mean", "moving_variance", "total", "count"}
    model.other = keras.optimizers.Adam()
    assert trainer_internals.optimizers_of(model) == [model.optimizer, model.other]


@pytest.mark.backends("jax")
def test_state_goes_back_to_the_variables_and_is_not_averaged():
    def interfere(*_):
        state = [np.ones(v.shape, "float32") for v in model.trainable_variables], []
        trainer_internals.hand_back_jax_state(model, "predict", state)
        trainer_internals.skip_weight_averaging()

    model = small_model()
    model.compile(keras.optimizers.SGD(use_ema=True), "mse", run_eagerly=True)
    model.fit(X, X, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=interfere)])
    assert_close(model.layers[-1].kernel, np.ones((2, 2), "float32"))
    assert "finalize_variable_values" not in vars(model.optimizer)


def test_an_execution_is_split_into_whole_batches():
    model, batches = small_model(), iter([(X,), (-X,)])
    (first,) = trainer_internals.executions(model, batches, singly=True)
    assert_close([trainer_internals.whole_batch(model, first), next(batches)], [(X,), (-X,)])


@pytest.fixture
def graphs(tf):
    from kerasutils.backends.tensorflow import graph_internals

    return graph_internals


@pytest.mark.skipif(BACKEND != "tensorflow", reason="one backend is enough")
def test_a_function_can_be_edited_once_it_is_traced(tf, graphs):
    variable, seen = graphs.plain_variable([5], tf.int64), {}

    def edit(graph):
        (write,) = (op for op in graph.get_operations() if graphs.written_handles(op))
        seen["kinds"] = {node.op for node in graphs.nodes_under(write)}
        handle = graph.capture(variable.handle)
        old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=graphs.variable_dtype(handle))
        graphs.run_after(write, [graphs.out_of_program_order(old.op)])
        graph.outputs[0] = old
        graphs.sort_inputs(graph)

    @tf.function(autograph=False)
    def run(x):
        graph, outside = graphs.enclosing_graphs()
        graphs.when_traced(graph, lambda: edit(graph))
        seen["xla"] = graphs.has_xla_context(graph) or graphs.has_xla_context(outside)
        tf.cond(x[0] > 0, lambda: graphs.assign_minimum(variable.handle, x), tf.no_op)
        return x

    assert (run(np.int64([3, 2])).numpy().tolist(), variable.numpy().tolist()) == ([5], [2])
    assert "ResourceScatterMin" in seen["kinds"]
    assert not seen["xla"]


@pytest.mark.skipif(BACKEND != "tensorflow", reason="one backend is enough")
def test_an_inner_function_can_be_made_to_trace_again(tf, graphs):
    inner = tf.function(lambda: tf.ones(1), autograph=False)
    inner()

    def outer():
        with graphs.retracing_functions():
            return inner()

    tf.function(outer, jit_compile=True, autograph=False)()
    assert inner.experimental_get_tracing_count() == 2


@pytest.mark.skipif(BACKEND != "tensorflow", reason="one backend is enough")
def test_an_unused_op_can_be_made_to_see_every_row(tf, graphs):
    variable = graphs.plain_variable([5], tf.int64)

    def lower(row):
        graphs.assign_minimum(variable.handle, row)
        return row

    @tf.function(autograph=False)
    def run(x):
        graphs.vectorize_when_unused(x.graph, graphs.written_handles)
        return tf.vectorized_map(lower, x)

    run(np.int64([3, 2]))
    assert variable.numpy().tolist() == [2]
    assert not is_anything_patched()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="one backend is enough")
def test_a_trace_can_tell_of_its_calls(tf, graphs):
    calls = []

    @tf.function(autograph=False)
    def run(x):
        graphs.when_called(x.graph, lambda: calls.append(graphs.is_saving()))
        return x

    concrete = run.get_concrete_function(tf.TensorSpec(()))
    calls.clear()
    assert (float(concrete(tf.constant(2.0))), calls) == (2, [False])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="one backend is enough")
def test_a_custom_gradient_can_be_intercepted(tf, graphs):
    with wrapped([graphs.custom_gradients(lambda _: lambda function, args, kwargs: -args[0])]):
        assert (
            float(tf.function(lambda x: tf.custom_gradient(abs)(x), autograph=False)(tf.ones(())))
            == -1
        )


def test_each_assignment_is_announced_before_it_is_made():
    variable, seen = keras.Variable(1.0, trainable=False), []
    with trainer_internals.before_assigning(lambda v: seen.append(float(v))):
        variable.assign_add(1)
    variable.assign_add(1)
    assert seen == [1]
