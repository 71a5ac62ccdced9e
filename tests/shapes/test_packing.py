"""`pack` and `unpack`, with einops as the oracle."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import Fn, assert_close, randn, to_tensors

einops = pytest.importorskip("einops")

shapes_up_to = lambda rank: st.lists(st.integers(0, 3), max_size=rank).map(tuple)  # noqa: E731


@pytest.mark.slow_on("jax")
@given(shapes_up_to(2), st.lists(shapes_up_to(2), min_size=1, max_size=3), shapes_up_to(1))
def test_values_and_static_sizes(before, insides, after):
    before, after = ([size + 1 for size in side] for side in (before, after))
    pattern = " ".join([*"ab"[: len(before)], "*", *"c"[: len(after)]])
    arrays = [randn(*before, *inside, *after, seed=i) for i, inside in enumerate(insides)]
    expected, shapes = einops.pack(arrays, pattern)
    for tensors in (arrays, to_tensors(arrays)):
        packed, found = ku.pack(tensors, pattern)
        assert found == shapes
        assert_close(packed, expected)
        assert_close(ku.unpack(packed, found, pattern), arrays)
    packed, found = ku.pack([keras.KerasTensor(x.shape) for x in arrays], pattern)
    assert (packed.shape, found) == (expected.shape, shapes)
    assert [y.shape for y in ku.unpack(packed, found, pattern)] == [x.shape for x in arrays]


@pytest.mark.parametrize("shapes", [[[2], [-1], []], [(-1, 2), (3,)], np.array([[3], [4]])])
def test_one_size_may_be_left_open(shapes):
    x = randn(2, 7)
    expected = einops.unpack(x, [list(map(int, each)) for each in shapes], "b *")
    for each in (x, ops.convert_to_tensor(x)):
        assert_close(ku.unpack(each, shapes, "b *"), expected)


TOKEN = randn(4, seed=1)


def with_class_token(patches, library=ku, size=ku.dim_size):
    tokens = library.repeat(TOKEN, "d -> batch d", batch=size(patches, 0))
    packed, shapes = library.pack([tokens, patches], "batch * d")
    mixed = packed + library.reduce(packed, "batch n d -> batch 1 d", "mean")
    return library.unpack(mixed, shapes, "batch * d")


def numpy_class_token(x):
    return with_class_token(x, einops, lambda x, axis: x.shape[axis])


def test_a_class_token_in_a_layer(mode):
    x = randn(2, 3, 5, 4)
    assert_close(mode(Fn(with_class_token))(x), numpy_class_token(x))


@pytest.mark.parametrize("wrap", [lambda f: f, Fn], ids=["operations", "layer"])
def test_known_sizes_stay_known(wrap):
    outputs = wrap(with_class_token)(keras.Input((None, 5, 4)))
    assert [y.shape for y in outputs] == [(None, 4), (None, None, 5, 4)]


def test_a_class_token_between_layers_after_a_reload(jit, tmp_path):
    inputs = keras.Input((None, None, 4))
    keras.Model(inputs, with_class_token(inputs)).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    model.compile(jit_compile=jit)
    for x in (randn(2, 3, 5, 4), randn(1, 2, 1, 4), randn(3, 1, 2, 4)):
        assert_close(model.predict_on_batch(x), numpy_class_token(x))


@pytest.mark.parametrize("symbolic", [False, True])
def test_masks_are_packed_and_unpacked(symbolic):
    words = randn(2, 3, 4) * np.float32([[1, 1, 0], [1, 0, 0]])[..., None]
    arrays, real = [randn(2, 4), words, randn(2, 1, 2, 4)], words.any(-1)

    def masks(inputs):
        token, words, image = inputs
        packed, shapes = ku.pack([token, L.Masking()(words), image], "b * d")
        token, words, image = ku.unpack(packed, shapes, "b * d")
        assert get_mask(token) is None
        features, shapes = ku.pack([words, ku.with_mask(words, [[0, 1, 1]]), words * 2], "b t *")
        return list(map(get_mask, [packed, words, image, ku.unpack(features, shapes, "b t *")[2]]))

    inputs = [keras.Input((None,) * (x.ndim - 2) + (4,)) for x in arrays]
    found = (keras.Model(inputs, masks(inputs)) if symbolic else masks)(to_tensors(arrays))
    whole = np.pad(real, [(0, 0), (1, 2)], constant_values=True)
    assert_close(found, [whole, real, np.ones((2, 1, 2), bool), real & [False, True, True]])


def test_dtypes_are_promoted():
    packed, _ = ku.pack([np.int32([1]), np.float32([0.5])], "*")
    assert_close(packed, np.float32([1, 0.5]))


@pytest.mark.parametrize("make", [ops.ones, keras.KerasTensor], ids=["tensor", "symbolic"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ku.pack([x], "a b"), ValueError, r"needs one `\*`"),
        (lambda x: ku.pack([x], "a * a"), ValueError, "named twice"),
        (lambda x: ku.pack([x], "(a b) *"), ValueError, "no name for an axis"),
        (lambda x: ku.pack([x], "a b c *"), ValueError, "names 3 axes"),
        (lambda x: ku.pack([x, np.ones((3, 6))], "a *"), ValueError, r"\(2, 6\), \(3, 6\)"),
        (lambda x: ku.pack([], "a *"), ValueError, "is empty"),
        (lambda x: ku.pack([x], ["a", "*"]), TypeError, "must be a string"),
        (lambda x: ku.unpack(x, [(2,), (3,)], "a *"), ValueError, "of size 6, .* take 5"),
        (lambda x: ku.unpack(x, [(7,), (-1,)], "a *"), ValueError, "of size 6, .* take 7"),
        (lambda x: ku.unpack(x, [(-1,), (-1,)], "a *"), ValueError, "at most one -1"),
        (lambda x: ku.unpack(x, [(-1, 4)], "a *"), ValueError, "Cannot split"),
        (lambda x: ku.unpack(x, [(6,)], "a * b"), ValueError, "has 3 axes"),
        (lambda x: ku.unpack(x, [2, 4], "a *"), TypeError, "list or tuple of ints"),
    ],
)
def test_what_cannot_fit_is_refused(make, call, error, message):
    with pytest.raises(error, match=message):
        call(make((2, 6)))


@pytest.mark.backends("tensorflow")
def test_pieces_that_do_not_fill_an_unknown_size_fail_at_run_time(tf, jit):
    signature = [tf.TensorSpec([2, None])]
    cut = tf.function(lambda x: ku.unpack(x, [(2,), ()], "b *"), signature, jit_compile=jit)
    assert cut(randn(2, 3))[0].shape == (2, 2)
    with pytest.raises(tf.errors.InvalidArgumentError):
        cut(randn(2, 4))
