import keras
import numpy as np
import pytest

import kerasutils as ku
from tests.helpers import assert_close, counter, randn

pytestmark = pytest.mark.backends("tensorflow")


def op_types(function):
    return [op.type for op in function.graph.get_operations()]


def test_the_graph_is_the_one_written_by_hand(tf):
    def trace(cond):
        function = tf.function(lambda p, x: cond(p, lambda: x + 1, lambda: x, name="gate"))
        return function.get_concrete_function(tf.TensorSpec([], tf.bool), tf.TensorSpec([None]))

    ours = trace(ku.smart_cond)
    assert op_types(ours) == op_types(trace(tf.cond))
    assert ours.graph.get_operation_by_name("gate").type == "StatelessIf"


def test_all_that_tf_cond_takes_is_taken(tf):
    def outputs(n):
        return (
            tf.range(n),
            f"text {n}",
            tf.ragged.constant([[1] * n, []]),
            tf.sparse.eye(n),
            tf.TensorArray(tf.int32, 1).write(0, n),
            tf.no_op(),
        )

    @tf.function
    def function(p):
        *tensors, array, _ = ku.smart_cond(p, lambda: outputs(2), lambda: outputs(3))
        return *tensors, array.read(0)

    dense, text, ragged, sparse, item = function(tf.constant(False))
    assert (dense.shape, text, item) == ([3], b"text 3", 3)
    assert (ragged.to_list(), sparse.values.shape) == ([[1, 1, 1], []], [3])


def test_a_mask_is_filled_to_its_own_branchs_length(tf):
    masking, pool = keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()

    @tf.function
    def function(p, x):
        return pool(ku.smart_cond(p, lambda: x[:, :2], lambda: masking(x)))

    x = tf.constant([[[4.0], [0.0], [0.0]]])
    assert [function(tf.constant(p), x).numpy().item() for p in (True, False)] == [2, 4]


def test_a_predicate_of_unknown_size_fails_at_run_time_without_aborting(tf):
    function = tf.function(
        lambda p: ku.smart_cond(p, lambda: 1, lambda: 2),
        input_signature=[tf.TensorSpec(None, tf.bool)],
    )
    assert function([[True]]) == 1
    with pytest.raises(tf.errors.InvalidArgumentError):
        function([True, True])


def test_a_native_variable_stays_live(tf):
    flag = tf.Variable(1)
    function = tf.function(lambda: ku.smart_cond(flag, lambda: 1, lambda: 2))
    assert function() == 1
    flag.assign(0)
    assert function() == 2


def test_a_layer_first_built_in_a_branch_uses_its_real_weights(tf):
    dense, x = keras.layers.Dense(3), randn(2, 3)
    function = tf.function(lambda p, x: ku.smart_cond(p, lambda: dense(x), lambda: x))
    function(tf.constant(True), x)
    dense.kernel.assign(np.eye(3) * 2)
    assert_close(function(tf.constant(True), x), x * 2)


def test_a_loop_in_a_branch_may_write(tf):
    count = counter()

    def body(i):
        count.assign_add(1)
        return (i + 1,)

    def loop():
        return tf.while_loop(lambda i: i < 3, body, (0,))[0]

    function = tf.function(lambda p: ku.smart_cond(p, loop, lambda: 0))
    for p in (True, False, True):
        function(tf.constant(p))
    assert count.numpy() == 6


def xla_with_an_open_size(tf, function):
    return tf.function(
        function, input_signature=[tf.TensorSpec([None])], jit_compile=True, autograph=False
    )


def test_a_loop_in_a_branch_may_write_under_xla_with_open_sizes(tf):
    count = counter()

    def loop():
        return tf.while_loop(lambda i: i < 3, lambda i: (i + 1 + 0 * count.assign_add(1),), (0,))[0]

    function = xla_with_an_open_size(tf, lambda x: ku.smart_cond(x[0] > 0, loop, lambda: 0))
    assert [function(tf.constant([x])).numpy() for x in (1.0, -1.0, 1.0)] == [3, 0, 3]
    assert count.numpy() == 6


def test_a_branch_with_tensorflows_own_random_op_is_never_run_again(tf):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(x)
            y = ku.smart_cond(x[0] > 0, lambda: total * tf.random.normal(()), lambda: total)
        return y, tape.gradient(y, x)[0]

    assert_close(*xla_with_an_open_size(tf, function)(tf.ones(1)))


def test_the_skipped_branch_is_skipped_in_both_passes_under_xla(tf):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ku.smart_cond(x[0] > 0, lambda: tf.sin(x), lambda: x)
        return y, tape.gradient(y, x)

    program = xla_with_an_open_size(tf, function).experimental_get_compiler_ir(tf.ones(3))()
    entry = program[program.index("ENTRY") :]
    assert (entry.count(" conditional("), "sine(" in entry, "sine(" in program) == (2, False, True)


def test_xla_takes_no_input_for_a_constant_because_of_a_branch(tf):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ku.smart_cond(x[0] > 0, lambda: tf.reduce_mean(x * x[::-1]) + x, lambda: x)
        return tape.gradient(y, x)

    compile_for = xla_with_an_open_size(tf, function).experimental_get_compiler_ir
    assert "123.5" not in compile_for(tf.constant([123.5, 1.0, 2.0]))()
