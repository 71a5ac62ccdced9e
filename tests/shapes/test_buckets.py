import copy
import itertools
import threading

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._shapes.buckets import bucket_ends
from tests.helpers import Fn, assert_close, randn

SEQUENCES = [[i + 1] * (1 + i * 7 % 12) for i in range(23)]


def firsts(data):
    return np.concatenate([batch[0][:, 0] for batch in data])


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=60),
    st.integers(1, 9),
    st.integers(1, 5),
    st.booleans(),
)
def test_each_example_comes_once_an_epoch_in_few_shapes(lengths, batch_size, buckets, shuffle):
    sequences = [list(range(i, i + length)) for i, length in enumerate(lengths)]
    options = {"batch_size": batch_size, "max_buckets": buckets, "shuffle": shuffle}
    data = ku.bucket_by_length(sequences, range(len(lengths)), pad_value=-1, **options)
    shapes = set()
    for _ in range(2):
        batches = list(data)
        data.on_epoch_end()
        assert len(batches) == -(-len(lengths) // batch_size)
        shapes |= {x.shape for x, _ in batches}
        for x, labels in batches:
            for row, label in zip(x.tolist(), labels, strict=True):
                assert row == sequences[label] + [-1] * (len(row) - lengths[label])
        labels = np.concatenate([labels for _, labels in batches])
        assert data.restore_order(labels).tolist() == list(range(len(lengths)))
    assert len(shapes) <= max(buckets, 2)
    assert len({width for _, width in shapes}) <= buckets


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9).map(sorted), st.integers(1, 4))
def test_large_batches_get_the_best_buckets_and_small_ones_fewer(longest, count):
    def padded(ends):
        return sum(
            (end - start) * longest[end - 1] for start, end in itertools.pairwise([0, *ends])
        )

    inner = (itertools.combinations(range(1, len(longest)), n) for n in range(count))
    best = min(padded([*cuts, len(longest)]) for cuts in itertools.chain(*inner))
    ends, fewer = (bucket_ends(np.array(longest), count, size) for size in (10**6, 1))
    assert len(fewer) <= len(ends) <= count
    assert fewer[-1] == ends[-1] == len(longest)
    assert padded(ends) == best
    assert padded(fewer) <= best * (1 + 0.05 * (len(ends) - len(fewer)))


def test_a_seed_repeats_the_shuffling_and_each_epoch_has_its_own():
    def epochs(**options):
        data = ku.bucket_by_length(SEQUENCES, batch_size=4, max_buckets=3, **options)
        first = firsts(data).tolist()
        data.on_epoch_end()
        return first, firsts(data).tolist()

    assert epochs(seed=1) == epochs(seed=1) != epochs(seed=2)
    assert len(set(map(tuple, epochs(seed=1)))) == 2
    assert len(set(map(tuple, epochs(shuffle=False)))) == 1


@pytest.mark.parametrize("options", [{"shuffle": False}, {"seed": 0, "workers": 2}])
def test_predictions_go_back_in_order_whatever_reads_the_batches_meanwhile(options):
    ids = keras.Input((None,), dtype="int32")
    x = ku.with_mask(ops.cast(ids, "float32")[..., None], ids > 0)
    outputs = [ku.reduce(x, "b t 1 -> b 1", reduction) for reduction in ("mean", "sum")]
    model = keras.Model(ids, [L.Dense(1, kernel_initializer="ones")(y) for y in outputs])
    model.compile(keras.optimizers.SGD(0.0), ["mse", "mse"])
    labels = np.zeros(len(SEQUENCES), "float32")
    data = ku.bucket_by_length(SEQUENCES, (labels, labels), batch_size=4, max_buckets=3, **options)
    data.on_epoch_end()
    predictions = model.predict(data, verbose=0)
    model.fit(data, validation_data=data, epochs=2, verbose=0)
    model.predict(data, verbose=0)
    firsts(data)
    expected = [np.float32([[f(row)] for row in SEQUENCES]) for f in (np.mean, np.sum)]
    assert_close(data.restore_order(predictions), expected)


def test_features_and_labels_for_each_step():
    frames = [randn(length, 2).astype("float64") for length in (3, 1)]
    labels = {"tags": [[4, 5, 6], [7]], "kind": np.uint8([[1, 0], [0, 1]])}
    weights = {"tags": [[1.0] * 3, [0.5]], "kind": [1.0, 2.0]}
    options = {"sample_weight": weights, "label_pad_value": -1, "shuffle": False}
    data = ku.bucket_by_length(frames, labels, batch_size=2, pad_value=np.inf, **options)
    expected = (
        np.stack([np.pad(frames[1], [(0, 2), (0, 0)], constant_values=np.inf), frames[0]]),
        {"tags": np.int32([[7, -1, -1], [4, 5, 6]]), "kind": labels["kind"][::-1]},
        {"tags": np.float32([[0.5, 0, 0], [1, 1, 1]]), "kind": np.float32([2, 1])},
    )
    assert_close(data[0], expected)
    assert data.restore_order([[7], [4, 5, 6]]) == labels["tags"]
    assert_close(data.restore_order({"y": ops.array([1, 0])}), {"y": np.int32([0, 1])})


@pytest.mark.parametrize(
    ("sequences", "dtype"),
    [
        ([[], [1]], "int32"),
        ([[2**40], [1, 2]], "int64"),
        ([[0.5], [1, 2]], "float32"),
        (np.ones((2, 3), "int64"), "int64"),
        (np.array([[1], [2, 3]], object), "int32"),
        ((ops.ones((n,), "float16") for n in (1, 2)), "float16"),
    ],
)
def test_the_dtype_of_a_batch(sequences, dtype):
    assert ku.bucket_by_length(sequences, batch_size=2)[0][0].dtype == dtype


def test_ragged_tensors_go_in_and_are_put_back(tf):
    data = ku.bucket_by_length(tf.ragged.constant([[1, 2], [3]]), batch_size=1, shuffle=False)
    rows = data.restore_order(tf.ragged.constant([x[0] for (x,) in data]))
    assert [row.tolist() for row in rows] == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sequences": []}, ValueError, "is empty"),
        ({"sequences": [1, 2]}, TypeError, "Each of `sequences`"),
        ({"sequences": [["a"], ["b"]]}, TypeError, "Turn text into ids"),
        ({"sequences": [randn(2, 3), randn(2, 4)]}, ValueError, "one shape"),
        ({"labels": [1]}, ValueError, "2 sequences, but 1 `labels`"),
        ({"labels": [[1, 2], [3]]}, ValueError, "Sequence 0 has 1 steps and 2"),
        ({"sample_weight": [1, 1]}, ValueError, "needs `labels`"),
        ({"batch_size": 0}, ValueError, "`batch_size` must be at least 1"),
        ({"max_buckets": 1.5}, TypeError, "`max_buckets` must be an int"),
        ({"pad_value": 0.5}, ValueError, "int32, which cannot hold"),
        ({"pad_value": "0"}, TypeError, "padded with a number"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ku.bucket_by_length(**{"sequences": [[1], [2, 3]], "batch_size": 2, **arguments})


def test_too_few_predictions_are_refused():
    with pytest.raises(ValueError, match="each of the 23 sequences"):
        ku.bucket_by_length(SEQUENCES, batch_size=4).restore_order(np.ones(20))


def test_an_order_that_cannot_be_told_is_refused():
    data = ku.bucket_by_length(SEQUENCES, batch_size=4, max_buckets=1, seed=0)
    predictions = keras.Sequential([Fn(lambda x: x[:, 0])]).predict(data, verbose=0)
    data.on_epoch_end()
    firsts(data)
    with pytest.raises(ValueError, match="may follow either order"):
        data.restore_order(predictions)


def test_as_many_rows_as_each_has_entries_are_not_taken_for_outputs():
    data = ku.bucket_by_length([[1, 1, 1], [2, 2], [3]], batch_size=3, shuffle=False)
    rows = list(np.eye(3))
    with pytest.raises(ValueError, match=r"rows of 3 sequences, or 3 outputs.*np\.stack"):
        data.restore_order(rows)
    assert_close(data.restore_order(np.stack(rows)), np.eye(3)[::-1])


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"use_multiprocessing": True}])
def test_each_epoch_of_fit_has_every_example_once_and_in_other_batches(options):
    epochs = [[], []]

    class Noting(keras.Sequential):
        def train_step(self, *arguments):
            epoch = epochs[sum(map(len, epochs[0])) >= len(SEQUENCES)]
            epoch.append(tuple(sorted(map(int, arguments[-1][0][:, 0]))))
            return super().train_step(*arguments)

    model = Noting([keras.Input((None,)), Fn(lambda x: ops.max(x, 1, keepdims=True)), L.Dense(1)])
    model.compile("sgd", "mae", run_eagerly=True)
    labels, shapes = np.zeros((23, 1), "float32"), {"batch_size": 4, "max_buckets": 1}
    model.fit(ku.bucket_by_length(SEQUENCES, labels, **shapes, **options), epochs=2, verbose=0)
    assert [sorted(sum(epoch, ())) for epoch in epochs] == [list(range(1, 24))] * 2
    assert set(epochs[0]) != set(epochs[1])


def test_workers_pad_the_same_batches_on_other_threads(monkeypatch):
    from kerasutils._shapes.buckets import Sequences

    options, threads, padded = {"batch_size": 4, "seed": 0}, set(), Sequences.padded
    expected = list(ku.bucket_by_length(SEQUENCES, **options))
    monkeypatch.setattr(
        Sequences, "padded", lambda *a: threads.add(threading.current_thread()) or padded(*a)
    )
    data = ku.bucket_by_length(SEQUENCES, workers=2, **options)
    assert_close(list(data), expected)
    assert_close([data[-1], data[0], copy.deepcopy(data)[1]], [expected[i] for i in (-1, 0, 1)])
    assert threading.current_thread() not in threads
