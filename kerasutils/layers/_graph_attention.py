from typing import Any, ClassVar

import keras
from keras import ops

from kerasutils import sparse
from kerasutils._core.arguments import as_int, as_probability, as_seed
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.graph import GraphLayer, adjacency
from kerasutils.sparse.portable import segment_softmax
from kerasutils.utils import in_train_phase, split_dim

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
