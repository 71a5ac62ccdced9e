"""Graph layers, which take the flat tensors of one whole graph."""

import functools
from typing import Any, ClassVar

import keras
from keras import activations, constraints, initializers, ops, regularizers

from kerasutils import sparse
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.trainer_internals import Run, before_runs
from kerasutils._core import heap
from kerasutils._core.arguments import as_int, as_probability, as_seed
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.sparse import SparseTensor
from kerasutils.sparse.entries import sizes_seen
from kerasutils.sparse.portable import segment_softmax
from kerasutils.utils import in_train_phase, shape_list, split_dim

# Dense's options: the module that reads each, and its default.
_OPTIONS = {
    "activation": (activations, None),
    "kernel_initializer": (initializers, "glorot_uniform"),
    "bias_initializer": (initializers, "zeros"),
    "kernel_regularizer": (regularizers, None),
    "bias_regularizer": (regularizers, None),
    "kernel_constraint": (constraints, None),
    "bias_constraint": (constraints, None),
}


class GraphLayer(keras.Layer):
    # The name and the rank of each input, in order.
    _inputs: ClassVar[dict[str, int]]

    def __init__(self, units: int, use_bias: bool = True, **kwargs: Any) -> None:
        options = {
            name: kind.get(kwargs.pop(name, default)) for name, (kind, default) in _OPTIONS.items()
        }
        super().__init__(**kwargs)
        self.units = as_int(units, "units", minimum=1)
        self.use_bias = use_bias
        for name, value in options.items():
            setattr(self, name, value)

    def _feature_count(self, input_shape: Any) -> int:
        """Check the shapes of the inputs, and give the number of features of a node."""
        is_list = isinstance(input_shape, list | tuple)
        shapes = [s for s in input_shape if isinstance(s, list | tuple)] if is_list else []
        if list(map(len, shapes)) != list(self._inputs.values()) or shapes[1][1] != 2:
            raise ValueError(
                f"`{type(self).__name__}` takes a list `[{', '.join(self._inputs)}]` of one graph, "
                "with no batch axis: features of shape (nodes, features), and for each edge a row "
                f"of indices, of shape (edges, 2). Received shapes: {input_shape}."
            )
        if shapes[0][1] is None:
            raise ValueError(f"The number of features must be known. Received: {shapes[0]}.")
        others = [keras.InputSpec(ndim=rank) for rank in list(self._inputs.values())[1:]]
        self.input_spec = [keras.InputSpec(shape=(None, shapes[0][1])), *others]
        return shapes[0][1]

    def _add_kernel(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        # A copy of an unseeded initializer draws other numbers; the same one would repeat itself.
        initializer = self.kernel_initializer
        if isinstance(initializer, initializers.Initializer):
            initializer = type(initializer).from_config(initializer.get_config())
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )

    def _add_bias(self, size: int) -> keras.Variable | None:
        if not self.use_bias:
            return None
        return self.add_weight(
            name="bias",
            shape=(size,),
            initializer=self.bias_initializer,
            regularizer=self.bias_regularizer,
            constraint=self.bias_constraint,
        )

    def _finish(self, outputs: Tensor) -> Tensor:
        return self.activation(outputs if self.bias is None else keras.ops.add(outputs, self.bias))

    def get_config(self) -> dict[str, Any]:
        options = {
            name: kind.serialize(getattr(self, name)) for name, (kind, _) in _OPTIONS.items()
        }
        return {**super().get_config(), "units": self.units, "use_bias": self.use_bias, **options}


def adjacency(features: Tensor, indices: Tensor, values: Tensor) -> SparseTensor:
    nodes = shape_list(features)[0]
    return SparseTensor(indices, values, (nodes, nodes))


def _graphs_in(model: keras.Model, x: Any, rows: int) -> list[tuple]:
    """Give the shape and the number of entries of each sparse tensor in a call on a batch."""

    class Call(keras.Operation):  # Keras infers its shapes by tracing every layer's own `call`.
        def call(self, x: Any) -> Any:
            return model(x)

    def spec(array: Any) -> keras.KerasTensor:
        dtype = "int32" if "int" in str(getattr(array, "dtype", "")) else keras.config.floatx()
        return keras.KerasTensor((rows, *array.shape[1:]), dtype)

    with sizes_seen.holding(sizes := list[tuple]()):
        Call(name="call").compute_output_spec(keras.tree.map_structure(spec, x))
    return sizes


def _may_make_one(run: Run) -> bool:
    """Whether integers go into a model whose own code names `SparseTensor`."""
    if not any(
        "int" in str(getattr(x, "dtype", "")) for x in keras.tree.flatten(run.arguments["x"])
    ):
        return False
    code = [getattr(layer, "function", type(layer)) for layer in flatten_layers(run.model)]
    found = heap.walk((("", x) for x in code), functools.partial(heap.held_by_code, ""))
    return any(x is SparseTensor for _, x in found)


def _refuse_a_batched_graph(run: Run) -> None:
    """Keras would cut or shuffle the rows of nodes and of edges, and not renumber the edges."""
    options, model = run.arguments, run.model
    shapes: list[Any] = [
        getattr(array, "shape", ()) for array in keras.tree.flatten(options.get("x"))
    ]
    if not shapes or not all(map(len, shapes)):  # A dataset gives each batch as it is.
        return
    rows = min(shapes[0][0], options["batch_size"] or 32)
    is_cut = rows < shapes[0][0] or options.get("validation_split")
    has_graph = any(isinstance(layer, GraphLayer) for layer in flatten_layers(model))
    if not (is_cut or options.get("shuffle")) or not (has_graph or _may_make_one(run)):
        return
    cause = None
    try:  # It is safe for a graph of the model's own, and for a whole graph in each row.
        few, many = (_graphs_in(model, options["x"], n) for n in (rows, 2 * rows))
        pairs = zip(few[len(few) - len(many) :], many, strict=True)  # Building calls it once more.
        graphs = [(a, b) for a, b in pairs if all(x[:-1] == (x[0], x[0]) for x in (a, b))]
        if (many or not has_graph) and all(a == b or rows < a[0] == b[0] / 2 for a, b in graphs):
            return
    except Exception as error:
        if not has_graph:  # Such as a layer that needs its data, and could not be compiled.
            return
        cause = error
    raise ValueError(
        f"`{run.method}` would {'cut' if is_cut else 'shuffle'} the rows of these arrays, but they "
        f"{'may ' * bool(cause)}hold the nodes or edges of one whole graph. Use `train_on_batch`, "
        "`test_on_batch` or `predict_on_batch`, or pass a generator of whole graphs."
    ) from cause


before_runs.append(_refuse_a_batched_graph)


@keras.saving.register_keras_serializable(package="kerasutils")
class GraphConv(GraphLayer):
    """A graph convolution, `activation(A @ X @ W + b)`, from Kipf and Welling (2017).

    >>> a = sparse.normalize_adjacency(sparse.random((5, 5), density=0.3))
    >>> tuple(layers.GraphConv(2)([np.ones((5, 3)), a.indices, a.values]).shape)
    (5, 2)

    The adjacency `A` is used as given: pass it through `sparse.normalize_adjacency` first. The
    inputs are one whole graph, of any size. `fit` and `predict` would cut it into batches, so
    use `train_on_batch`, `predict_on_batch` or a generator.

    Args:
        units: The number of output features.
        activation: As for `keras.layers.Dense`.
        use_bias: Whether to add `b`.
        **kwargs: The other options of `keras.layers.Dense`: initializers, regularizers and
            constraints.

    Call arguments:
        inputs: `[features, indices, values]`, of shapes `(nodes, features)`, `(edges, 2)` and
            `(edges,)`. The edge `(i, j)` brings node `j`'s features to node `i`.
    """

    _inputs: ClassVar = {"features": 2, "indices": 2, "values": 1}

    def __init__(
        self, units: int, activation: Any = None, use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(units, activation=activation, use_bias=use_bias, **kwargs)

    def build(self, input_shape: Any) -> None:
        self.kernel = self._add_kernel("kernel", (self._feature_count(input_shape), self.units))
        self.bias = self._add_bias(self.units)

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, indices, values = inputs
        a = adjacency(features, indices, ops.cast(values, self.compute_dtype))
        features = ops.cast(features, self.compute_dtype)
        # The sparse product is done on the narrower side.
        if self.units <= self.kernel.shape[0]:
            return self._finish(sparse.spmm(a, ops.matmul(features, self.kernel)))
        return self._finish(ops.matmul(sparse.spmm(a, features), self.kernel))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return (input_shape[0][0], self.units)


_NEGATIVE_SLOPE = 0.2


@keras.saving.register_keras_serializable(package="kerasutils")
class GraphAttention(GraphLayer):
    """Attention over each node's neighbours, from Veličković et al. (2018).

    >>> indices = np.array([[0, 0], [0, 1], [1, 1], [2, 2]])
    >>> tuple(layers.GraphAttention(4, num_heads=2)([np.ones((3, 5)), indices]).shape)
    (3, 8)

    The edges are used as given: list `(i, i)` for a node to attend to itself, as in the paper. A
    node with no edge gets the bias alone. The inputs are one whole graph, of any size. `fit` and
    `predict` would cut it into batches, so use `train_on_batch`, `predict_on_batch` or a generator.

    Args:
        units: The number of output features of each head.
        num_heads: The number of heads.
        activation: As for `keras.layers.Dense`.
        concat_heads: Whether to concatenate the heads' outputs. If not, they are averaged.
        dropout: The share of attention weights to drop in training.
        seed: An int that makes the dropout repeatable.
        **kwargs: The other options of `keras.layers.Dense`. Those for the kernel also hold for the
            two attention vectors.

    Call arguments:
        inputs: `[features, indices]`, of shapes `(nodes, features)` and `(edges, 2)`. The edge
            `(i, j)` lets node `i` attend to node `j`.
        training: A bool or a tensor.
    """

    _inputs: ClassVar = {"features": 2, "indices": 2}

    def __init__(
        self,
        units: int,
        num_heads: int = 1,
        activation: Any = None,
        *,
        concat_heads: bool = True,
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation=activation, **kwargs)
        self.num_heads = as_int(num_heads, "num_heads", minimum=1)
        self.concat_heads = concat_heads
        self.dropout = as_probability(dropout, "dropout")
        if self.dropout == 1:
            raise ValueError("`dropout` must be below 1, or no edge would be left.")
        self.seed = as_seed(seed)
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def build(self, input_shape: Any) -> None:
        features, heads = self._feature_count(input_shape), self.num_heads
        self.kernel = self._add_kernel("kernel", (features, heads * self.units))
        self.own_attention = self._add_kernel("own_attention", (heads, self.units))
        self.neighbor_attention = self._add_kernel("neighbor_attention", (heads, self.units))
        self.bias = self._add_bias(self.compute_output_shape(input_shape)[1])

    def call(self, inputs: list[Tensor], training: Any = None) -> Tensor:
        features, indices = inputs
        edges = adjacency(features, indices, indices[:, 0])
        ends = [edges.indices[:, axis] for axis in (0, 1)]
        projected = ops.matmul(ops.cast(features, self.compute_dtype), self.kernel)
        heads = split_dim(projected, 1, (self.num_heads, self.units))
        own, neighbor = (
            backend.ops.take(ops.sum(ops.multiply(heads, vector), -1), nodes)
            for nodes, vector in zip(
                ends, (self.own_attention, self.neighbor_attention), strict=True
            )
        )
        logits = ops.leaky_relu(own + neighbor, _NEGATIVE_SLOPE)
        weights = segment_softmax(logits, ends[0], edges.shape[0])
        if self.dropout:
            weights = in_train_phase(lambda w=weights: self._drop(w), weights, training)

        def attend(head: int) -> Tensor:
            return sparse.spmm(sparse.map_values(lambda _: weights[:, head], edges), heads[:, head])

        outputs = list(map(attend, range(self.num_heads)))
        if self.concat_heads:
            return self._finish(ops.concatenate(outputs, 1))
        return self._finish(sum(outputs[1:], outputs[0]) / self.num_heads)

    def _drop(self, weights: Tensor) -> Tensor:
        return keras.random.dropout(weights, self.dropout, seed=self.seed_generator)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return (input_shape[0][0], self.units * (self.num_heads if self.concat_heads else 1))

    def get_config(self) -> dict[str, Any]:
        names = ("num_heads", "concat_heads", "dropout", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
