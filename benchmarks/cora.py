"""Train the graph layers with their papers' recipes: `python -m benchmarks.cora cora.npz`.

The file holds a Planetoid split: `edges` ([E, 2], both directions), a binary CSR matrix in
`feature_indptr`, `feature_indices` and `feature_shape`, `labels`, and `train_index`, `val_index`
and `test_index`.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import ops

from kerasutils import layers, sparse

WEIGHT_DECAY = keras.regularizers.L2(5e-4 / 2)  # The papers' L2 loss is half the sum of squares.


class SparseDropout(keras.Layer):
    """Makes the dense features from their non-zeros, drawing random numbers for those alone."""

    def __init__(self, indices, shape, rate):
        super().__init__()
        self.pattern = sparse.SparseTensor(indices, np.ones(len(indices), "float32"), shape)
        self.dropout = keras.layers.Dropout(rate)

    def call(self, values):
        return sparse.to_dense(sparse.map_values(lambda _: self.dropout(values), self.pattern))

    def compute_output_shape(self, _):
        return self.pattern.shape


def convolution(x, indices, values, classes):
    x = layers.GraphConv(16, "relu", False, kernel_regularizer=WEIGHT_DECAY)([x, indices, values])
    return layers.GraphConv(classes, use_bias=False)(
        [keras.layers.Dropout(0.5)(x), indices, values]
    )


def attention(x, indices, values, classes):
    options = {"dropout": 0.6, "kernel_regularizer": WEIGHT_DECAY}
    x = layers.GraphAttention(8, 8, "elu", **options)([x, indices])
    return layers.GraphAttention(classes, **options)([keras.layers.Dropout(0.6)(x), indices])


# network, input dropout, learning rate, most epochs, patience, the paper's accuracy on Cora
RECIPES = {
    "GraphConv": (convolution, 0.5, 0.01, 200, 10, 81.5),
    "GraphAttention": (attention, 0.6, 0.005, 1000, 100, 83.0),
}


def accuracy(data, name, seed):
    network, rate, learning_rate, epochs, patience, _ = RECIPES[name]
    keras.utils.set_random_seed(seed)
    labels, counts = np.maximum(data["labels"], 0), np.diff(data["feature_indptr"])
    rows = np.repeat(np.arange(len(labels)), counts)
    edges = sparse.SparseTensor(data["edges"], ops.ones(len(data["edges"])), (len(labels),) * 2)
    a = sparse.normalize_adjacency(edges)
    graph = [
        (1 / counts[rows]).astype("float32"),
        *map(ops.convert_to_numpy, (a.indices, a.values)),
    ]

    inputs = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in graph]
    positions = np.stack([rows, data["feature_indices"]], 1)
    features = SparseDropout(positions, data["feature_shape"], rate)(inputs[0])
    model = keras.Model(inputs, network(features, *inputs[1:], int(labels.max()) + 1))
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.Adam(learning_rate), loss)
    train, val = (
        np.isin(np.arange(len(labels)), data[f"{s}_index"]).astype("float32")
        for s in ("train", "val")
    )

    best, best_epoch, best_weights = np.inf, 0, None
    for epoch in range(epochs):
        model.train_on_batch(graph, labels, train)
        validation = float(loss(labels, model.predict_on_batch(graph), val))
        if validation < best:
            best, best_epoch, best_weights = validation, epoch, model.get_weights()
        elif epoch - best_epoch >= patience:
            break
    model.set_weights(best_weights)
    return 100 * np.mean((model.predict_on_batch(graph).argmax(1) == labels)[data["test_index"]])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cora", description=__doc__)
    parser.add_argument("path", type=Path)
    with np.load(parser.parse_args().path) as file:
        data = dict(file)
    for name, (*_, published) in RECIPES.items():
        scores = [accuracy(data, name, seed) for seed in range(5)]
        summary = f"{np.mean(scores):.1f}% (from {min(scores):.1f} to {max(scores):.1f})"
        print(f"{name}: {summary}; published for Cora: {published}%", flush=True)


if __name__ == "__main__":
    main()
