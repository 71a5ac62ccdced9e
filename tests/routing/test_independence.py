"""A routed branch is proved to treat its rows independently, or is refused."""

import math

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, SelfAttention, assert_close, randn

X = randn(70, 4, 3)
TABLE = randn(20_000, 1, 3)


def count(x):
    return ops.shape(x)[0]


def numbers(x):
    return ops.arange(count(x))


def with_static_sizes(branch):
    """Route in the way that cannot hand a branch just its own rows."""

    def route(x):
        return ku.smart_route(x[:, 0, 0] > 0, [None, branch], x)

    if BACKEND == "tensorflow":
        import tensorflow as tf

        signature = [tf.TensorSpec((None, None, 3))]
        return tf.function(route, signature, jit_compile=True, autograph=False)(X)
    if BACKEND == "jax":
        import jax

        return jax.jit(route)(X)
    return ops.vectorized_map(route, ops.array(X[None]))[0]


def scrambled(x):
    """Has the right sizes at each step, but the reshapes deal the entries out to other rows."""
    rows, length, _ = ops.shape(x)
    return ops.reshape(ops.cumsum(ops.reshape(x, (length, rows, 3)), 0), (rows, length, 3))


def merged_in_two_ways(x):
    a, b = (ops.reshape(y, (-1, 3)) for y in (x, ops.transpose(x, (1, 0, 2))))
    return ops.reshape(a + b, ops.shape(x))


def changed_through_a_view(x):
    y = x * 1
    view = y[:, 0]
    view += ops.mean(x)
    return y if BACKEND == "torch" else y + view[:, None]


MIXING = {
    "mean": lambda x: x - ops.mean(x, 0),
    "first row": lambda x: x - x[:1],
    "running sum": lambda x: ops.cumsum(x, 0),
    "sort": lambda x: ops.sort(x, 0),
    "flip": lambda x: ops.flip(x, 0),
    "roll": lambda x: ops.roll(x, 1, 0),
    "softmax": lambda x: ops.softmax(x, 0),
    "pairs": lambda x: ops.einsum("ij,jtd->itd", ops.matmul(x[:, 0], ops.transpose(x[:, 0])), x),
    "summed operand": lambda x: ops.einsum("itd,jtd->itd", x, x),
    "position": lambda x: x + ops.cast(numbers(x), "float32")[:, None, None],
    "NumPy's positions": lambda x: ops.multiply(
        x, np.linspace(0, 1, count(x), dtype="f")[:, None, None]
    ),
    "capacity": lambda x: ops.where((numbers(x) < 20)[:, None, None], x, 0.0),
    "capacity by slices": lambda x: ops.concatenate([x[:20], x[20:] * 0]),
    "next row": lambda x: ops.take(x, (numbers(x) + 1) % count(x), axis=0),
    "row by data": lambda x: ops.take(x, ops.argmax(x[:, 0, :2], -1), axis=0),
    "shifted": lambda x: ops.pad(x, ((1, 0), (0, 0), (0, 0)))[:-1],
    "rows of a table": lambda x: x + ops.array(TABLE)[: count(x)],
    "tiled": lambda x: x + ops.tile(ops.array(TABLE[:2]), (count(x), 1, 1))[: count(x)],
    "first row written": lambda x: ku.at(x)[0].set(0.0),
    "pooled": lambda x: ops.transpose(
        ops.average_pool(ops.transpose(x, (1, 0, 2)), 3, 1, "same"), (1, 0, 2)
    ),
    "triangle": lambda x: ops.transpose(ops.tril(ops.transpose(x, (1, 0, 2))), (1, 0, 2)),
    "scrambled": scrambled,
    "merged in two ways": merged_in_two_ways,
    "view": changed_through_a_view,
    "check of a sum": lambda x: ku.error_if(x, ops.sum(x) > 1e6, "over budget"),
    "unused check of a mean": lambda x: [ku.error_if(x, ops.mean(x) > 9, "too high"), x][1],
    "best row": lambda x: x + ops.cast(ops.argmax(x, 0), "float32"),
    "count": lambda x: x / count(x),
    "root of the count": lambda x: x / math.sqrt(count(x)),
    "power": lambda x: ops.tanh(x) ** count(x),
    "parity": lambda x: x if count(x) % 2 else -x,
    "many rows": lambda x: ops.sin(x) if count(x) > 50 else ops.cos(x),
    "column by count": lambda x: x * x[..., count(x) % 2, None],
    "map with the first row": lambda x: ops.map(lambda row: row - x[0], x),
    "written in the next row": lambda x: ku.at(x)[numbers(x) - 1, ops.argmax(x[:, 0], -1)].set(0.0),
    "map of a mean": lambda x: ops.map(ops.sin, x - ops.mean(x, 0)),
    "map along another axis": lambda x: ops.swapaxes(
        ops.map(lambda column: ops.cumsum(column, 0), ops.swapaxes(x, 0, 1)), 0, 1
    ),
    "scan": lambda x: ku.smart_scan(lambda last, row: (row, last), ops.zeros_like(x[0]), x)[1],
    "a step for each row": lambda x: ku.smart_scan(lambda x, _: (x / 2, None), x, length=count(x))[
        0
    ],
    "Keras's loop": lambda x: ops.fori_loop(0, count(x), lambda _, x: x / 2, x),
    "predicate": lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: x, lambda: -x),
    "in a branch": lambda x: ku.smart_cond(ops.max(x) > 0, lambda: x / ops.std(x), lambda: x),
    "inner index": lambda x: ku.smart_route(x[:, 0, 0] > ops.mean(x), [ops.abs, ops.sin], x),
    "groups": lambda x: x + ku.ragged_dot(x[:, 0], ops.ones((2, 3, 3)), [1, 1])[:, None],
}


def scaled(by):
    return lambda x: x * ops.cast(by(x), "float32")


def folded(pred):
    return lambda x: ku.smart_cond(pred(x), lambda: -x, lambda: x)


@ku.autograph
def negated_if_alone(x):
    if count(x) == 1:
        return -x
    return x


# Each of these leaves the same program on two rows and on thousands.
MIXING |= {
    "one row": scaled(lambda x: count(x) == 1),
    "several rows": scaled(lambda x: ku.dim_size(x, 0) > 1),
    "five rows": scaled(lambda x: 5 in ku.shape_list(x)[:1]),
    "the shape": scaled(lambda x: x.shape[:1] == (7,)),
    "its own shape": lambda x: -x if x.shape[0] == 6 else x,
    "remainder": scaled(lambda x: count(x) % 1000 == 7),
    "a quotient": scaled(lambda x: 1 // count(x)),
    "at most two": scaled(lambda x: min(count(x), 2)),
    "an int": scaled(lambda x: int(count(x)) == 1),
    "entries": scaled(lambda x: ops.size(x[:, 0]) == 3),
    "a checked size": scaled(lambda x: ku.assert_shapes([(x, "n _ 3")])["n"] == 1),
    "converted": negated_if_alone,
    "an op on it": scaled(lambda x: ops.equal(count(x), 1)),
    "folded": folded(lambda x: ops.equal(count(x), 1)),
    "folded as a float": folded(lambda x: ops.cast(count(x), "float32") < 1.5),
    "folded from the shape": folded(lambda x: ops.convert_to_tensor(count(x)) == 1),
}


@pytest.mark.parametrize("name", MIXING)
def test_it_is_refused_with_the_name_of_the_op(name):
    with pytest.raises(
        ValueError, match=r"`branches\[1\]` (makes .* on the others|uses).* the op `"
    ):
        with_static_sizes(MIXING[name])


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: -x if len(x) == 1 else x,
        lambda x: -x if count(x) in {1, 3} else x,
        scaled(lambda x: 1.0 == count(x)),  # noqa: SIM300
        scaled(lambda x: 7.0 == count(x)),  # noqa: SIM300
        scaled(lambda x: type(n := count(x)) is int and n == 1),
        scaled(lambda x: ku.get_tensor_spec(x).shape[0] == 1),
        scaled(lambda x: ku.get_tensor_spec(x).shape[0] == 5),
        scaled(lambda x: len(ops.unstack(x)) == 1),
        lambda x: ops.reshape(ops.reshape(x, (2, -1, 3)), ops.shape(x)) * {2: 1}[count(x)],
    ],
)
def test_a_count_that_cannot_be_followed_is_refused(branch):
    with pytest.raises((ValueError, TypeError), match=r"`branches\[1\]`|len is not well defined"):
        with_static_sizes(branch)


@pytest.mark.backends("tensorflow")
def test_the_count_is_followed_through_the_graph(tf):
    for test in (lambda x: tf.shape(x)[0] == 1, lambda x: tf.reduce_all(tf.shape(x) == [1, 4, 3])):
        with pytest.raises(ValueError, match="in the op `Equal`"):
            with_static_sizes(scaled(test))


@pytest.mark.backends("tensorflow")
def test_a_capacity_that_is_an_unknown_size_is_refused(tf):
    def branch(x):
        return tf.concat([x[: tf.shape(x)[1]], x[tf.shape(x)[1] :] * 0], 0)

    route = tf.function(lambda x: ku.smart_route(x[:, 0] > 0, [None, branch], x), jit_compile=True)
    with pytest.raises(ValueError, match="depend on the others"):
        route.get_concrete_function(tf.TensorSpec((70, None)))


CAPACITIES = {
    "slices": lambda x: ops.concatenate([x[:100_000], x[100_000:] * 0]),
    "from the end": lambda x: ops.concatenate([x[:-100_000] * 0, x[-100_000:]]),
    "at": lambda x: ku.at(x)[100_000:].set(0.0),
}


@pytest.mark.parametrize("name", CAPACITIES)
def test_a_large_capacity_is_refused_when_the_batch_is_open(name, request):
    def route(x):
        return ku.smart_route(x[:, 0] > 0, [None, CAPACITIES[name]], x)

    with pytest.raises(ValueError, match="depend on the others"):
        trace_with_an_open_batch(route, request.getfixturevalue(FIXTURES[BACKEND]))


FIXTURES = {"tensorflow": "tf", "jax": "jax", "torch": "torch"}


def trace_with_an_open_batch(function, framework):
    if BACKEND == "tensorflow":
        compiled = framework.function(function, jit_compile=True, autograph=False)
        return compiled.get_concrete_function(framework.TensorSpec((None, 3)))
    if BACKEND == "jax":
        shape = framework.export.symbolic_shape("b, 3")
        return framework.eval_shape(function, framework.ShapeDtypeStruct(shape, "float32"))
    module = type("Routed", (framework.nn.Module,), {"forward": lambda _, x: function(x)})()
    sizes = [{0: framework.export.Dim.DYNAMIC}]
    return framework.export.export(module, (ops.ones((9, 3)),), dynamic_shapes=sizes)


@pytest.mark.backends("torch")
def test_an_axis_is_found_however_torch_is_given_it(torch):
    for branch in (
        lambda x: torch.sort(x, np.int64(0)).values,
        lambda x: torch.fft.fft2(x, dim=(0, 1)).real,
        lambda x: torch.gather(index=torch.zeros_like(x).long(), input=x, dim=0),
    ):
        with pytest.raises(ValueError, match="depend on the others"):
            with_static_sizes(branch)


def test_an_op_that_is_not_known_is_refused(request):
    def unknown(x):
        if BACKEND == "jax":
            return request.getfixturevalue("jax").pure_callback(np.sin, x, x)
        if BACKEND == "torch":
            return request.getfixturevalue("torch").cdist(x, x)[..., :3]
        return request.getfixturevalue("tf").raw_ops.BesselJ0(x=x)

    with pytest.raises(
        ValueError, match=r"op `(pure_callback|cdist|BesselJ0)`, which is not known"
    ):
        with_static_sizes(unknown)


def with_gradient(rule):
    @ops.custom_gradient
    def scaled(x, w):
        def backward(*args, upstream=None):
            upstream = args[0] if upstream is None else upstream
            return rule(upstream) * w, ops.sum(upstream * x, (0, 1))

        return x * w, backward

    return lambda x: scaled(x, ops.ones(3))


@pytest.mark.backends("tensorflow", "jax", reason="torch trains on each branch's own rows")
def test_a_custom_gradient_must_keep_rows_apart_too():
    assert_as_eagerly(with_gradient(lambda g: ops.clip(g, -1, 1)))
    with pytest.raises(ValueError, match="depend on the others"):
        with_static_sizes(with_gradient(lambda g: g / ops.sqrt(ops.sum(g * g))))


@pytest.mark.backends("jax", reason="TensorFlow's proof lets the rule's own error through")
def test_a_custom_gradient_that_cannot_be_read_has_not_passed():
    def missing(g):
        raise NotImplementedError

    assert_as_eagerly(with_gradient(missing))
    with pytest.raises(ValueError, match="custom gradient that fails"):
        with_static_sizes(with_gradient(lambda g: ops.reshape(g, (5, 7, 11))))


@pytest.mark.backends("tensorflow", "jax", reason="torch gives a branch all its rows at once")
def test_draws_are_shared_by_a_branchs_rows_as_they_are_eagerly():
    def distinct(draw):
        y = with_static_sizes(lambda x: 0 * x + draw(x))
        return len(np.unique(np.asarray(y)[X[:, 0, 0] > 0, 0, 0]))

    seeds, others = map(keras.random.SeedGenerator, (0, 1))
    rows = (X[:, 0, 0] > 0).sum()
    assert distinct(lambda x: keras.random.normal(ops.shape(x), seed=3)) == rows
    assert distinct(lambda x: keras.random.normal(ops.shape(x), seed=seeds)) == rows
    assert distinct(lambda x: keras.random.normal((), seed=others)) == 1


def normalised_by_steps(x):
    return ku.smart_while(lambda x: ops.max(ops.abs(x)) > 1, lambda x: x / 2, x, 5)


def looked_up(x):
    best = ops.argmax(x[:, 0], -1)
    return x + ops.take_along_axis(x[:, 0], best[:, None], 1)[:, None]


def looked_up_by_row_number(x):
    rows, best = numbers(x), ops.argmax(x[:, 0], -1)
    if BACKEND != "tensorflow":
        return x + x[rows, 0, best][:, None, None]
    import tensorflow as tf

    return x + tf.gather_nd(x[:, 0], tf.stack([rows, best], 1))[:, None, None]


def time_major(x):
    rows, length, _ = ops.shape(x)
    flat = ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 3))
    flat = ops.where(flat > 0, flat, ops.ones(ops.shape(flat))) / ops.cast(length, "float32")
    return ops.transpose(ops.reshape(flat, (length, rows, 3)), (1, 0, 2))


def as_a_size(x):
    rows, (_, length, width) = ku.dim_size(x, 0), ku.shape_list(x)
    if x.shape[0] == 0 or x.shape[0] != (2 * x).shape[0]:
        return -x
    flat = ops.reshape(x, (rows * length, width)) + ops.zeros((length * rows * 3 // 3, 1))
    return ku.split_dim(ops.cumsum(flat, 1), 0, (rows, length))


def with_layers():
    layers = [
        SelfAttention(),
        L.Conv1D(211, 2, padding="same"),
        L.Dense(223),
        L.LayerNormalization(),
    ]
    return keras.Sequential([keras.Input((None, 3)), *layers, L.GRU(3, return_sequences=True)])


def with_our_layers():
    mixture = ku.layers.MixtureOfExperts([L.Dense(3), L.Dense(3)], 1)
    layers = [ku.layers.Windowed(L.Dense(3), 3), mixture, ku.layers.StackedExperts(2, 4)]
    return keras.Sequential([keras.Input((None, 3)), *layers])


INDEPENDENT = {
    "maximum": lambda x: x - ops.max(x, 0),
    "while": normalised_by_steps,
    "lookup": looked_up,
    "lookup by row number": looked_up_by_row_number,
    "other axes": lambda x: [ops.mean(x), ops.cumsum(ops.softmax(ops.flip(x, 1)), 1)][1],
    "conditional": lambda x: ku.smart_cond(ops.max(x) > 0, lambda: ops.cumsum(x, 1), lambda: x),
    "time major": time_major,
    "constants": lambda x: ops.add(
        x + ops.zeros((count(x), 1, 3)), np.ones((x.shape[0] or 1, 1, 1), "f")
    ),
    "the count as a size": as_a_size,
    "column written": lambda x: ku.at(x)[:, 1].set(x[:, 0]),
    "patterns": lambda x: ku.rearrange(
        ops.sort(ku.rearrange(x, "b t d -> (b d) t")), "(b d) t -> b t d", d=3
    ),
}


def assert_as_eagerly(branch):
    expected, is_own = X.copy(), X[:, 0, 0] > 0
    expected[is_own] = ops.convert_to_numpy(branch(ops.array(X[is_own])))
    assert_close(with_static_sizes(branch), expected, 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow_on("jax", "tensorflow")] * (i > 1))
        for i, name in enumerate(INDEPENDENT)
    ],
)
def test_it_equals_the_eager_result(name):
    assert_as_eagerly(INDEPENDENT[name])


@pytest.mark.slow_on("jax", "tensorflow")
@pytest.mark.parametrize("mapped", [ops.map, ops.vectorized_map])
def test_a_map_over_the_rows_passes(mapped):
    assert_as_eagerly(lambda x: mapped(lambda row: row - ops.mean(row), x))


@pytest.mark.slow
@pytest.mark.backends("tensorflow", "jax", reason="under torch's vmap, `at` reads the range")
def test_each_row_may_write_its_own_entries():
    assert_as_eagerly(lambda x: ku.at(x)[numbers(x), ops.argmax(x[:, 0], -1)].set(0.0))


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.slow_on("jax")
def test_layers_of_any_widths_pass():
    assert_as_eagerly(with_layers())


@pytest.mark.slow_on("jax", "tensorflow")
def test_our_own_layers_pass():
    assert_as_eagerly(with_our_layers())
