from typing import Any, ClassVar

import keras
from keras import ops

from kerasutils import sparse
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.graph import GraphLayer, adjacency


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
