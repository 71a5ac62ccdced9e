"""One instance of each layer, with an example."""

import keras
import numpy as np
from keras.layers import BatchNormalization, Dense, Dropout

from kerasutils import layers
from kerasutils.testing import Arguments
from tests.helpers import randn

X = randn(4, 6, 3)
EDGES = np.int32([[0, 0], [0, 3], [1, 0], [1, 1], [3, 4], [3, 1], [4, 4]])
GRAPH_AXES = [{0: "nodes"}, {0: "edges"}, {0: "edges"}]


def block():
    return keras.Sequential([Dense(3, "tanh"), BatchNormalization(), Dropout(0.2)])


CASES = [
    (
        lambda: layers.Cond(block(), Dense(3)),
        Arguments(X, pred=np.array(True)),
        {"more_examples": [Arguments(X, pred=np.array(False))], "dynamic_axes": Arguments([1])},
    ),
    (lambda: layers.StochasticDepth(block(), 0.3), X, {"dynamic_axes": [1]}),
    (lambda: layers.WarmupGate(block(), 2), X, {"dynamic_axes": [1]}),
    (lambda: layers.Repeat(block(), 3, tolerance=0.01), X, {"dynamic_axes": [1]}),
    (
        lambda: layers.Route([Dense(3), None]),
        Arguments(X, index=np.int32([0, 1, 1, 0])),
        {"dynamic_axes": Arguments([1])},
    ),
    (lambda: layers.StackedExperts(3, 4), X, {"dynamic_axes": [1]}),
    (
        lambda: layers.MixtureOfExperts([Dense(3), Dense(3), Dense(3)], balance_weight=0.1),
        X,
        {"dynamic_axes": [1]},
    ),
    (lambda: layers.Windowed(block(), 4), X, {"dynamic_axes": [1]}),
    (
        lambda: layers.GraphConv(2, "tanh", kernel_regularizer="l2"),
        [randn(5, 3), EDGES, randn(7)],
        {"dynamic_axes": GRAPH_AXES},
    ),
    (
        lambda: layers.GraphAttention(2, 2, dropout=0.2),
        [randn(5, 3), EDGES],
        {"dynamic_axes": GRAPH_AXES[:2]},
    ),
]
