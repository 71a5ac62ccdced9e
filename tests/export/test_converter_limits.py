"""Some of the limits in docs/export-limits.md, and their errors. The sweep has them all."""

import re
from collections.abc import Callable
from typing import NamedTuple

import keras
import pytest
from keras import layers as L
from keras import ops

from tests.export.converting import convert
from tests.helpers import BACKEND, Fn, assert_close, randn, to_numpy, to_tensors


class Limit(NamedTuple):
    backends: set[str]
    function: Callable
    way_around: Callable | None


EDGES = [-1.0, 0.0, 1.0]


def gram(x):
    return ops.eye(3) + ops.einsum("bti,btj->bij", x, x)


LIMITS = {
    "searchsorted": Limit(
        {"tensorflow", "torch"},
        lambda x: ops.reshape(ops.searchsorted(ops.array(EDGES), ops.ravel(x)), ops.shape(x)),
        lambda x: ops.sum(ops.cast(x[..., None] > ops.array(EDGES), "int32"), -1),
    ),
    "inv": Limit({"tensorflow", "jax", "torch"}, lambda x: ops.inv(gram(x)), None),
    "erfinv": Limit({"tensorflow", "torch"}, lambda x: ops.erfinv(ops.tanh(x) / 2), None),
}
NAMES = [name for name, limit in LIMITS.items() if BACKEND in limit.backends]


def assert_converts(function, name, folder):
    model, x = keras.Sequential([L.Identity(), Fn(function, name="culprit")]), randn(3, 5, 3)
    expected = to_numpy(LIMITS[name].function(to_tensors(x)))
    assert_close(convert(model, randn(2, 4, 3), folder)(x), expected, 1e-4)


@pytest.mark.xfail(raises=ValueError, reason="listed in docs/export-limits.md")
@pytest.mark.parametrize("name", NAMES)
def test_a_converter_has_overcome_its_limit(name, tmp_path):
    try:
        assert_converts(LIMITS[name].function, name, tmp_path)
    except ValueError as error:
        text = str(error)
        assert re.search(r"of the layer `culprit` \(Fn, .*helpers.py:\d+\)", text)
        raise


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if LIMITS[name].way_around])
def test_the_way_around_a_limit_works(name, tmp_path):
    assert_converts(LIMITS[name].way_around, name, tmp_path)


@pytest.mark.backends("torch")
@pytest.mark.xfail(raises=TypeError, reason="Keras makes a tuple only of a shape that is an int")
def test_one_dynamic_size_serves_as_a_shape(tmp_path):
    convert(Fn(lambda x: ops.zeros(ops.shape(x)[0])), randn(2, 3), tmp_path, axes=[0])


def maximum_after_a_convolution():
    return keras.Sequential([keras.Input((None, 3)), L.Conv1D(3, 3), L.GlobalMaxPooling1D()])


@pytest.mark.slow
@pytest.mark.backends("jax")
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(None, marks=pytest.mark.xfail(raises=ValueError, reason="it may be empty")),
        {"length": range(3, 99)},
    ],
)
def test_a_maximum_over_a_length_needs_the_shortest_declared(export, sizes):
    model, x = maximum_after_a_convolution(), randn(3, 9, 3)
    serve = export(model, randn(2, 4, 3), dynamic_axes={1: "length"}, sizes=sizes)
    assert_close(serve(x), model(x), 1e-4)
