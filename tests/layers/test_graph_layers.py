import keras
import numpy as np
import pytest
import scipy.special

from kerasutils import layers, sparse
from tests.helpers import assert_close, randn, slow_modes

# JAX compiles each eager op, and the other modes of TensorFlow include these two.
repeats = slow_modes("jax:eager", "tensorflow:xla", "tensorflow:stateless")


def graph(nodes, density=0.4):
    """Features and edges in no order. The last node has no edge."""
    rng = np.random.default_rng(nodes)
    dense = (rng.random((nodes, nodes)) < density) * randn(nodes, nodes)
    dense[-1] = 0
    indices = rng.permutation(np.argwhere(dense)).astype("int32")
    return randn(nodes, 3), indices, dense[tuple(indices.T)], dense


@repeats
@pytest.mark.parametrize("units", [2, 5])
def test_graph_conv_is_a_x_w_on_graphs_of_any_size(mode, units):
    layer = layers.GraphConv(units, "tanh", bias_initializer="ones")
    run = mode(layer)
    for nodes in (6, 80):
        *inputs, dense = graph(nodes)
        assert_close(run(inputs), np.tanh(dense @ inputs[0] @ layer.kernel.numpy() + 1), 1e-4)


@repeats
@pytest.mark.parametrize("concat", [True, False])
def test_graph_attention_is_the_papers_formula(mode, concat):
    layer = layers.GraphAttention(2, 3, concat_heads=concat, use_bias=False)
    x, indices, _, dense = graph(7)
    actual = mode(layer)([x, indices])
    kernel, own, neighbor = layer.get_weights()
    heads = []
    for head in range(3):
        h = x @ kernel[:, 2 * head : 2 * head + 2]
        logits = (h @ own[head])[:, None] + h @ neighbor[head]
        logits = np.where(dense != 0, np.maximum(logits, 0.2 * logits), -1e30)
        heads.append(scipy.special.softmax(logits, 1) * (dense != 0) @ h)
    assert_close(actual, np.concatenate(heads, 1) if concat else np.mean(heads, 0), 1e-4)
    assert not np.array_equal(own, neighbor)


def test_a_graph_may_have_no_edge():
    x, indices, values, _ = graph(4, density=0)
    assert_close(layers.GraphConv(2)([x, indices, values]), np.zeros((4, 2), "float32"))
    assert_close(layers.GraphAttention(2)([x, indices]), np.zeros((4, 2), "float32"))


@pytest.mark.parametrize("pick", [lambda g: g[0], lambda g: g[:2], lambda g: [g[0], g[1].T, g[2]]])
def test_inputs_that_are_no_graph_are_refused(pick):
    with pytest.raises(ValueError, match=r"takes a list `\[features, indices, values\]`"):
        layers.GraphConv(2)(pick(list(graph(6))))


def test_an_edge_to_a_missing_node_is_refused():
    with pytest.raises(ValueError, match="out of range"):
        layers.GraphAttention(2)([randn(3, 3), np.array([[0, 3]])])


def test_a_whole_graph_trains_through_a_generator(jit):
    *inputs, _ = graph(6)
    symbolic = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in inputs]
    model = keras.Model(symbolic, layers.GraphConv(3)(symbolic))
    model.compile("sgd", "mse", jit_compile=jit)
    batches = ((tuple(inputs), inputs[0]) for _ in range(9))
    first, last = model.fit(batches, steps_per_epoch=2, epochs=2, shuffle=False, verbose=0).history[
        "loss"
    ]
    assert last < first


def test_a_wrong_width_or_number_of_values_is_refused():
    x, indices, values, _ = graph(5)
    inputs = [keras.Input((3,)), keras.Input((2,), dtype="int32"), keras.Input(())]
    model = keras.Model(inputs, layers.GraphConv(2)(inputs))
    with pytest.raises(ValueError, match="expected shape"):
        model.layers[-1]([x[:, :2], indices, values])
    # After two sizes, TensorFlow traces with unknown ones.
    for edges in (2, 3):
        model.predict_on_batch([x, indices[:edges], values[:edges]])
    with pytest.raises(Exception, match=r"(?i)shape"):
        model.predict_on_batch([x, indices, values[:1]])


def test_a_graph_is_neither_cut_into_batches_nor_shuffled():
    """It has as many edges as nodes, and each batch's edges would lie inside that batch."""
    edges = np.random.default_rng(0).integers(8, size=(40, 2)).astype("int32")
    arrays = [randn(40, 3), edges, randn(40)]
    symbolic = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in arrays]
    model = keras.Model(symbolic, layers.GraphConv(3)(symbolic))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"`predict` would cut.*predict_on_batch"):
        model.predict(arrays, verbose=0)
    with pytest.raises(ValueError, match="`fit` would shuffle"):
        model.fit(arrays, arrays[0], batch_size=40, verbose=0)
    assert_close(model.predict(arrays, batch_size=40, verbose=0), model(arrays))


class Net(keras.Model):
    """Makes the inputs of its graph layer from its own with `arrange`."""

    def __init__(self, arrange):
        super().__init__()
        self.arrange, self.attention = arrange, layers.GraphAttention(2)

    def call(self, x):
        features, edges, finish = self.arrange(x)
        return finish(self.attention([keras.ops.array(features), keras.ops.cast(edges, "int32")]))


FEATURES, EDGES = randn(40, 3), np.random.default_rng(0).integers(8, size=(40, 2))


@pytest.mark.parametrize(
    ("x", "arrange"),
    [
        (FEATURES, lambda x: (x, EDGES, abs)),
        (EDGES.astype("float32"), lambda x: (FEATURES, x, abs)),
        ([*EDGES.T], lambda x: (FEATURES, keras.ops.stack(x, 1), abs)),
    ],
    ids=["only features", "float edges", "senders and receivers"],
)
def test_a_graph_is_found_in_any_form(x, arrange):
    with pytest.raises(ValueError, match="but they hold the nodes or edges"):
        Net(arrange).predict(x, verbose=0)


@pytest.mark.slow_on("tensorflow", "jax")
def test_batches_of_pairs_to_look_up_and_of_small_graphs_are_taken():
    def looking_up(x):
        return FEATURES, EDGES, lambda y: keras.ops.take(y, x[0][:, 0], 0) * x[1]

    def joined(x):
        loops = keras.ops.stack([keras.ops.arange(keras.ops.shape(x)[0] * 2)] * 2, 1)
        return keras.ops.reshape(x, (-1, 3)), loops, lambda y: keras.ops.reshape(y, (-1, 4))

    for model, x in (Net(looking_up), [EDGES, randn(40, 2)]), (Net(joined), randn(40, 2, 3)):
        assert_close(model.predict(x, verbose=0), model(x))


def test_a_graph_of_the_users_own_layer_is_not_cut_and_a_bag_of_words_is():
    class Lookup(keras.Layer):
        def __init__(self, columns):
            super().__init__()
            self.columns = columns

        def call(self, inputs):
            x, ids = inputs
            rows = keras.ops.shape(x)[0]
            indices = keras.ops.stack([keras.ops.arange(rows, dtype="int32"), ids], 1)
            a = sparse.SparseTensor(indices, x[:, 0], (rows, self.columns or rows))
            return sparse.spmm(a, keras.ops.ones((self.columns, 2)) if self.columns else x)

    arrays = [randn(40, 2), np.arange(40, dtype="int32") % 3]
    symbolic = [keras.Input((2,)), keras.Input((), dtype="int32")]
    with pytest.raises(ValueError, match="`predict` would cut"):
        keras.Model(symbolic, Lookup(None)(symbolic)).predict(arrays, verbose=0)
    found = keras.Model(symbolic, Lookup(32)(symbolic)).predict(arrays, verbose=0)
    assert_close(found, arrays[0][:, [0, 0]])
