import numpy as np
import pytest

from kerasutils import sparse
from kerasutils.testing import array_equal
from tests.helpers import assert_close, randn, to_numpy

onnx = pytest.importorskip("onnx")


def proto(indices, values, dims):
    tensors = np.float32(values), np.int64(indices)
    return onnx.helper.make_sparse_tensor(
        *(onnx.numpy_helper.from_array(x, "a") for x in tensors), dims
    )


@pytest.mark.parametrize("indices", [[[2, 1], [0, 3], [2, 1]], []])
def test_onnxruntime_computes_with_it(indices):
    runtime, helper = pytest.importorskip("onnxruntime"), onnx.helper
    a, x = sparse.SparseTensor(indices, randn(len(indices)), (3, 4)), randn(4, 2)
    nodes = [
        helper.make_node("Constant", [], ["a"], sparse_value=sparse.to_onnx(a, "a")),
        helper.make_node("MatMul", ["a", "x"], ["y"]),
    ]
    x_info, y_info = (helper.make_tensor_value_info(name, 1, [None, 2]) for name in "xy")
    graph = helper.make_graph(nodes, "product", [x_info], [y_info])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.checker.check_model(model, full_check=True)
    (y,) = runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert_close(y, to_numpy(sparse.to_dense(a)) @ x)


@pytest.mark.parametrize("shape", [(9,), (3, 4), (2, 3, 4), (10**6, 10**6, 10**6)])
def test_both_index_layouts_are_read_at_any_rank(shape):
    a = sparse.random(shape, 5 / np.prod(shape, dtype=float), seed=0)
    linear = np.ravel_multi_index(to_numpy(a.indices).T, shape)
    assert array_equal(sparse.from_onnx(sparse.to_onnx(a, "a")), a)
    assert array_equal(sparse.from_onnx(proto(linear, to_numpy(a.values), shape)), a)


@pytest.mark.parametrize(
    ("indices", "dims", "cause"),
    [
        ([1, 6], [2, 3], "out of range"),
        ([[0, 1], [0, 3]], [2, 3], "out of range"),
        ([4, 1], [2, 3], "sorted"),
        ([[1, 1], [1, 1]], [2, 3], "sorted"),
        ([[0, 0, 0], [0, 0, 1]], [2, 3], "does not match rank"),
        ([0, 1, 2], [2, 3], "NNZ"),
        ([0, 1], [2, 0], "not positive"),
    ],
)
def test_an_invalid_proto_is_refused_with_its_cause(indices, dims, cause):
    with pytest.raises(ValueError, match=cause):
        sparse.from_onnx(proto(indices, [1, 2], dims))


def test_what_onnx_cannot_hold_or_should_not_open_is_refused():
    external = proto([0], [1], [2])
    external.values.data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(ValueError, match="another file"):
        sparse.from_onnx(external)
    with pytest.raises(TypeError, match="SparseTensorProto"):
        sparse.from_onnx(external.values)
    with pytest.raises(ValueError, match="size 0"):
        sparse.to_onnx(sparse.random((0, 2), 1), "a")
