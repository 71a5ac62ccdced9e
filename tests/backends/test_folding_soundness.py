"""Random graphs: a folded value is the executed one, and what TensorFlow folds, we fold."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasutils as ku

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.backends("tensorflow")

# Every step maps vectors of three to one, so any may follow any other. `i`, `f` and `b` are the
# integer, float and bool values made so far.
STEPS = [
    lambda i, j, f, g, b, c: i + j,
    lambda i, j, f, g, b, c: i * j,
    lambda i, j, f, g, b, c: i // (tf.abs(j % 5) + 1),
    lambda i, j, f, g, b, c: tf.maximum(i, -j),
    lambda i, j, f, g, b, c: tf.concat([i[1:], j[-1:]], 0),
    lambda i, j, f, g, b, c: tf.gather(i, j % 3),
    lambda i, j, f, g, b, c: tf.stack(tf.unstack(i)[::-1]),
    lambda i, j, f, g, b, c: tf.fill([3], tf.reduce_prod(i[1:])),
    lambda i, j, f, g, b, c: tf.reduce_prod(tf.stack([i, j]), 0),
    lambda i, j, f, g, b, c: tf.reduce_sum(tf.transpose(tf.stack([i, j])), -1),
    lambda i, j, f, g, b, c: tf.cumsum(i),
    lambda i, j, f, g, b, c: tf.fill([3], tf.size(tf.range(i[1] % 4))),
    lambda i, j, f, g, b, c: tf.where(b, i, j),
    lambda i, j, f, g, b, c: tf.where(b[1], f, g),
    lambda i, j, f, g, b, c: tf.cast(i, tf.float32),
    lambda i, j, f, g, b, c: tf.cast(b, tf.int32),
    lambda i, j, f, g, b, c: f * g,
    lambda i, j, f, g, b, c: f - g,
    lambda i, j, f, g, b, c: f / g,
    lambda i, j, f, g, b, c: tf.reduce_prod(tf.stack([f, g]), 0),
    lambda i, j, f, g, b, c: tf.equal(f, g),
    lambda i, j, f, g, b, c: i > j,
    lambda i, j, f, g, b, c: b & c,
    lambda i, j, f, g, b, c: b | ~c,
    lambda i, j, f, g, b, c: tf.fill([3], tf.reduce_all(b)),
    lambda i, j, f, g, b, c: tf.reduce_any(tf.stack([b, c]), 0),
    lambda i, j, f, g, b, c: tf.function(lambda a, b: a * b[1], autograph=False)(i, j),
]
programs = st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 20)] * 2), max_size=12)
floats = st.sampled_from([0.0, -0.0, 1.0, -2.5, 1e-40, np.inf, np.nan])


def three(elements):
    return st.lists(elements, min_size=3, max_size=3)


def tensorflow_folds(tensor):
    from tensorflow.python.framework.smart_cond import smart_constant_value

    return smart_constant_value(tensor) is not None


@settings(max_examples=max(settings().max_examples, 60))
@given(programs, three(st.integers(-3, 3)), three(floats), three(floats), three(st.booleans()))
def test_random_graphs(program, integers, constants, unknowns, flags):
    answers = []

    def graph(x, f, b):
        pools = {
            tf.int32: [tf.shape(x), tf.constant(integers)],
            tf.float32: [f, tf.constant(constants)],
            tf.bool: [b, tf.constant(flags)],
        }
        results = []
        for step, *picks in program:
            result = step(*(pool[~pick % len(pool)] for pool in pools.values() for pick in picks))
            pools[result.dtype].append(result)
            results += [result, result[1]]
        answers[:] = [ku.constant_value(result) for result in results]
        for result, answer in zip(results, answers, strict=True):
            assert answer is not None or not tensorflow_folds(result)
        return results

    specs = tf.TensorSpec([None, 2, 5]), tf.TensorSpec([3]), tf.TensorSpec([3], tf.bool)
    function = tf.function(graph, autograph=False).get_concrete_function(*specs)
    for batch, b in ((0, [True] * 3), (4, [False] * 3)):
        executed = function(tf.zeros((batch, 2, 5)), tf.constant(unknowns), tf.constant(b))
        for answer, value in zip(answers, executed, strict=True):
            if answer is not None:
                np.testing.assert_array_equal(answer, value.numpy())
