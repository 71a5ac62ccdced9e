"""Each private name that backends/ leans on still means what we take it to mean."""

import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._compat import keras_internals
from tests.helpers import Fn


def test_the_current_scope_is_found_and_can_be_left():
    variable = keras.Variable(1.0)
    with keras.StatelessScope() as scope:
        assert keras_internals.current_scope() is scope
        with keras_internals.no_scope():
            variable.assign(2.0)
        variable.assign(3.0)
    assert variable.numpy() == 2


def test_shape_inference_is_recognised():
    seen = []
    layer = Fn(lambda x: seen.append(keras_internals.in_shape_inference()) or x)
    layer(keras.KerasTensor((1,)))
    layer(ops.ones((1,)))
    assert seen == [True, False]


def test_masks_are_the_ones_that_layers_see():
    x = ops.convert_to_tensor([[[2.0], [4.0]]])
    keras_internals.set_mask(x, ops.convert_to_tensor([[True, False]]))
    assert ku.constant_value(keras.layers.GlobalAveragePooling1D()(x)).item() == 2
    mask = keras_internals.get_mask(keras.layers.Masking(2.0)(x))
    assert ku.constant_value(mask).tolist() == [[False, True]]


def test_a_deferred_variable_stores_nothing():
    with keras.StatelessScope():
        variable = keras.Variable(keras.initializers.Ones(), shape=())
        assert keras_internals.stored_value(variable) is None
    assert ops.convert_to_numpy(keras_internals.stored_value(variable)) == 1


@pytest.mark.backends("tensorflow")
def test_autograph_leaves_our_functions_alone(tf):
    from kerasutils._compat.upstream import plain_python

    names = []

    def branch():
        names.extend(frame.function for frame in inspect.stack(0))
        return 1

    @plain_python
    def marked():
        return ku.smart_cond(True, branch, branch)

    tf.function(lambda: marked())()
    assert {"marked", "smart_cond"} <= set(names)
    assert not {"tf__marked", "tf__smart_cond"} & set(names)


def test_tensorflows_eager_class_and_eager_mode(tf):
    from kerasutils.backends.tensorflow import internals

    assert type(tf.constant(0)) is internals.EagerTensor
    with tf.Graph().as_default(), internals.eager_mode():
        assert tf.executing_eagerly()


@pytest.mark.parametrize("xla", [False, True])
def test_tracing_for_xla_is_recognised(tf, xla):
    from kerasutils.backends.tensorflow.internals import xla_context

    traced = tf.function(lambda: xla_context() is not None, autograph=False, jit_compile=xla)
    assert bool(traced()) is xla


def test_sublayers_are_listed():
    inner = keras.layers.Dense(1)
    outer = Fn(inner, inner)
    assert keras_internals.flatten_layers(outer) == [outer, inner]


@pytest.mark.backends("torch")
def test_a_run_of_shape_inference_is_found_and_can_be_repeated():
    seen = []

    def look(x):
        run = keras_internals.inference_run()
        seen.append((run.number, len(x)))
        assert isinstance(run, keras_internals.InferenceRun)
        if run.number == 89:
            run.again(5)
        return x

    Fn(look)(keras.Input((1,)))
    assert seen == [(83, 83), (89, 89), (5, 5)]
    assert keras_internals.inference_run() is None


def test_a_layers_own_attributes_leave_out_what_keras_changes_in_a_call():
    layer = Fn(lambda x: x)
    layer._mine = 1
    layer(ops.ones(1))
    assert set(keras_internals.own_attributes(layer)) == {"function", "parts", "_mine"}


def test_autocast_can_be_left(mixed_precision):
    def dtypes(x):
        with keras_internals.no_autocast():
            seen.append(weight.dtype)
        seen.append(weight.dtype)
        return x

    layer, seen = Fn(dtypes), []
    weight = layer.add_weight(shape=())
    layer(ops.ones(1))
    assert seen[-2:] == ["float32", "bfloat16"]


@pytest.mark.backends("torch")
def test_torchs_transforms_are_recognised(torch):
    from kerasutils.backends.torch.internals import in_transform, is_batched

    def look(x):
        seen.append((in_transform(), is_batched(x)))
        return x

    seen = []
    torch.vmap(look)(look(torch.ones(2)))
    assert seen == [(False, False), (True, True)]


def test_symbolic_calls_can_be_forgotten():
    dense = keras.layers.Dense(1)
    with keras_internals.no_nodes_left(dense):
        dense(keras.Input((5, 2)))
    kept = dense(keras.Input((2,)))
    assert dense.output is kept


def test_global_state_is_put_back():
    def name_and_draw():
        return keras.layers.ReLU().name, float(keras.random.normal(()))

    keras.layers.ReLU()
    seen = []
    for _ in range(2):
        with keras_internals.global_state_restored():
            random.seed(0)
            seen.append(name_and_draw())
            keras.config.set_dtype_policy("mixed_float16")
    assert seen[0] == seen[1]
    assert keras.config.dtype_policy().name == "float32"


def test_the_global_seed_generator_can_be_forgotten():
    draws = []
    for _ in range(2):
        random.seed(0)
        keras_internals.forget_global_seed_generator()
        draws.append(float(keras.random.normal(())))
    assert draws[0] == draws[1]


def test_the_graph_of_a_called_function_is_found(tf):
    from kerasutils.backends.tensorflow.internals import called_graph

    inner = tf.function(tf.math.sin, autograph=False)
    outer = tf.function(lambda x: inner(x), autograph=False)
    graph = outer.get_concrete_function(tf.TensorSpec([])).graph
    (call,) = (op for op in graph.get_operations() if "Call" in op.type)
    assert "Sin" in [op.type for op in called_graph(call, "f").get_operations()]


def test_a_tape_takes_a_stand_in_for_a_read_of_its_variable(tf):
    from kerasutils.backends.tensorflow.internals import as_read, record_read

    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        record_read(variable, read := tf.constant(3.0))
        square = as_read(variable, tf.constant(3.0)) * read
    assert float(tape.gradient(square, variable)) == 6


@pytest.mark.backends("torch")
def test_the_end_of_a_functional_derivative_is_recognised(torch):
    from kerasutils.testing._torch.internals import is_ending_a_functional_derivative

    seen = set()

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.detach:
                seen.add(is_ending_a_functional_derivative())
            return func(*args, **kwargs or {})

    with Mode():
        torch.autograd.functional.jacobian(torch.sin, torch.ones(2))
    assert seen == {False, True}


@pytest.mark.backends("torch")
def test_a_batch_of_gradients_is_recognised(torch):
    from kerasutils.backends.torch.internals import is_batched_gradient

    x, seen = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda upstream: seen.append(is_batched_gradient(upstream)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_a_captured_variable_is_named(tf):
    from kerasutils.backends.tensorflow.internals import variable_name

    def read():
        variable.read_value()
        names.append(variable_name(tf.compat.v1.get_default_graph(), variable.handle))

    variable, names = tf.Variable(0, name="step"), []
    tf.function(read, autograph=False)()
    assert names == ["step"]


def test_a_traced_branch_can_be_given_more_outputs(tf):
    from kerasutils.backends.tensorflow.internals import add_branch_outputs

    def function(pred, x):
        def true_fn():
            graphs.append(tf.compat.v1.get_default_graph())
            return 1, []

        def false_fn():
            with graphs[0].as_default():
                late = tf.identity(x)
            add_branch_outputs(graphs[0], [late])
            return 2, [-x]

        graphs = []
        return tf.cond(pred, true_fn, false_fn)[1][0]

    traced = tf.function(function, autograph=False)
    assert [traced(tf.constant(p), tf.constant(5)).numpy() for p in (True, False)] == [5, -5]


@pytest.mark.backends("jax")
def test_a_shape_assertion_waits_for_the_real_sizes(jax):
    from kerasutils.backends.jax.internals import shape_assertion

    def function(x):
        size = jax.numpy.asarray(x.shape[0])
        shape_assertion(size > 2, size, error_message="only {0}")
        return x

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    exported = jax.export.export(jax.jit(function))(spec)
    assert exported.call(ops.ones(3)).shape == (3,)
    with pytest.raises(ValueError, match=r"refining shapes|only 2"):
        exported.call(ops.ones(2))


def export_with_torch(torch, function, size=4):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(module, (torch.ones(size, 3),), dynamic_shapes=dynamic)


@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_torchs_two_recorders_are_recognised(torch):
    from kerasutils.backends.torch.internals import is_fake, is_tracing

    def look(x):
        seen.append((is_fake(x), is_tracing()))
        return x + 1

    seen = []
    export_with_torch(torch, look)
    look(torch.ones(1))
    assert seen == [(True, False), (False, False)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        torch.jit.trace(look, torch.ones(1), check_trace=False)
        assert seen[2:] == [(False, True)]


@pytest.mark.backends("torch")
def test_a_fixed_size_raises_the_error_that_we_expect(torch):
    from kerasutils.export._torch.internals import fixed_size_error

    with pytest.raises(fixed_size_error()):
        export_with_torch(torch, lambda x: x.reshape(12))


@pytest.mark.backends("torch")
def test_torch_export_can_be_told_that_a_size_may_be_1(torch):
    from kerasutils.export._torch.internals import sizes_may_be_1

    with sizes_may_be_1():
        program = export_with_torch(torch, lambda x: x + 1, size=1)
    assert program.module()(torch.ones(5, 3)).shape == (5, 3)


@pytest.mark.backends("torch")
def test_a_guard_against_size_1_can_be_dropped(torch):
    from kerasutils.export._torch.internals import drop_guards, sizes_may_be_1

    with sizes_may_be_1():
        program = export_with_torch(torch, lambda x: x + 1 if x.shape[0] != 1 else x)
    with pytest.raises(AssertionError, match="!= 1"):
        program.module()(torch.ones(1, 3))
    drop_guards(program, "!= 1$")
    assert program.module()(torch.ones(1, 3)).shape == (1, 3)


def test_inherited_arguments_can_be_set_and_restored():
    class Inner(keras.Layer):
        def call(self, x, training=None):
            seen.append(training)
            return x

    def call(x):
        with keras_internals.call_context_restored(training=False):
            inner(inner(x), training=True)
        return inner(x)

    seen, inner = [], Inner()
    outer = Fn(call, inner)
    outer.built = True
    outer(ops.ones(1))
    assert seen == [False, True, None]


def test_a_graph_can_be_given_anothers_functions(tf):
    from kerasutils.backends.tensorflow.internals import share_functions

    branching = tf.function(lambda p: tf.cond(p, lambda: 1, lambda: 2), autograph=False)
    target = tf.Graph()
    share_functions(branching.get_concrete_function(tf.TensorSpec([], tf.bool)).graph, target)
    assert len(target.as_graph_def().library.function) == 2


@pytest.mark.backends("jax")
def test_a_tracer_tells_how_it_was_computed(jax):
    from kerasutils.backends.jax.internals import Origin, origin_of

    def look(x):
        origin = origin_of(jax.lax.neg(x))
        assert isinstance(origin, Origin)
        assert origin.inputs[0] is x
        assert origin_of(x) is None
        with jax.ensure_compile_time_eval():
            assert origin.compute(2.0) == -2

    jax.make_jaxpr(look)(1.0)


@pytest.mark.backends("jax")
def test_the_carry_of_a_scan_is_found(jax):
    from kerasutils.backends.jax.internals import carry_range

    def scan(w, xs):
        return jax.lax.scan(lambda s, x: ((s[1] * w, s[0] + x), x), (xs[0], xs[1]), xs)

    assert carry_range(jax.make_jaxpr(scan)(2.0, ops.ones(3)).eqns[-1]) == (1, 3)


def test_xla_can_be_kept_from_looking_at_a_tensor(tf):
    from kerasutils.backends.tensorflow.internals import opaque

    function = tf.function(opaque, jit_compile=True, autograph=False)
    assert function(tf.ones(2)).numpy().tolist() == [1, 1]
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.ones(2))()


@pytest.mark.backends("torch")
def test_torch_export_can_be_told_a_fact_about_sizes(torch):
    from kerasutils.export._torch.internals import assume

    program = export_with_torch(torch, lambda x: assume(x.shape[0] % 2 == 0) or x + 1)
    with pytest.raises((AssertionError, RuntimeError), match="2"):
        program.module()(torch.ones(5, 3))


@pytest.mark.backends("torch")
def test_nodes_have_an_order_and_hooks_can_be_suspended(torch):
    from kerasutils.backends.torch.internals import creation_order, without_hooks

    y = 2 * torch.ones((), requires_grad=True)
    assert creation_order(y.grad_fn) < creation_order((z := 3 * y).grad_fn)
    y.register_hook(torch.neg)
    y.retain_grad()
    with without_hooks([y]):
        assert torch.autograd.grad(z, y, retain_graph=True) == (3,)
    assert (y.grad, torch.autograd.grad(z, y)) == (None, (-3,))


@pytest.mark.backends("torch")
def test_in_place_ops_are_seen(torch):
    from kerasutils.backends.torch.internals import write_count, writes_in_place

    x, aten = torch.ones(2), torch.ops.aten
    before = write_count(x)
    x[:1].add_(1)
    assert (before, write_count(x)) == (0, 1)
    assert [writes_in_place(op) for op in (aten.add_.Tensor, aten.add.Tensor, len)] == [1, 0, 0]


@pytest.mark.backends("torch")
def test_the_onnx_translation_of_cond_takes_what_we_pass_on():
    pytest.importorskip("onnxscript")
    from kerasutils.export._torch.internals import onnx_cond

    parameters = inspect.signature(onnx_cond()).parameters
    assert list(parameters) == ["cond", "true_func", "false_func", "inputs"]


def test_xla_updates_one_slice(tf):
    from kerasutils.backends.tensorflow.internals import update_slice

    update = tf.function(update_slice, jit_compile=True, autograph=False)
    assert update(tf.zeros((2, 1)), tf.constant(1), tf.ones(1)).numpy().tolist() == [[0], [1]]


def test_the_state_of_a_seed_generator_is_recognised():
    assert keras_internals.is_seed_state(keras.random.SeedGenerator(name="mine").state)
    assert not keras_internals.is_seed_state(keras.Variable([0.0, 0.0]))


def test_shape_inference_is_still_seen_after_clear_session():
    keras.backend.clear_session(free_memory=False)
    with keras.SymbolicScope():
        assert keras_internals.in_shape_inference()


def test_a_function_lists_what_it_captures(tf):
    from kerasutils.backends.tensorflow.internals import captures_of

    outer = tf.ones(2)
    graph = tf.function(lambda: -outer, autograph=False).get_concrete_function().graph
    ((captured, placeholder),) = captures_of(graph)
    assert (captured is outer, placeholder.graph is graph) == (True, True)
    assert captures_of(tf.Graph()) == []


def test_a_layer_knows_its_losses_until_it_is_made_to_forget():
    layer, loss = Fn(lambda x: x), ops.ones(())
    with keras.StatelessScope(collect_losses=True):
        layer.add_loss(loss)
        assert (keras_internals.knows_loss(layer, loss), len(layer.losses)) == (True, 1)
        keras_internals.forget_loss(layer, loss)
        assert (keras_internals.knows_loss(layer, loss), len(layer.losses)) == (False, 0)


def test_nested_calls_share_one_outermost_call():
    def look(x):
        seen.append(keras_internals.outermost_call())
        return x

    seen, inner = [], Fn(look)
    outer = Fn(lambda x: inner(look(x)), inner)
    inner.built = outer.built = True
    look(outer(outer(ops.ones(1))))
    assert [list(map(id, seen)).index(id(call)) for call in seen] == [0, 0, 2, 2, 4]
    assert seen[4] is None


def test_inner_layers_can_forget_their_rematerialization():
    with keras.RematScope("full"):
        inner = keras.layers.Dense(1)
    outer = Fn(inner, inner)
    with keras_internals.no_remat_inside(outer):
        assert inner._remat_mode is None
    assert inner._remat_mode.mode == "full"


@pytest.mark.backends("jax")
def test_jaxs_exporter_and_each_of_its_traces_are_recognised(jax):
    from jax.extend.core import get_opaque_trace_state as trace_state

    from kerasutils.backends.jax.internals import is_being_exported

    def look(x):
        seen.append((is_being_exported(), trace_state() == outside))
        return x

    seen, outside = [], trace_state()
    jax.make_jaxpr(look)(look(1.0))
    jax.export.export(jax.jit(lambda x: look(x)))(1.0)
    assert seen == [(False, True), (False, False), (True, False)]


def test_the_graph_of_a_branch_or_a_step_is_recognised(tf):
    from kerasutils.backends.tensorflow.internals import is_branch_or_step

    def look(x):
        seen.append(is_branch_or_step(tf.compat.v1.get_default_graph()))
        return x

    def function(x):
        x = tf.cond(look(x) > 0, lambda: look(x), lambda: x)
        return tf.while_loop(lambda y: y < 0, lambda y: [look(y)], [x])

    seen = []
    tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert seen == [False, True, True]


@pytest.mark.backends("torch")
def test_every_row_is_found_behind_vmap(torch):
    from kerasutils.backends.torch.internals import unbatched

    shapes = []
    torch.vmap(torch.vmap(lambda x: shapes.append(unbatched(x).shape) or x))(torch.ones(2, 3))
    assert shapes == [(2, 3)]


@pytest.mark.backends("torch")
def test_an_exported_program_keeps_an_assertion_and_checks_a_cast(torch):
    from kerasutils.backends.torch.internals import assert_true, metadata_check

    program = export_with_torch(torch, lambda x: assert_true(x.sum() > 0, "minus") or x.to(int))
    assert metadata_check in [node.target for node in program.graph.nodes]
    with pytest.raises(RuntimeError, match="minus"):
        program.module()(-torch.ones(2, 3))


@pytest.mark.backends("torch")
def test_an_export_is_seen_only_by_its_own_thread(torch):
    from kerasutils.backends.torch.internals import is_compiling, is_exporting

    def ask():
        seen.append((is_exporting(), is_compiling()))

    def look(x):
        ask()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ask).result()
        return x + 1

    seen = []
    export_with_torch(torch, look)
    assert seen == [(True, True), (False, False)]


@pytest.mark.backends("torch")
def test_a_checkpoint_and_its_second_run_are_recognised(torch):
    from torch.utils.checkpoint import checkpoint

    from kerasutils.backends.torch.internals import has_saved_tensor_hooks, in_backward

    def look(x):
        seen.append((has_saved_tensor_hooks(), in_backward()))
        return x * x

    seen = []
    checkpoint(look, look(torch.ones((), requires_grad=True)), use_reentrant=False).backward()
    assert seen == [(False, False), (True, False), (True, True)]


def test_the_module_of_a_function_tells_whether_it_is_an_op():
    from kerasutils._compat.keras_internals import is_keras_op

    assert all(map(is_keras_op, (keras.ops.minimum, keras.ops.cast, keras.ops.image.resize)))
    assert not any(map(is_keras_op, (keras.Input, min, None)))


def test_a_layer_with_losses_keeps_those_of_each_call_in_a_stateless_call():
    from kerasutils._compat.keras_internals import LayerWithLosses

    class Penalty(LayerWithLosses):
        def call(self, x):
            self.add_loss(keras.ops.sum(x))
            return x * 2

    inputs, layer = keras.Input((1,)), Penalty()
    model = keras.Model(inputs, layer(layer(inputs)))
    for _ in range(2):
        losses = model.stateless_call([], [], keras.ops.ones((1, 1)), return_losses=True)[2]
        assert list(map(float, losses)) == [1, 2]


def test_cudnn_is_turned_off_for_a_while():
    layer = keras.layers.Bidirectional(keras.layers.LSTM(2))
    with keras_internals.without_cudnn(layer):
        assert layer.forward_layer.use_cudnn is False
    assert layer.forward_layer.use_cudnn == "auto"


def test_the_scopes_of_a_call_can_be_resumed_after_it():
    found = []

    class Outer(keras.Layer):
        def call(self, x, training=None):
            found.append(keras_internals.scopes_now())
            return x

    with keras.StatelessScope() as scope:
        Outer()(ops.ones(1), training=True)
    with found[0]():
        assert keras_internals.current_scope() is scope
        assert keras_internals.outermost_call().training is True
    assert keras_internals.current_scope() is keras_internals.outermost_call() is None


@pytest.mark.backends("torch")
def test_a_tensor_of_torch_func_can_be_read_outside_its_transform(torch):
    from kerasutils.backends.torch.internals import outside_transforms, unbatched

    def function(x):
        with outside_transforms():
            assert unbatched(x).numpy(force=True).tolist() == [1]
        return x.sum()

    torch.func.grad(function)(torch.ones(1))


@pytest.mark.backends("tensorflow")
def test_tensorflows_transformations_are_recognised(tf):
    from kerasutils.backends.tensorflow import internals

    x, seen = tf.ones(2), []
    assert not internals.is_tape_recording()
    with tf.GradientTape() as tape:
        assert internals.is_tape_recording()
        assert internals.tapes_watching([x]) == 0
        tape.watch(x)
        assert internals.tapes_watching([x]) == 1
        assert not internals.has_tangents([x])
    with tf.autodiff.ForwardAccumulator(x, x), pytest.raises(ValueError, match="cannot follow"):
        internals.refuse_tangents([x])
    tf.vectorized_map(lambda row: seen.append(internals.is_being_vectorized()) or row, x)
    assert (seen, internals.is_being_vectorized()) == ([True], False)


def test_xla_updates_one_block(tf):
    from kerasutils.backends.tensorflow.internals import update_block

    update = tf.function(update_block, jit_compile=True, autograph=False)
    assert update(tf.zeros(4), tf.constant([1]), tf.ones(2)).numpy().tolist() == [0, 1, 1, 0]


def test_an_xla_context_can_be_resumed(tf):
    from kerasutils.backends.tensorflow.internals import resumed_xla_context, xla_context

    with resumed_xla_context.holding(context := object()):
        assert xla_context() is context
    assert xla_context() is None


def test_a_second_tape_is_recognised(tf):
    from kerasutils.backends.tensorflow.internals import is_higher_order

    def look(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            y = tf.sin(x)
            seen.append(is_higher_order())
            with tf.GradientTape() as inner:
                inner.watch(y)
                tf.sin(y)
                seen.append(is_higher_order())

    seen = []
    tf.function(look, autograph=False)(tf.ones(()))
    assert seen == [False, True]


def test_the_outputs_of_each_eager_op_are_heard(tf):
    from kerasutils.export._tensorflow.internals import after_each_op

    x, heard = tf.constant(2.0), []
    with after_each_op(heard.extend):
        tf.negative(x)
    tf.square(x)
    assert list(map(float, heard)) == [-2]


@pytest.mark.backends("torch")
def test_each_backward_pass_has_a_number_of_its_own(torch):
    from kerasutils.backends.torch.internals import backward_pass

    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(backward_pass()))
    for _ in range(2):
        x.sin().backward()
    assert len({*seen, backward_pass()}) == 3
    assert backward_pass() == -1
