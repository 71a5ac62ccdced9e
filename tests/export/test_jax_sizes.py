"""What a JAX export learns about its sizes."""

import keras
import numpy as np
import pytest

import kerasutils as ku
from kerasutils.backends.types import ExportInput, ExportJob
from tests.helpers import Fn

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.backends("jax")

from kerasutils.export._jax.size_internals import Questions, listened_scope  # noqa: E402
from kerasutils.export._jax.symbolic_shapes import (  # noqa: E402
    constraints,
    shape_text,
    with_size_facts,
)


@pytest.mark.parametrize(
    ("function", "needed"),
    [
        (lambda x: jax.numpy.zeros(x.shape[0] - 3), "n - 3"),
        (lambda x: x if x.shape[0] >= 3 else -x, "None"),
    ],
)
def test_only_the_condition_of_an_op_is_heard_and_no_comparison_in_python(function, needed):
    scope, questions = listened_scope(["n <= 99"])
    shape = jax.export.symbolic_shape("n", scope=scope)
    with pytest.raises(jax.errors.InconclusiveDimensionOperation):
        jax.eval_shape(function, jax.ShapeDtypeStruct(shape, "float32"))
    assert isinstance(questions, Questions)
    assert str(questions.needed) == needed


def facts_of(function, **options):
    """Give what a writer that only traces `function` has to be told."""

    def write(job):
        scope = jax.export.SymbolicScope(constraints(job))
        shape = jax.export.symbolic_shape(shape_text(job.inputs[0]), scope=scope)
        jax.eval_shape(job.run_flat, jax.ShapeDtypeStruct(shape, "float32"))

    inputs = [ExportInput("x", np.ones(12, "float32"), {0: "n"}, **options)]
    job = ExportJob(None, None, inputs, lambda x: x[0], ["y"], lambda x, _: (function(x), []))
    return with_size_facts(write)(job)


@pytest.mark.parametrize("bounds", [{}, {0: range(2, 99, 2)}])
def test_each_fact_holds_exactly_where_the_ops_are_valid(bounds):
    def function(x):
        return jax.lax.top_k(x, 6)[0], jax.numpy.zeros(20 - x.shape[0])

    facts = facts_of(function, bounds=bounds)
    valid = [n for n in range(2, 30, 2) if all(fact.holds([(n,)]) for fact in facts)]
    assert valid == list(range(6, 21, 2))
    assert {fact.axes for fact in facts} == {((0, 0),)}


def test_a_branch_in_python_is_still_refused():
    with pytest.raises(jax.errors.InconclusiveDimensionOperation):
        facts_of(lambda x: x if x.shape[0] >= 3 else -x)


def test_shape_inference_merges_and_splits_pooled_sizes():
    pool = keras.layers.MaxPooling2D(2)

    def call(x):
        pooled = pool(pool(x))
        return ku.split_dim(ku.merge_dims(pooled, 1, 2), 1, (ku.dim_size(pooled, 1), -1))

    assert Fn(call)(keras.Input((None, None, 3))).shape == (None, None, None, 3)
