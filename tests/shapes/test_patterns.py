"""`rearrange`, `reduce` and `repeat`, with einops as the oracle."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

einops = pytest.importorskip("einops")


FUNCTIONS = ("rearrange", "reduce", "repeat")


@st.composite
def patterns(draw, function):
    """Give a pattern, an array and the other arguments."""
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    sizes = dict(zip("axyz", sizes, strict=False))
    dots = draw(st.none() | st.lists(st.just(2), max_size=2))
    old, new = list(sizes), [*sizes, *["..."] * (dots is not None)]
    options = {}
    if function == "reduce":
        new = [name for name in new if draw(st.booleans())]
        old += ["2"] * draw(st.integers(0, 1))
        options["reduction"] = draw(st.sampled_from(["mean", "sum", "max", "min", "prod"]))
    elif function == "repeat":
        new += ["k", *["2"] * draw(st.integers(0, 2))][: 6 - len(sizes) - len(dots or ())]
        options = {"k": draw(st.integers(1, 3))} if "k" in new else {}

    def side(names):
        groups = [[]]
        for name in draw(st.permutations(names)):
            groups += [[]] * draw(st.integers(0, 1))
            groups[-1] = [*groups[-1], name]
        return groups

    left, right = side(old), side(new)
    shape = [int(np.prod([sizes.get(name, 2) for name in group])) for group in left]
    for group in left:
        options |= {name: sizes[name] for name in group[draw(st.booleans()) :] if name in sizes}
    left, right = (
        " ".join(f"({' '.join(g)})" if len(g) > 1 else "".join(g) or "1" for g in s)
        for s in (left, right)
    )
    return f"{left}{' ...' * (dots is not None)} -> {right}", randn(*shape, *(dots or ())), options


def assert_as_einops(function, x, pattern, options):
    expected = np.asarray(getattr(einops, function)(x, pattern, **options))
    ours = getattr(ku, function)
    # An array takes the general path, and a tensor the one that reuses its steps.
    for each in (x, ops.convert_to_tensor(x)):
        assert_close(ours(each, pattern, **options), expected)
    assert ours(keras.KerasTensor(x.shape), pattern, **options).shape == expected.shape


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("function", FUNCTIONS)
@given(data=st.data())
def test_values_and_static_sizes(function, data):
    pattern, x, options = data.draw(patterns(function))
    assert_as_einops(function, x, pattern, options)


# Patterns from the documentation of einops, for a batch of 6 images of 4 by 8 pixels.
DOCUMENTED = [
    ("rearrange", "b h w c -> h (b w) c", {}),
    ("rearrange", "(b1 b2) h w c -> (b1 h) (b2 w) c", {"b1": 2}),
    ("rearrange", "b (h h2) (w w2) c -> b h w (c h2 w2)", {"h2": 2, "w2": 2}),
    ("rearrange", "b h w c -> b 1 h w () c", {}),
    ("rearrange", "b ... c -> b (...) c", {}),
    ("reduce", "b h w c -> h w c", {"reduction": "mean"}),
    ("reduce", "b (h h2) (w w2) c -> h (b w) c", {"reduction": "max", "h2": 2, "w2": 2}),
    ("reduce", "b (h 2) (w 2) c -> b h w c", {"reduction": "min"}),
    ("reduce", "b h w c -> b () () c", {"reduction": "max"}),
    ("reduce", "(b1 b2) h w c -> (b2 h) (b1 w)", {"reduction": "mean", "b1": 2}),
    ("reduce", "b ... -> b", {"reduction": "sum"}),
    ("reduce", "... ->", {"reduction": "sum"}),
    ("repeat", "b h w c -> b h new_axis w c", {"new_axis": 5}),
    ("repeat", "b h w c -> b h (repeat w) c", {"repeat": 3}),
    ("repeat", "b h w c -> b (2 h) (w 2) c", {}),
    ("repeat", "b ... -> b ... 3", {}),
]


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize(("function", "pattern", "options"), DOCUMENTED)
def test_the_documented_patterns(function, pattern, options):
    assert_as_einops(function, randn(6, 4, 8, 3), pattern, options)


def pyramid(x, library=ku, size=ku.dim_size):
    """Use every kind of step, and sizes that are known only at run time."""
    pooled = library.reduce(x, "b (n 2) c -> b c n", "max")
    wide = library.repeat(pooled, "b c n -> b (n k) (2 c)", k=size(x, 0) + 1)
    return library.rearrange(wide, "b (m n) c -> b n (m c)", n=size(x, 1) // 2)


def numpy_pyramid(x):
    return pyramid(x, einops, lambda x, axis: x.shape[axis])


def test_run_time_sizes_in_a_layer(mode):
    assert_close(mode(Fn(pyramid))(randn(2, 6, 3)), numpy_pyramid(randn(2, 6, 3)))


def test_run_time_sizes_between_layers_after_a_reload(jit, tmp_path):
    inputs = keras.Input((None, 3))
    keras.Model(inputs, pyramid(inputs)).save(tmp_path / "m.keras")
    # Keras takes a string in a config for the name of a custom object, if there is such an object.
    model = keras.saving.load_model(tmp_path / "m.keras", {"max": max, "n": min})
    model.compile(jit_compile=jit)
    for x in (randn(2, 6, 3), randn(1, 2, 3), randn(3, 4, 3)):
        assert_close(model.predict_on_batch(x), numpy_pyramid(x))


def test_a_config_can_name_no_other_reduction():
    inputs = keras.Input((2,))
    config = keras.Model(inputs, ku.reduce(inputs, "a b -> a", "sum")).get_config()
    config["layers"][-1]["config"]["reduction"] = "save"
    with pytest.raises(ValueError, match="must be one of"):
        keras.Model.from_config(config)


@pytest.mark.parametrize(
    ("dtype", "reduction", "result"),
    [
        ("int32", "mean", "float32"),
        ("uint8", "sum", "int32"),
        ("int32", "prod", "int32"),
        ("uint8", "max", "uint8"),
        ("bool", "sum", "int32"),
        ("bool", "min", "bool"),
        ("bool", "any", "bool"),
        ("float32", "all", "bool"),
    ],
)
def test_the_dtype_of_a_reduction(dtype, reduction, result):
    x = np.array([[200, 100, 3], [0, 7, 9], [0, 0, 0]]).astype(dtype)
    assert_close(ku.reduce(x, "a b -> a", reduction), getattr(np, reduction)(x, 1).astype(result))
    assert ku.reduce(keras.KerasTensor((3, 3), dtype), "a b -> a", reduction).dtype == result


@pytest.mark.parametrize("mask", [None, np.ones((1, 4000), bool)])
def test_half_precision_is_summed_in_float32(mask):
    for dtype in ("bfloat16", "float16"):
        mean = ku.reduce(ops.full((1, 4000), 32, dtype), "a b -> a", "mean", mask=mask)
        assert keras.backend.standardize_dtype(mean.dtype) == dtype
        assert_close(ops.cast(mean, "float32"), [32.0])


def patches(x):
    height = ku.shape_list(x)[1]
    tokens = ku.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=2, q=3)
    return ku.rearrange(tokens, "b (h w) ... -> b w h 1 ...", h=height // 2)


def test_in_a_layer_with_unknown_sizes(mode):
    x = randn(2, 4, 9, 3)
    assert Fn(patches)(keras.Input((None, None, 3))).shape == (None, None, None, 1, 18)
    expected = einops.rearrange(x, "b (h p) (w q) c -> b w h 1 (p q c)", p=2, q=3)
    assert_close(mode(Fn(patches))(x), expected)


def test_a_functional_model_reloads_and_refuses_a_size_that_does_not_fit(tmp_path):
    inputs, pattern, x = keras.Input((None, 3)), "b (n w) ... -> (b n) ... w", randn(2, 8, 3)
    keras.Model(inputs, ku.rearrange(inputs, pattern, w=4)).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(model.predict_on_batch(x), einops.rearrange(x, pattern, w=4))
    with pytest.raises(ValueError, match=r"does not fit `\(n w\)` with w=4"):
        model(x[:, :6])


def test_a_list_is_stacked():
    x = list(randn(3, 2))
    for each in (x, tuple(map(ops.convert_to_tensor, x))):
        assert_close(ku.rearrange(each, "n c -> (c n)"), einops.rearrange(x, "n c -> (c n)"))
    assert ku.reduce([keras.Input((2,))] * 3, "n b c -> b n", "sum").shape == (None, 3)


@pytest.mark.parametrize(
    ("pattern", "sizes", "message"),
    [
        ("a b", {}, "one arrow"),
        ("a b -> a", {}, "`b` is on only one side"),
        ("a a -> a", {}, "`a` is named twice"),
        ("a (b c) -> a b c", {}, "all but one of `b`, `c`"),
        ("a (b c) -> a b c", {"b": 4}, r"Axis 1 .* `\(b c\)` with b=4"),
        ("a b -> b a", {"a": 3}, "Axis 0"),
        ("a 1 -> a", {}, "Axis 1"),
        ("a b -> b a", {"c": 3}, "given for `c`"),
        ("a b c -> a b c", {}, "names 3 axes, and the tensor has 2"),
        ("a (b 2) -> a b", {}, "`2` is a number other than 1. Only `reduce` drops"),
        ("a (b 2) -> a b 2", {}, "`2` is a number other than 1"),
        ("a b -> a b c", {"c": 2}, "Only `repeat` adds"),
        ("a (b 0) -> a b", {}, "`0` is no name"),
        ("a ((b)) -> a b", {}, "parentheses"),
        ("a (b -> a b", {}, "parentheses"),
        ("(a ...) -> a ...", {}, "inside parentheses"),
    ],
)
def test_a_bad_pattern_or_size_names_the_axis(pattern, sizes, message):
    with pytest.raises(ValueError, match=message):
        ku.rearrange(randn(2, 6), pattern, **sizes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ku.reduce(x, "a b -> a", "median"), ValueError, "must be one of"),
        (lambda x: ku.reduce(x, "a b -> a", max), TypeError, "must be one of"),
        (lambda x: ku.reduce(x, "a b -> a c", "sum", c=2), ValueError, "Only `repeat` adds"),
        (lambda x: ku.reduce(x, "a (b 4) -> a b", "sum"), ValueError, r"does not fit `\(b 4\)`"),
        (lambda x: ku.repeat(x, "a b -> a"), ValueError, "Only `reduce` drops"),
        (lambda x: ku.repeat(x, "a b -> a b c"), ValueError, "size of the new axis `c`"),
        (lambda x: ku.repeat(x, "a b -> a b ..."), ValueError, "on the left too"),
        (lambda x: ku.repeat(x, "a b -> a b c", c=-1), ValueError, "at least 0"),
        (lambda x: ku.repeat(x, "a b -> a b c", c=2.0), TypeError, "must be an int"),
        (lambda x: ku.repeat(x, "a b -> a b c", c=keras.Input(())), TypeError, "one integer"),
        (lambda x: ku.repeat(x, None), TypeError, "must be a string"),
        (lambda x: ku.rearrange([x, x[0]], "n a b -> a b n"), ValueError, "one rank"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(ops.ones((2, 6)))
