"""What a JAX export learns about its sizes."""

import operator

import keras
import numpy as np
import pytest

import kerasutils as ku
from kerasutils.backends.types import ExportInput, ExportJob
from tests.helpers import Fn

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.backends("jax")

from kerasutils.export._jax import symbolic_shapes  # noqa: E402


def constraints_of(function, **options):
    """Give what a writer that only traces `function` has to be told."""

    def write(job):
        scope = jax.export.SymbolicScope(symbolic_shapes.constraints(job))

        jax.eval_shape(job.run_flat, *symbolic_shapes.abstract_inputs(job, scope))

    inputs = [ExportInput("x", np.ones(12, "float32"), {0: "n"}, **options)]
    job = ExportJob(None, None, inputs, lambda x: x[0], ["y"], lambda x, _: (function(x), []))
    return symbolic_shapes.with_inferred_constraints(write)(job)


@pytest.mark.parametrize("bounds", [{}, {0: range(2, 99, 2)}])
def test_each_constraint_holds_exactly_where_the_ops_are_valid(bounds):
    def function(x):
        return jax.lax.top_k(x, 6)[0], jax.numpy.zeros(20 - x.shape[0])

    tests = constraints_of(function, bounds=bounds)
    valid = [n for n in range(2, 30, 2) if all(test.holds([(n,)]) for test in tests)]
    assert valid == list(range(6, 21, 2))
    assert {test.axes for test in tests} == {((0, 0),)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.shape[0] >= 3 else -x,
        lambda x: x if x.shape[0] < 30 else x[: 1 + (x.shape[0] > 40)],
        lambda x: jax.numpy.zeros(x.shape[0] - 3) if x.shape[0] > 2 else x,
    ],
)
def test_a_branch_in_python_is_still_refused(function):
    with pytest.raises(jax.errors.InconclusiveDimensionOperation):
        constraints_of(function)


@pytest.mark.parametrize("relation", [operator.lt, operator.le, operator.gt, operator.ge])
def test_sizes_that_the_model_refuses_in_python_are_ruled_out(relation):
    def function(x):
        if relation(x.shape[0], 20) != relation(12, 20):
            raise ValueError("Not that size.")
        return x

    (test,) = constraints_of(function)
    holds = [n for n in range(1, 30) if test.holds([(n,)])]
    assert holds == [n for n in range(1, 30) if relation(n, 20) == relation(12, 20)]


def test_shape_inference_merges_and_splits_pooled_sizes():
    pool = keras.layers.MaxPooling2D(2)

    def call(x):
        pooled = pool(pool(x))
        return ku.split_dim(ku.merge_dims(pooled, 1, 2), 1, (ku.dim_size(pooled, 1), -1))

    assert Fn(call)(keras.Input((None, None, 3))).shape == (None, None, None, 3)
