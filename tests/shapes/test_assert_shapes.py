import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

Q, K = randn(2, 5, 8), randn(2, 7, 8)
_axes = st.lists(st.tuples(st.sampled_from(["a", "b", "_", "2"]), st.integers(1, 2)), max_size=4)


@given(_axes, _axes, st.integers(0, 2))
def test_it_passes_just_when_each_name_has_one_size(first, second, extra):
    sizes = {"2": {2}}
    for word, size in first + second:
        sizes.setdefault(word, set()).add(size)
    sizes.pop("_", None)
    shapes = [
        (np.zeros([n for _, n in first]), " ".join(word for word, _ in first)),
        (
            np.zeros([3] * extra + [n for _, n in second]),
            " ".join(["...", *(w for w, _ in second)]),
        ),
    ]
    if all(len(found) == 1 for found in sizes.values()):
        assert ku.assert_shapes(shapes) == {w: n for w, (n,) in sizes.items() if w != "2"}
    else:
        with pytest.raises(ValueError, match=r"is \d in .*, but \d in"):
            ku.assert_shapes(shapes)


@pytest.mark.parametrize(
    ("shapes", "sizes", "error", "message"),
    [
        ([(Q, "b n d"), (K, "b n d")], {}, ValueError, r"`n` is 5 .*\[2, 5, 8\].* 7 .*\[2, 7, 8\]"),
        ([(Q, "b n d")], {"d": 4}, ValueError, "`d` is 4 in the argument `d`, but 8"),
        ([(Q, "b n")], {}, ValueError, "has 3 axes, but its pattern 'b n' has 2"),
        ([(Q, "a b ... c d")], {}, ValueError, "has at least 4"),
        ([(Q, "... n ...")], {}, ValueError, "only once"),
        ([(Q, "b, n, d")], {}, ValueError, "holds 'b,'"),
        ([(Q, "b n d")], {"width": 8}, ValueError, "`width` is given a size"),
        ([(Q, "b n d")], {"d": 8.0}, TypeError, "`d` must be an int"),
        ([Q], {}, TypeError, "must be a pair"),
        ([("q", "b")], {}, TypeError, "must be a tensor"),
    ],
)
def test_errors_name_the_tensors_and_the_size(shapes, sizes, error, message):
    with pytest.raises(error, match=message):
        ku.assert_shapes(shapes, **sizes)


def same_length(pair):
    ku.assert_shapes([(pair[0], "batch length d"), (pair[1], "batch length d")], d=8)
    return ops.sum(pair[0], 1) + ops.sum(pair[1], 1)


def test_unknown_sizes_fail_at_run_time_though_nothing_uses_them(jit):
    inputs = [keras.Input((None, 8)), keras.Input((None, 8))]
    model = keras.Model(inputs, Fn(same_length)(inputs))
    model.compile(jit_compile=jit)
    for x in (Q, K, Q[:1, :2]):  # After a few, Keras traces with the sizes left open.
        assert_close(model.predict_on_batch([x, x]), 2 * x.sum(1))
    with pytest.raises(Exception, match=r"length.{1,3}(in|is)"):
        model.predict_on_batch([Q, K])


@pytest.mark.backends("tensorflow")
def test_it_is_silent_in_a_branch_that_is_not_taken(tf, jit):
    def call(q, k, go):
        return ku.smart_cond(go, lambda: same_length([q, k]), lambda: q[:, 0])

    spec = tf.TensorSpec((None, None, 8))
    run = tf.function(call, [spec, spec, tf.TensorSpec((), bool)], jit_compile=jit, autograph=False)
    assert_close(run(Q, K, False), Q[:, 0])
    if jit:
        assert np.isnan(run(Q, K, True)).all()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="`length`"):
            run(Q, K, True)


def test_it_takes_keras_tensors_and_gives_their_known_sizes():
    q, k = keras.Input((None, 8)), keras.Input((7, 8))
    sizes = ku.assert_shapes([(q, "batch n d"), (k, "batch n d")])
    assert (sizes["n"], sizes["d"], sizes["batch"].shape) == (7, 8, ())
    with pytest.raises(ValueError, match="`d` is 8"):
        ku.assert_shapes([(q, "batch n d"), (k, "batch d _")])
