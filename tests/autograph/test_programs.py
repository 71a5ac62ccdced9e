"""Each function gives, converted and compiled, what it gives as plain Python."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, assert_trains_as_eagerly, counter, gradients, randn


def chain(x):
    total = ops.sum(x)
    if total > 5:
        y, scale = x + 1, 2
    elif -5 < total + 0 <= 5 and not ops.max(x) > 50:
        y, scale = x * x, 0.5
    else:
        y, scale = -x, 1
    return y * scale if ops.min(x) > 0 or [] else y


def early_returns(x):
    if ops.sum(x) > 0:
        if ops.max(x) > 5:
            return {"y": x, "kind": 0}
        x = x + 1
    if ops.min(x) < -5:
        return {"y": -x, "kind": 1}
    return {"y": x * 2, "kind": 2}


def halving(x):
    steps = 0
    while ops.max(ops.abs(x)) > 1:
        x, steps = x / 2, steps + 1
        if steps == 2:
            continue
        x = x * 0.9
        if ops.min(x) > 3:
            break
    else:
        x = x + 100
    return x + ops.cast(steps, "float32")


def return_from_a_while(x):
    while ops.max(x) < 100:
        x = x * x + 2
        if ops.min(x) > 30:
            return ops.sum(x, -1) / 100
    return x[..., 0] / 1000


def list_with_exits(x):
    for number, scale in enumerate([0.5, -2, 3]):
        x = x * scale + number
        if ops.sum(x) > 20:
            return x + 100
        if ops.sum(x) < -20:
            break
    return x + ops.cast(number, "float32")


def over_rows(x):
    total = 0
    for number, (row, other) in enumerate(zip(x, reversed(x))):  # noqa: B905
        if ops.sum(row) < 0:
            continue
        total = total + row * other + ops.cast(number, "float32")
    return total + x[0]


def over_a_size(x):
    h = ops.zeros_like(x[0])
    for t in range(ops.shape(x)[0]):
        h = ops.tanh(h + x[t])
        if ops.min(h) > 0.99:
            break
    return h


def over_neighbours(x):
    total = x[0] * 0
    for number, (row, following) in enumerate(zip(x, x[1:], strict=False), start=1):  # noqa: RUF007
        total = total / 2 + (following - row) * ops.cast(number, "float32")
    return total


def over_threes(x):
    total = x[0]
    for a, b, c in zip(x, x[1:], x[2:], strict=False):
        total = total / 2 + a - b * c
    return total


def over_the_shortest(x):
    total = x[0] * 0
    for row, _ in zip(x, range(2)):  # noqa: B905
        total = total / 2 + row
    for i, row in zip(range(4), x):  # noqa: B905
        total = total + row * ops.cast(i, "float32")
    return total


def over_parts_of_a_size(x):
    total, rows = x[0], ops.shape(x)[0]
    for t in range(2, rows):
        total = total / 2 + x[t]
    for t in range(ku.dim_size(x, 0) - 1, 0, -2):
        total = total / 2 + x[t]
    return total


def over_a_length(x):
    total = x[0]
    for t in range(len(x)):
        total = total / 2 + x[t]
    for t in range(min(len(x), 3)):
        total = total / 2 - x[t]
    for t in range(max(len(x) - 2, 1)):
        total = total / 2 + x[t]
    return total


def among_lengths(x):
    rows = ops.shape(x)[0]
    if rows in (2, 6, None):
        x = x + 1
    if rows not in {1, 3} and rows in range(5, 10):
        x = x * 2
    if ops.shape(x) == (6, 2) or list(ops.shape(x)) == [9]:
        x = x * 3
    if ops.shape(x) != ops.shape(x[:1]) and ops.shape(x) == ops.shape(x * 2):
        x = x - 5
    return -x if 1 in ops.shape(x) else x


def extremes(x):
    scale = max(ops.sum(x), 1.0) + min(ops.max(x), 2, ops.sum(x))
    if ops.sum(ops.cast(x > 0, "int32")) in [0, 6]:
        scale = scale - max(ops.sum(row) for row in (x[0], x[1]))
    return x * scale


def over_a_count(x):
    for i in range(1, ops.sum(ops.cast(x > 0, "int32")), 2):
        x = x / 2 + ops.cast(i, "float32")
    return x


def first_large_row(x):
    for i in range(len(x)):
        if ops.max(x[i]) > 1:
            break
    else:
        i = -1
    return x * i


def fixed_range(x):
    for _ in range(8):
        x = x * 0.7
        if ops.max(ops.abs(x)) < 1:
            break
    return x


def closure_and_names(x):
    later = lambda: y  # noqa: E731
    y: float = x
    if ops.sum(x) > 0:
        y: float = x + 1

    def flipped(x):
        return -x if ops.max(x) > 5 else x

    return flipped(later())


def built_in_a_branch(x):
    if ops.sum(x) > 0:
        parts = []
        for scale in (1, 2):
            parts.append(x * scale)
        assert len(parts) == 2
        x = sum(parts)
    return x


def augmented(x):
    y, count = x * 1, ops.array(0, "int32")
    while count < 4:
        count += 1
        y *= 1.5
        if ops.max(y) > 20:
            y -= 30
            break
    y /= ops.cast(count, "float32")
    return y


def test_an_augmented_assignment_leaves_the_old_tensor_alone():
    @ku.autograph
    def doubled(x, seen):
        x *= 2
        seen += [1]
        return x

    x, seen = ops.ones(2), []
    assert_close([doubled(x, seen), x], [ops.full((2,), 2.0), ops.ones(2)])
    assert seen == [1]


PROGRAMS = [
    augmented,
    chain,
    early_returns,
    halving,
    return_from_a_while,
    list_with_exits,
    over_rows,
    over_a_size,
    over_a_count,
    extremes,
    fixed_range,
    closure_and_names,
    built_in_a_branch,
]
INPUTS = [randn(3, 2) * scale + shift for scale, shift in ((0.5, 0), (1, 9), (1, -9), (1, 1))]
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)


def as_tensors(function):
    return lambda x: keras.tree.map_structure(ops.convert_to_tensor, function(x))


@pytest.mark.slow_on("tensorflow")
@each_program
def test_values(program, mode):
    run = mode(Fn(as_tensors(ku.autograph(program))))
    for x in INPUTS:
        assert_close(run(x), as_tensors(program)(ops.convert_to_tensor(x)), 1e-4)


BY_LENGTH = [over_neighbours, over_threes, over_the_shortest, over_parts_of_a_size, over_a_length]
BY_LENGTH += [first_large_row]


@pytest.mark.parametrize("program", BY_LENGTH, ids=lambda f: f.__name__)
def test_a_loop_takes_as_many_steps_as_in_python(program, mode):
    run = mode(Fn(ku.autograph(program)))
    for x in (randn(rows, 2) for rows in (3, 1, 6)):
        assert_close(run(x), program(ops.convert_to_tensor(x)), 1e-4)


def test_a_size_is_among_the_numbers_that_it_is_in_python(mode):
    run = mode(Fn(ku.autograph(among_lengths)))
    for x in (randn(rows, 2) for rows in (3, 1, 6)):
        assert_close(run(x), among_lengths(ops.convert_to_tensor(x)))


def test_built_in_functions_and_in_are_python_s_own_on_other_values():
    def plain(x, len=lambda _: "mine"):
        numbers, words = [3, 1, 2], ["bb", "a"]
        return [
            len(x),
            (min(numbers), max(*numbers), min(iter(numbers)), max(n * 2 for n in numbers)),
            (max(words, key=str.__len__), min([], default=7), max("ab"), min((1, 2), (1, 0))),
            ("a" in "cat", 2 in numbers, 5 not in {5: 0}, 7 in range(10**12), None in (1, None)),
            (x in [x], 1 < 2 in numbers, (x,) == (x,), (1, 2) == [1, 2], [1, 2.0] != [1, 2]),
        ]

    x = ops.ones((2, 2))
    assert ku.autograph(plain)(x) == plain(x)
    with pytest.raises(ValueError, match="empty"):
        ku.autograph(lambda: max([]))()


@pytest.mark.slow
@pytest.mark.backends("tensorflow", reason="only its graphs train at unknown lengths")
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("program", BY_LENGTH, ids=lambda f: f.__name__)
def test_gradients_at_unknown_lengths(program, xla, tf):
    def gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tf.convert_to_tensor(tape.gradient(y, x))

    converted = ku.autograph(program)
    run = tf.function(lambda x: gradient(converted, x), [tf.TensorSpec([None, 2])], jit_compile=xla)
    for x in (tf.constant(randn(rows, 2)) for rows in (3, 1, 6)):
        assert_close(run(x), gradient(program, x), 1e-4)


@pytest.mark.backends("tensorflow")
def test_a_strict_zip_refuses_other_lengths_at_run_time(tf):
    @ku.autograph
    def dot(a, b):
        total = 0.0
        for left, right in zip(a, b, strict=True):
            total = total + left * right
        return total

    run = tf.function(dot, input_signature=[tf.TensorSpec([None])] * 2)
    assert run([1.0, 2.0], [3.0, 4.0]).numpy() == 11
    for a, b in (([1.0], [3.0, 4.0]), ([1.0, 2.0], [3.0])):
        with pytest.raises(tf.errors.InvalidArgumentError):
            run(a, b)


@pytest.mark.backends("tensorflow", "jax", reason="torch trains eagerly")
@pytest.mark.slow_on("tensorflow")
@each_program
def test_compiled_gradients(program):
    def floats(function):
        return lambda x: keras.tree.flatten(function(x))[-1]

    converted = ku.autograph(program)
    found = gradients(floats(converted), INPUTS[3], compiled=True)
    assert_close(found, gradients(floats(program), INPUTS[3]), 1e-4)


def test_a_list_grows_in_a_loop_over_a_tensor_of_known_length(mode):
    @ku.autograph
    def running_totals(x):
        totals = []
        for column in ops.transpose(x):
            totals.append(column + (totals[-1] if totals else 0))
        return ops.stack(totals, 1)

    assert_close(mode(Fn(running_totals))(randn(2, 4)), randn(2, 4).cumsum(1))


def test_max_steps_ends_a_loop_of_tensors_alike_everywhere_and_no_other(mode):
    @ku.autograph(max_steps=3)
    def count(x):
        python = 0
        while python < 10:
            python += 1
            if ops.sum(x) < 0:
                x = -x
        a = b = c = x
        while ops.sum(a) > 0:
            a = a + 1
        while True:
            b = b + 1
            if ops.sum(b) < 0:
                break
        for _ in range(ops.cast(ops.sum(x), "int32")):
            c = c + 1
        return ops.concatenate([a, b, c, x + python])

    assert mode(Fn(count))(np.float32([9])).tolist() == [12, 12, 12, 19]


def test_an_op_on_a_size_gives_a_tensor_whose_loops_max_steps_ends(mode):
    @ku.autograph(max_steps=2)
    def count(x):
        a = b = c = x
        for _ in range(ops.minimum(len(x), 5) + 1):
            a = a + 1
        i = 0
        while i < ops.cast(ops.shape(x)[0], "int32"):
            b, i = b + 1, i + 1
        for _ in range(min(len(x), 5)):
            c = c + 1
        return ops.concatenate([a, b, c], 1)

    assert mode(Fn(count))(np.zeros((4, 1), "float32")).tolist() == [[2, 2, 4]] * 4


def test_a_side_of_and_or_of_a_chain_runs_only_as_in_python(mode):
    runs = counter()

    def noted(x):
        runs.assign_add(1)
        return ops.sum(x)

    layer = Fn(ku.autograph(lambda x: x if ops.sum(x) > 0 and 1 < noted(x) < 3 else -x), runs)
    run = mode(layer)
    assert [run(np.float32([x])).item() for x in (-1, 2, 5)] == [1, 2, -5]
    assert runs.numpy() == 2


class Base(keras.Layer):
    def call(self, x):
        return x * 2


@keras.saving.register_keras_serializable(package="tests")
class Exits(Base):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [L.Dense(3, "tanh") for _ in range(3)]
        self.norm, self.drop = L.BatchNormalization(momentum=0.5), L.Dropout(0.0)
        self.supports_masking, self.__limit = True, 0.05

    @ku.autograph
    def call(self, x, training=False, mask=None):
        if mask is not None:
            x = x * ops.cast(mask, x.dtype)[..., None]
        for block in self.blocks:
            x = self.drop(block(x))
            if ops.abs(ops.mean(x)) > self.__limit:
                return super().call(self.norm(x, training=training))
        return x


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:`build..` was called")
def test_a_layer_with_exits_trains_as_it_does_eagerly_and_reloads(tmp_path):
    assert_trains_as_eagerly(lambda x: Exits()(L.Masking()(x)), sizes=((2, 5), (3, 6), (1, 9)))
    model = keras.Sequential([keras.Input((4, 3)), Exits()])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert len(loaded.weights) == 10
    assert_close(loaded(randn(2, 4, 3)), model(randn(2, 4, 3)))


def test_a_mask_made_in_a_branch_comes_out_of_it(mode):
    masking, pool = L.Masking(), L.GlobalAveragePooling1D()

    @ku.autograph
    def call(x):
        if ops.sum(x) > 0:
            x = masking(x)
        return pool(x)

    run = mode(Fn(call))
    assert [run(np.float32([[[x], [0]]])).item() for x in (4, -4)] == [4, -2]


@pytest.mark.backends("tensorflow")
def test_tensorflow_does_not_convert_it_again(tf):
    run = tf.function(lambda x: converted(x))
    converted = ku.autograph(list_with_exits)  # TensorFlow's own AutoGraph refuses this one.
    assert_close(run(tf.constant(INPUTS[1])), list_with_exits(INPUTS[1]))
