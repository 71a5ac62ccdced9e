"""One small model for each function of `keras.ops` and each stock layer.

The list comes from Keras. An argument gets its value from its name, so a new op joins the sweep
unless it has a new kind of argument, and then `make` raises a KeyError that names it.
"""

import collections
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers as L
from keras import ops

from tests.export.sweep.inputs import Input

FLOATS = Input(("batch", "length", 4))
ROWS = Input(("batch", "length"))
VECTOR = Input(("batch",))
FEATURES = Input(("batch", 4))
IMAGES = Input(("batch", "length", "width", 3))
VOLUMES = Input(("batch", "length", 4, 4, 3))
MATRICES = Input(("batch", 3, 3))
INTS = Input(("batch", "length", 4), "int32")
IDS = Input(("batch", "length"), "int32", below=4)
LABELS = Input(("batch",), "int32", below=4)
BY_RANK = {"1D": FLOATS, "2D": IMAGES, "3D": VOLUMES}


def weights(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


# The value of each required argument, by its name.
ARGUMENTS = {
    **dict.fromkeys(["x", "y", "x1", "x2", "a", "b", "array", "inputs", "output"], FLOATS),
    **dict.fromkeys(["target", "tensor", "variable", "abs_", "angle"], FLOATS),
    **dict.fromkeys(["images", "image1", "image2"], IMAGES),
    **dict.fromkeys(["k", "n", "kth", "repeats", "shift", "block_size", "kernel_size"], 2),
    **dict.fromkeys(["pool_size", "size", "filters", "num_heads", "key_dim", "head_dim"], 2),
    **dict.fromkeys(["units", "output_size", "output_dim", "height", "width", "num_bins"], 3),
    **dict.fromkeys(["factor", "height_factor", "rate", "stddev", "scale", "threshold"], 0.25),
    **dict.fromkeys(["axis", "axes", "axis1", "source", "max_val"], 1),
    **dict.fromkeys(["axis2", "destination", "indices_or_sections"], 2),
    **dict.fromkeys(["num_classes", "input_dim", "sequence_length", "fft_length"], 4),
    **dict.fromkeys(["fill_value", "default_value", "x_min"], -1.0),
    "xs": [FLOATS, FLOATS],
    "volumes": VOLUMES,
    "data": FEATURES,
    "segment_ids": LABELS,
    "sequence_stride": 2,
    "x_max": 1.0,
    "q": 0.3,
    "dtype": "int32",
    "kernel": weights(2, 4, 3),
    "depthwise_kernel": weights(2, 4, 1),
    "pointwise_kernel": weights(1, 4, 3),
    "width_factor": 0.25,
    "activation": "gelu",
}
# Other values for some ops, and optional arguments that matter. An optional `axis` is the length.
OP_ARGUMENTS: dict[str, dict[str, Any]] = {
    "bitwise_and bitwise_or bitwise_xor": {"x": INTS, "y": INTS},
    "bitwise_invert bitwise_not": {"x": INTS},
    "bitwise_left_shift bitwise_right_shift left_shift right_shift": {"x": INTS, "y": 2},
    "gcd lcm": dict.fromkeys(["x1", "x2"], Input(INTS.shape, "int32", below=99)),
    "cholesky cholesky_inverse det eig eigh inv logdet lu_factor matrix_power matrix_rank pinv qr "
    "slogdet svd": {"x": MATRICES},
    "solve solve_triangular": {"a": MATRICES, "b": MATRICES},
    "conv_transpose": {"kernel": weights(2, 3, 4)},
    "average_pool max_pool": {"strides": 2},
    "lstsq": {"a": FEATURES, "b": FEATURES},
    "matmul": {"x1": FLOATS, "x2": Input(("batch", 4, 3))},
    "dot": {"x2": weights(4, 3)},
    "tensordot": {"x2": weights(4, 3), "axes": 1},
    "correlate outer kron isin": {"x1": VECTOR, "x2": VECTOR},
    "diag diagflat histogram vander": {"x": VECTOR},
    "corrcoef cov": {"x": Input((3, "length"))},
    "cross": {"x1": MATRICES, "x2": MATRICES, "axis": None},
    "fft fft2 ifft2 irfft": {"x": (FLOATS, FLOATS)},
    "istft": {"x": (Input(("batch", "length", 3)),) * 2},
    "stft extract_sequences": {"x": ROWS},
    "view_as_complex": {"x": Input(("batch", "length", 2))},
    "view": {"dtype": "int32"},
    "glu unstack split array_split": {"axis": -1},
    "hsplit": {"x": FEATURES},
    "vsplit": {"x": Input((4, "length"))},
    "squeeze": {"x": Input(("batch", 1, 4))},
    "layer_normalization rms_normalization": {"axis": -1},
    "categorical_crossentropy": {"axis": -1, "from_logits": True},
    "binary_crossentropy": {"from_logits": True},
    "sparse_categorical_crossentropy": {"target": IDS, "axis": -1, "from_logits": True},
    "one_hot": {"x": INTS, "axis": -1},
    "multi_hot": {"inputs": IDS, "num_classes": 4, "axis": -1},
    "bincount": {"x": IDS, "minlength": 4},
    "in_top_k": {"targets": LABELS, "predictions": FEATURES},
    "segment_max segment_min segment_prod segment_sum": {"num_segments": 4},
    "take": {"x": Input((4, 3)), "indices": IDS, "axis": 0},
    "take_along_axis": {"indices": Input(("batch", "length", 2), "int32", below=4), "axis": 2},
    "unravel_index": {"indices": LABELS, "shape": (2, 2)},
    "unique": {"x": VECTOR, "axis": None, "size": 3},
    "ldexp": {"x2": Input(FLOATS.shape, "int32", below=9)},
    "digitize": {"bins": np.float32([-1, 0, 1])},
    "searchsorted": {"sorted_sequence": np.float32([-1, 0, 1]), "values": VECTOR},
    "linspace logspace geomspace": {"start": VECTOR, "stop": VECTOR, "num": 3, "axis": 0},
    "batch_normalization": {"mean": weights(4), "variance": weights(4) ** 2, "axis": -1},
    "moments": {"axes": [1]},
    "pad": {"pad_width": [(0, 0), (1, 2), (0, 0)]},
    "tile": {"repeats": (1, 2, 1)},
    "reshape": {"newshape": (-1, 2)},
    "rearrange": {"pattern": "b t f -> t b f"},
    "get_item": {"key": np.s_[:, :, 0]},
    "stack concatenate": {"x": [FLOATS, FLOATS]},
    "dot_product_attention": dict.fromkeys(["query", "key", "value"], Input((*FLOATS.shape, 2))),
    "depth_to_space": {"x": Input(("batch", "length", 2, 4))},
    "space_to_depth": {"x": Input(("batch", 4, 4, 3))},
    "unfold": {"x": Input(("batch", 3, "length", "width"))},
    "fold": {"x": Input(("batch", 4, 4))},
    "image.resize": {"size": (3, 4)},
    "image.affine_transform": {"transform": np.float32([1, 0.1, 0.3, 0.2, 1, -0.4, 0, 0])},
    "image.crop_images": dict.fromkeys(
        ["top_cropping", "left_cropping", "bottom_cropping", "right_cropping"], 1
    ),
    "image.pad_images": dict.fromkeys(
        ["top_padding", "left_padding", "bottom_padding", "right_padding"], 1
    ),
    "image.map_coordinates": {"inputs": ROWS, "coordinates": weights(2, 5) + 1, "order": 1},
    "image.perspective_transform": {
        "start_points": np.float32([[0, 0], [0, 3], [3, 0], [3, 3]]),
        "end_points": np.float32([[0.1, 0.2], [0.3, 3.1], [3.2, 0.1], [2.7, 2.9]]),
    },
    "image.reconstruct_patches": {"patches": Input(("batch", 2, 2, 12)), "size": (2, 2)},
    "image.scale_and_translate": {
        "images": Input((2, "length", "width")),
        "output_shape": (2, 3, 3),
        "scale": np.float32([0.5, 0.5]),
        "translation": np.float32([0, 1]),
        "spatial_dims": (1, 2),
        "method": "linear",
    },
    "image.ssim": {"filter_size": 3},
}
LAYER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "GroupQueryAttention": {"num_query_heads": 2, "num_key_value_heads": 1},
    "EinsumDense": {"equation": "abc,cd->abd", "output_shape": (None, 3)},
    "Lambda": {"function": ops.square},
    "RandomPosterization": {"factor": 4},
    "Dot": {"axes": 2},
    "Permute": {"dims": (2, 1)},
    "Reshape": {"target_shape": (-1, 2)},
    "GroupNormalization": {"groups": 2},
    "Normalization": {"mean": 1.0, "variance": 4.0},
    "CategoryEncoding": {"num_tokens": 4},
    "Discretization": {"bin_boundaries": [-1.0, 0.0, 1.0]},
    "IntegerLookup": {"vocabulary": [3, 1]},
    "ConvLSTM1D ConvLSTM2D ConvLSTM3D": {"padding": "same"},
    "Cropping2D Cropping3D": {"cropping": 1},
    "MelSpectrogram": {"fft_length": 8, "sequence_stride": 2, "num_mel_bins": 2},
    "STFTSpectrogram": {"frame_length": 4, "frame_step": 2},
}
# What a layer is called on, where its name does not tell.
LAYER_INPUTS: dict[str, tuple] = {
    "Add Average Concatenate Dot Maximum Minimum Multiply Subtract Attention AdditiveAttention": (
        [FLOATS, FLOATS],
    ),
    "MultiHeadAttention GroupQueryAttention": (FLOATS, FLOATS),
    "Embedding ReversibleEmbedding CategoryEncoding Hashing IntegerLookup": (IDS,),
    "HashedCrossing": ([LABELS, LABELS],),
    "PReLU RepeatVector": (FEATURES,),
    "MelSpectrogram": (ROWS,),
    "ConvLSTM1D": (Input(("batch", "length", 3, 2)),),
    "ConvLSTM2D": (VOLUMES,),
    "ConvLSTM3D": (Input(("batch", "length", 2, 2, 2, 2)),),
}
LEFT_OUT = {
    "gives no tensor": "convert_to_numpy dtype is_tensor ndim",
    "gives unspecified values": "empty empty_like argpartition",
    "draws random numbers": "image.elastic_transform",
    "leaves torch unusable once its export has failed": "jvp",
    "takes strings": "StringLookup TextVectorization",
    "takes boxes with its images": "MaxNumBoundingBoxes",
    "is a base class": "Layer Wrapper InputLayer",
    "wraps another framework's code": "TFSMLayer FlaxLayer JaxLayer TorchModuleWrapper",
}


class Case(NamedTuple):
    function: Callable  # A layer, or a function of tensors.
    arguments: tuple  # With an `Input` for each tensor.


def on(*arguments):
    return lambda function: lambda: Case(function, arguments)


def layer_on(make, *arguments):
    return lambda: Case(make(), arguments or (FLOATS,))


def length(x):
    return ops.shape(x)[1]


def batch(x):
    return ops.shape(x)[0]


def add(total, x):
    return total + x, total + x


def doubled(x):
    return x * 2


def with_own_gradient(x):
    return x * 2, lambda *args, upstream=None: args[0] if upstream is None else upstream


def ctc_loss(labels, logits):
    ones = ops.ones_like(labels)
    return ops.ctc_loss(labels[:, None] % 3 + 1, logits, ones, ones * length(logits))


def top_quarter_attention(x):
    kept = ops.take_along_axis(x, ops.top_k(x[:, :, 0], length(x) // 4)[1][:, :, None], 1)
    return ops.matmul(ops.softmax(ops.einsum("bqf,bkf->bqk", x, kept)), kept)


on_floats = on(FLOATS)
# Ops that take functions or sizes, and layers that take layers.
WRITTEN_OUT: dict[str, Callable[[], Case]] = {
    "associative_scan": on_floats(lambda x: ops.associative_scan(ops.add, x, axis=2)),
    "cond": on_floats(lambda x: ops.cond(ops.sum(x) > 0, lambda: x * 2, lambda: -x)),
    "switch": on_floats(
        lambda x: ops.switch(ops.cast(ops.sum(x) > 0, "int32"), [doubled, ops.sin], x)
    ),
    "fori_loop": on_floats(lambda x: ops.fori_loop(0, 3, lambda _, y: y + x, x)),
    "while_loop": on_floats(
        lambda x: ops.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y + x), (0, x))[1]
    ),
    "scan": on(FEATURES)(lambda x: ops.scan(add, ops.zeros((4,)), x)[1]),
    "map": on_floats(lambda x: ops.map(doubled, x)),
    "vectorized_map": on_floats(lambda x: ops.vectorized_map(doubled, x)),
    "vectorize": on_floats(lambda x: ops.vectorize(doubled)(x)),
    "custom_gradient": on_floats(lambda x: ops.custom_gradient(with_own_gradient)(x)),
    "grad": on_floats(lambda x: ops.grad(lambda y: ops.sum(y * y))(x)),
    "einsum": on(FLOATS, FLOATS)(lambda x, y: ops.einsum("bqf,bkf->bqk", x, y)),
    "meshgrid": on(VECTOR, VECTOR)(ops.meshgrid),
    "where": on(FLOATS, FLOATS)(lambda x, y: ops.where(x > 0, x, y)),
    "select": on(FLOATS, FLOATS)(lambda x, y: ops.select([x > 1, x < 0], [x, y])),
    "scatter": on(LABELS, FEATURES)(lambda n, x: ops.scatter(n[:, None], x, (4, 4))),
    "scatter_update": on_floats(lambda x: ops.scatter_update(x, [[0, 1, 2]], [5.0])),
    "slice": on_floats(lambda x: ops.slice(x, (0, 0, 1), (batch(x), length(x), 2))),
    "slice_update": on_floats(lambda x: ops.slice_update(x, (0, 0, 1), -x[:, :, :2])),
    "ctc_loss": on(LABELS, FLOATS)(ctc_loss),
    "ctc_decode": on_floats(lambda x: ops.ctc_decode(x, ops.full((batch(x),), length(x), "int32"))),
    "view_as_real": on(Input(("batch", "length", 2)))(
        lambda x: ops.view_as_real(ops.view_as_complex(x))
    ),
    "broadcast_to": on(FEATURES, ROWS)(lambda x, y: ops.broadcast_to(x, (length(y), batch(x), 4))),
    "shape": on_floats(lambda x: x * ops.cast(length(x), "float32")),
    "full": on_floats(lambda x: ops.full((batch(x), length(x)), 2.0)),
    "zeros": on_floats(lambda x: ops.zeros((batch(x), length(x)))),
    "ones": on_floats(lambda x: ops.ones((batch(x), length(x)))),
    "kaiser": on_floats(lambda x: x * ops.kaiser(4, 2.0)),
    **{
        name: on_floats(lambda x, name=name: x * getattr(ops, name)(4))
        for name in ("bartlett", "blackman", "hamming", "hanning")
    },
    **{
        name: on_floats(lambda x, name=name: getattr(ops, name)(length(x)))
        for name in ("arange", "eye", "identity", "tri")
    },
    "Bidirectional": layer_on(lambda: L.Bidirectional(L.LSTM(2, return_sequences=True))),
    "TimeDistributed": layer_on(lambda: L.TimeDistributed(L.Dense(2))),
    "SpectralNormalization": layer_on(lambda: L.SpectralNormalization(L.Dense(2))),
    "Pipeline": layer_on(lambda: L.Pipeline([L.Rescaling(2.0)])),
    "RNN": layer_on(lambda: L.RNN(L.GRUCell(2, activation="softsign"))),
    "StackedRNNCells": layer_on(lambda: L.RNN([L.LSTMCell(2), L.GRUCell(2)])),
    "GRUCell": layer_on(lambda: L.GRUCell(4), FEATURES, [FEATURES]),
    "LSTMCell": layer_on(lambda: L.LSTMCell(4), FEATURES, [FEATURES, FEATURES]),
    "SimpleRNNCell": layer_on(lambda: L.SimpleRNNCell(4), FEATURES, [FEATURES]),
}
# Options that take another path through a converter.
VARIANTS: dict[str, Callable[[], Case]] = {
    **{
        f"{name} of integers": on(*[INTS] * count)(function)
        for name, count, function in [
            ("abs", 1, ops.abs),
            ("sign", 1, ops.sign),
            ("maximum", 2, ops.maximum),
            ("mod", 2, ops.mod),
            ("fmod", 2, lambda x, y: ops.fmod(x, y)),
            ("floor_divide", 2, ops.floor_divide),
            ("power", 1, lambda x: ops.power(x, 2)),
            ("sum", 1, lambda x: ops.sum(x, 1)),
            ("prod", 1, lambda x: ops.prod(x, 2)),
            ("amax", 1, lambda x: ops.max(x, 1)),
            ("argmax", 1, lambda x: ops.argmax(x, 1)),
            ("cumsum", 1, lambda x: ops.cumsum(x, 1)),
            ("cumprod", 1, lambda x: ops.cumprod(x, 1)),
            ("one_hot", 1, lambda x: ops.one_hot(x, 4, dtype="int32")),
        ]
    },
    **{
        f"pad, {mode}": on_floats(lambda x, m=mode: ops.pad(x, [(0, 0), (1, 2), (0, 0)], m))
        for mode in ("reflect", "symmetric")
    },
    **{
        f"image.resize, {how}": on(IMAGES)(lambda x, how=how: ops.image.resize(x, (3, 8), how))
        for how in ("nearest", "bicubic")
    },
    "argmax of classes": on(FEATURES)(lambda x: ops.argmax(x, -1)),
    "the last steps": on_floats(lambda x: x[:, -3:, 1]),
    "rfft of a length": on(ROWS)(ops.rfft),
    "max_pool, same": on(IMAGES)(lambda x: ops.max_pool(x, 3, 2, "same")),
    "average_pool, same": on(IMAGES)(lambda x: ops.average_pool(x, 3, 2, "same")),
    "top quarter attention": on_floats(top_quarter_attention),
    "UpSampling2D, bilinear": layer_on(lambda: L.UpSampling2D(interpolation="bilinear"), IMAGES),
    "Embedding, then a maximum": layer_on(
        lambda: keras.Sequential([L.Embedding(4, 3), L.GlobalMaxPooling1D()]), IDS
    ),
    "LSTM, masked": layer_on(lambda: keras.Sequential([L.Masking(), L.LSTM(2)])),
    "Conv2D, then pooling": layer_on(
        lambda: keras.Sequential([L.Conv2D(2, 2, activation="relu"), L.MaxPooling2D()]), IMAGES
    ),
}


def _entry(table, name, default=None):
    return next((value for names, value in table.items() if name in names.split()), default)


def _arguments_of(function, given):
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    known = collections.ChainMap(given, ARGUMENTS)
    names = {p.name for p in parameters}
    return {p.name: known[p.name] for p in required} | {
        name: value for name, value in given.items() if name in names
    }


def _op_case(name, function):
    arguments = _arguments_of(function, {"axis": 1} | _entry(OP_ARGUMENTS, name, {}))

    def holds_input(value):
        return any(
            isinstance(x, Input) for x in (value if type(value) in (list, tuple) else [value])
        )

    keys = [key for key, value in arguments.items() if holds_input(value)]

    def call(*tensors):
        return function(**arguments | dict(zip(keys, tensors, strict=True)))

    return Case(call, tuple(arguments[key] for key in keys))


def _layer_case(name, kind):
    given = _entry(LAYER_ARGUMENTS, name, {})
    rank = next((x for suffix, x in BY_RANK.items() if suffix in name), None)
    usual = rank or (IMAGES if "image_preprocessing" in kind.__module__ else FLOATS)
    return Case(kind(**_arguments_of(kind, given)), _entry(LAYER_INPUTS, name, (usual,)))


def _public(module, wanted, prefix=""):
    """Give each function or class once, under the first of its names."""
    found = {}
    for name, value in vars(module).items():
        if wanted(value) and not _entry({v: k for k, v in LEFT_OUT.items()}, prefix + name):
            found.setdefault(value, prefix + name)
    return {name: value for value, name in found.items()}


OPS = _public(ops, inspect.isfunction) | _public(ops.image, inspect.isfunction, "image.")
LAYERS = _public(L, lambda x: inspect.isclass(x) and issubclass(x, keras.Layer))
NAMES = [*OPS, *LAYERS, *VARIANTS]


def make(name: str) -> Case:
    if written := (WRITTEN_OUT | VARIANTS).get(name):
        return written()
    return _op_case(name, OPS[name]) if name in OPS else _layer_case(name, LAYERS[name])
