"""Batches of sequences of different lengths, with little padding and in few shapes."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from kerasutils._compat.trainer_internals import Run, before_runs, current_run
from kerasutils._core.arguments import as_int, summarize
from kerasutils._shapes.buckets import Sequences, as_array, bucket_ends, joined, rows_of
from kerasutils.backends import owner_of

__all__ = ["bucket_by_length"]


def bucket_by_length(
    sequences: Any,
    labels: Any = None,
    *,
    batch_size: int,
    max_buckets: int = 8,
    pad_value: Any = 0,
    shuffle: bool = True,
    seed: int | None = None,
    sample_weight: Any = None,
    label_pad_value: Any = 0,
    **kwargs: Any,
) -> "Buckets":
    """Return a `keras.utils.PyDataset` of padded batches, each of sequences of similar length.

    >>> data = ku.bucket_by_length([[1, 2, 3], [4], [5, 6, 7, 8], [9, 10]], batch_size=2)
    >>> sorted(x.shape for (x,) in data)
    [(2, 2), (2, 4)]
    >>> data.restore_order(np.concatenate([x[:, 0] for (x,) in data]))
    array([1, 4, 5, 9], dtype=int32)

    Each example comes once an epoch. `predict` answers in the order of the batches, so pass its
    result to `restore_order`.

    Args:
        sequences: Lists or arrays, whose first axes may differ in length.
        labels: One for each sequence, or a dict or tuple of such. Labels of different lengths are
            taken to be one for each step, and are padded too.
        batch_size: The number of examples in a batch. One batch holds the rest.
        max_buckets: The largest number of shapes, the short batch's included. XLA compiles once for
            each. With 1, all batches have one length, and the short one is a second shape.
        pad_value: The number that follows the end of a sequence.
        shuffle: Whether each epoch of training has other batches, in another order.
        seed: An int that makes the shuffling repeatable.
        sample_weight: Like `labels`. The padding weighs 0.
        label_pad_value: The number that follows the end of a sequence's labels.
        **kwargs: For `PyDataset`. Its `workers` are threads that pad the next batches.
    """
    if not (rows := rows_of(sequences, "sequences")):
        raise ValueError("`sequences` is empty. Pass at least one.")
    if labels is None and sample_weight is not None:
        raise ValueError("`sample_weight` needs `labels`, since Keras finds it after them.")
    inputs = Sequences(rows, "sequences", pad_value)
    columns = [inputs]
    for column, name, pad in (
        (labels, "labels", label_pad_value),
        (sample_weight, "sample_weight", 0),
    ):
        if column is not None:
            columns.append(_read_column(column, name, pad, inputs.lengths))
    # With no seed, `keras.utils.set_random_seed` decides, by way of NumPy.
    seed = np.random.randint(2**31) if seed is None else as_int(seed, "seed", minimum=0)
    sizes = _batch_shapes(
        np.sort(inputs.lengths),
        as_int(batch_size, "batch_size", minimum=1),
        as_int(max_buckets, "max_buckets", minimum=1),
    )
    return Buckets(
        tuple(columns), sizes, np.random.default_rng(seed) if shuffle else None, **kwargs
    )


def _read_column(column: Any, name: str, pad_value: Any, lengths: np.ndarray) -> Any:
    if isinstance(column, dict):
        return {key: _read_column(x, name, pad_value, lengths) for key, x in column.items()}
    is_a_list_of_rows = isinstance(column, list) and len(column) == len(lengths)
    if not is_a_list_of_rows and _holds_outputs(column, len(lengths), name):
        return tuple(_read_column(x, name, pad_value, lengths) for x in column)
    if len(rows := rows_of(column, name)) != len(lengths):
        raise ValueError(f"There are {len(lengths)} sequences, but {len(rows)} `{name}`.")
    arrays = list(map(as_array, rows))
    if len({x.shape for x in arrays}) == 1:
        return joined(rows, [x[None] for x in arrays], name)
    steps = Sequences(rows, name, pad_value)
    if len(odd := np.flatnonzero(steps.lengths != lengths)):
        raise ValueError(
            f"`{name}` must all have one shape, or else one entry for each step. Sequence {odd[0]} "
            f"has {lengths[odd[0]]} steps and {steps.lengths[odd[0]]} of them."
        )
    return steps


def _batch_shapes(lengths: np.ndarray, batch_size: int, max_buckets: int) -> list[tuple[int, int]]:
    """Give the rows and the width of each batch, for sequences in rising order of length."""
    lengths = np.maximum(lengths, 1)  # Many layers refuse a batch with no steps.
    longest, rest = lengths[batch_size - 1 :: batch_size], len(lengths) % batch_size
    # The short batch is a shape of its own, so it takes the longest, which would pad others most.
    shapes = [(rest, int(lengths[-1]))] * bool(rest)
    if max_buckets == 1 or not len(longest):
        return [(batch_size, int(lengths[-1]))] * len(longest) + shapes
    ends = bucket_ends(longest, max_buckets - bool(rest), batch_size)
    widths = np.repeat(longest[ends - 1], np.diff(ends, prepend=0))
    return [(batch_size, int(width)) for width in widths] + shapes


class Buckets(keras.utils.PyDataset):
    """What `bucket_by_length` returns."""

    # Keras's workers keep the batches that they read ahead, and serve them again in the next epoch
    # in place of others. So Keras is told of none, and `__getitem__` reads ahead itself.
    workers = property(lambda self: 1, lambda self, value: None)
    use_multiprocessing = property(lambda self: False, lambda self, value: None)

    def __init__(
        self,
        columns: tuple[Any, ...],
        shapes: list[tuple[int, int]],
        generator: "np.random.Generator | None",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._threads = as_int(kwargs.get("workers", 1), "workers", minimum=0)
        self._columns, self._shapes, self._generator = columns, shapes, generator
        self._batches = self._served = self._first = self._draw()
        self._has_been_predicted = False

    def _draw(self) -> list[tuple[np.ndarray, int]]:
        """Give the examples and the width of each batch of one epoch."""
        lengths, (counts, widths) = self._columns[0].lengths, np.array(self._shapes).T
        if (generator := self._generator) is None:
            rows, order = np.argsort(lengths, kind="stable"), np.arange(len(counts))
        else:
            rows = np.lexsort((generator.random(len(lengths)), lengths))
            places = np.repeat(widths, counts)
            rows = rows[np.lexsort((generator.random(len(lengths)), places))]
            order = generator.permutation(len(counts))
        # On TensorFlow, Keras takes a length on which the first two batches agree to be fixed.
        for other in np.flatnonzero(widths[order] != widths[order[0]])[:1]:
            order[[1, other]] = order[[other, 1]]
        batches = np.split(rows, counts.cumsum()[:-1])
        return [(batches[i], int(widths[i])) for i in order]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        self._served = batches = self._batches
        if self._threads < 2:
            return _padded(self._columns, *batches[index])
        pool, ahead = _readers.get(self) or (ThreadPoolExecutor(self._threads), {})
        wanted = [batches[index], *batches[index + 1 :][: self.max_queue_size]]
        # By the bytes of its rows, since each epoch has other batches.
        keys = [(rows.tobytes(), width) for rows, width in wanted]
        ahead = {
            key: ahead.get(key) or pool.submit(_padded, self._columns, *batch)
            for key, batch in zip(keys, wanted, strict=True)
        }
        own, _readers[self] = ahead.pop(keys[0]), (pool, ahead)
        return own.result()

    def on_epoch_begin(self) -> None:
        if (run := current_run()) is not None and run.method == "predict":
            self._batches, self._has_been_predicted = self._first, True

    def on_epoch_end(self) -> None:
        is_training = (run := current_run()) is None or run.method == "fit"
        if is_training and self._generator is not None:
            self._batches = self._draw()

    def restore_order(self, predictions: Any) -> Any:
        """Put `predictions`, which follow the batches, in the order of the sequences.

        `predict` always reads the batches in one order, and `fit` does not change it. Only a call
        of `on_epoch_end` does, in a loop of your own.

        Args:
            predictions: What `predict` returns: one row for each example, or a list, tuple or dict
                of such outputs. Rows of different lengths may come as a list, or ragged.
        """
        if self._has_been_predicted and self._served is not self._first:
            raise ValueError(
                "The batches have been shuffled and read again since `predict`, so `predictions` "
                "may follow either order. Call `restore_order` right after `predict`."
            )
        places = np.argsort(np.concatenate([rows for rows, _ in self._served]))
        return _reordered(predictions, places)


# Kept apart, so that a dataset can be copied and pickled: its threads, and the batches they pad.
_readers = weakref.WeakKeyDictionary[Buckets, tuple[ThreadPoolExecutor, dict]]()


def _padded(columns: tuple[Any, ...], rows: np.ndarray, width: int) -> tuple[Any, ...]:
    return keras.tree.map_structure(
        lambda x: x.padded(rows, width) if isinstance(x, Sequences) else x[rows], columns
    )


def _train_on_a_copy(run: Run) -> None:
    """Have `fit` shuffle an order of its own, so that earlier predictions can still be put back."""
    if run.method == "fit" and isinstance(run.arguments["x"], Buckets):
        run.arguments["x"] = data = copy.copy(run.arguments["x"])
        if data._generator is not None:  # Keras's own shuffling would defeat the reading ahead.
            run.arguments["shuffle"] = False


before_runs.append(_train_on_a_copy)


def _reordered(outputs: Any, places: np.ndarray) -> Any:
    if isinstance(outputs, dict):
        return {key: _reordered(output, places) for key, output in outputs.items()}
    description = owner_of(outputs).describe(outputs)
    if description is not None and description.ragged:
        outputs = list(map(as_array, outputs))
    elif _holds_outputs(outputs, len(places), "predictions"):
        return type(outputs)(_reordered(output, places) for output in outputs)
    if not (isinstance(outputs, list | tuple) or description):
        raise TypeError(f"`predictions` must be an array. Received: {summarize(outputs)}.")
    is_list = isinstance(outputs, list | tuple)
    if (len(outputs) if is_list else (*outputs.shape, 0)[0]) != len(places):
        raise ValueError(
            f"`predictions` must have one row for each of the {len(places)} sequences. Received: "
            f"{summarize(outputs)}."
        )
    return [outputs[place] for place in places] if is_list else as_array(outputs)[places]


def _holds_outputs(value: Any, count: int, name: str) -> bool:
    """Whether `value` is a list of several outputs of `count` rows each, and so not of rows."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if not all(
        isinstance(x, dict) or tuple(getattr(x, "shape", ()))[:1] == (count,) for x in value
    ):
        return False
    if len(value) == count > 1:
        raise ValueError(
            f"`{name}` may be the rows of {count} sequences, or {count} outputs with a row for "
            "each. Join rows with `np.stack`, and pass outputs in a dict."
        )
    return True
