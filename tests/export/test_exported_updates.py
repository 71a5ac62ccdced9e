"""Indexed updates in an export, at sizes and indices other than the example's."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import assert_fails
from tests.export.runtimes import onnx_first
from tests.helpers import Fn, assert_close, randn
from tests.indexing.test_at import by_data, oracle, ours


def all_updates(update, library, x):
    rows = library.argmax(x[:3, 0], -1) * 2
    return by_data(update, x, rows[0] // 2, rows)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx"])
def test_every_kind_of_index_is_served(export):
    layer = Fn(lambda x: ops.stack(all_updates(ours, ops, x[0]))[None])
    serve = export(keras.Sequential([keras.Input((None, 3, 2), 1), layer]), randn(1, 4, 3, 2))
    for x in (randn(rows, 3, 2, seed=rows) for rows in (3, 6)):
        assert_close(serve(x[None])[0], np.stack(all_updates(oracle, np, x)))


@onnx_first
def test_an_index_out_of_range_fails(export):
    layer = Fn(lambda x: ku.at(x)[:, ops.cast(x[0, 0] > 50, "int32") * 9].set(7.0))
    serve = export(keras.Sequential([keras.Input((2,)), layer]), randn(3, 2))
    assert serve(np.float32([[1, 2]])).tolist() == [[7, 2]]
    assert_fails(lambda: serve(np.float32([[99, 2]])), "out of")
