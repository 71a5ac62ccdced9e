"""What OpenVINO gets wrong in an ONNX graph. If the bare runtime passes, that repair can go."""

import numpy as np
import pytest

from kerasutils.export._onnx import repairs
from kerasutils.export._onnx.graphs import onnx_ir

onnx = pytest.importorskip("onnx")
openvino = pytest.importorskip("openvino")

pytestmark = [
    pytest.mark.slow_on("tensorflow", "jax"),  # No backend takes part.
    pytest.mark.parametrize(
        "is_repaired", [True, pytest.param(False, marks=pytest.mark.xfail(reason="OpenVINO's"))]
    ),
]


def run(is_repaired, kind, *arrays, **options):
    helper, kind_of = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
    inputs = [
        helper.make_tensor_value_info(name, kind_of(x.dtype), [None])
        for name, x in zip("ab", arrays, strict=True)
    ]
    output = helper.make_tensor_value_info("y", kind_of(arrays[0].dtype), [None])
    node = helper.make_node(kind, ["a", "b"], ["y"], **options)
    graph = helper.make_graph([node], "one", inputs, [output])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    if is_repaired:
        repairs.repair_for_openvino(model := onnx_ir().from_proto(model))
        model = onnx_ir().to_proto(model)
    converted = openvino.Core().read_model(model.SerializeToString())
    return openvino.compile_model(converted, "CPU")(list(arrays))[0]


def pairs_of_every_size(count=200_000):
    """Most dividends lie next to a multiple of their divisor, where rounding does harm."""
    rng, most = np.random.default_rng(0), 2**31 - 1
    a, b = np.int64(2 ** rng.uniform(0, 31, (2, count))) * rng.choice([-1, 1], (2, count))
    a = np.where(np.arange(count) % 4, a // b * b + rng.integers(-1, 2, count), a)
    a[:1000] = rng.choice([most, -most, 0], 1000)
    return a.clip(-most, most), b


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("kind", "options", "oracle"),
    [
        ("Div", {}, lambda a, b: (a - np.fmod(a, b)) // b),
        ("Mod", {}, np.mod),
        ("Mod", {"fmod": 1}, np.fmod),
    ],
    ids=["quotient", "floored", "truncated"],
)
def test_integers_are_divided_exactly(is_repaired, kind, options, oracle, dtype):
    a, b = pairs_of_every_size()
    served = run(is_repaired, kind, a.astype(dtype), b.astype(dtype), **options)
    np.testing.assert_array_equal(served, oracle(a, b))


def test_an_index_out_of_range_fails(is_repaired):
    x = np.float32([1, 2, 3])
    assert run(is_repaired, "Gather", x, np.int32([2, -3])).tolist() == [3, 1]
    for index in (3, -4):
        with pytest.raises(RuntimeError):
            run(is_repaired, "Gather", x, np.int32([0, index]))
