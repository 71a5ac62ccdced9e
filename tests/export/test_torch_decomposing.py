"""Lowering a torch program node by node gives what the program gave, with no write left."""

import warnings

import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, randn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.backends("torch")

from kerasutils.backends.torch.internals import writes_in_place  # noqa: E402
from kerasutils.export._torch import internals  # noqa: E402
from kerasutils.export._torch.onnx_writer import decomposed  # noqa: E402
from kerasutils.export._torch.programs import Module  # noqa: E402


def several_writes(x):
    y = x * 2
    before = y + 1
    y[:, 0] = 5
    y += x
    y[1:, 1:][0] = x[0, :2]
    y[torch.tensor([0]), torch.tensor([2])] = x.sum()
    return before, y.T.reshape(-1)


def write_seen_by_an_earlier_view(x):
    y = x * 2
    row = y[0]
    y += 1
    return row * 1, y


def write_to_a_piece(x):
    y = x * 2
    y.split(1, 1)[0].add_(1)
    return (y,)


def write_whose_view_is_read(x):
    y = x * 2
    return y[0].add_(1) * 1, y


def several_results(x):
    return (*torch.meshgrid(x[0], x[1], indexing="ij"), x.to(torch.int32) | 1)


@pytest.mark.parametrize(
    ("function", "is_in_place"),
    [
        (several_writes, True),
        (several_results, True),
        (write_seen_by_an_earlier_view, False),
        (write_to_a_piece, False),
        (write_whose_view_is_read, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_lowered_program_answers_as_eager_torch(function, is_in_place):
    x = torch.arange(6.0).reshape(2, 3)
    program = torch.export.export(Module(function), (x,))
    table = dict(torch.export.default_decompositions().items())
    lowered = decomposed(program, table)
    assert (lowered is program) == is_in_place
    ops = [node.target for node in lowered.graph.nodes]
    assert not any(writes_in_place(op) or internals.is_always_decomposed(op) for op in ops)
    torch.testing.assert_close(lowered.module()(x), function(x))


@pytest.mark.filterwarnings("ignore")
def test_the_older_converter_prints_no_graph_when_it_fails(tmp_path, capfd):
    pytest.importorskip("onnx")
    with internals.failing_cleanly(), pytest.raises(RuntimeError, match="lgamma"):
        torch.onnx.export(Module(torch.lgamma), (torch.ones(2),), tmp_path / "m", dynamo=False)
    assert "graph(" not in capfd.readouterr().out


def test_the_converter_gives_the_same_graph_quickly_and_is_left_as_it_was():
    pytest.importorskip("onnxscript")

    def converted():
        x = torch.ones(2, 3, dtype=torch.int32)
        program = torch.export.export(Module(lambda x: (x.T * 0.5).reshape(-1) + x[0, 0]), (x,))
        model = torch.onnx.export(program, verbose=False, optimize=False).model
        return [node.op_type for node in model.graph if node.op_type != "Identity"]

    with warnings.catch_warnings(action="ignore"):
        with internals.converting_quickly(torch.export.ExportedProgram.run_decompositions):
            quick = converted()
        assert "Cast" in quick
        assert quick == converted()


def test_an_invalid_graph_of_the_older_converter_does_not_end_the_process(tmp_path):
    pytest.importorskip("onnxscript")
    model = Fn(lambda x: ops.image.affine_transform(x, x[:, 0, 0]))
    with pytest.raises(ValueError, match=r"could not be converted|exported model"):
        ku.export_model(model, tmp_path / "m.onnx", randn(2, 3, 3, 8), format="onnx")


def test_the_older_converter_keeps_a_size_that_torch_export_fixes(tmp_path):
    pytest.importorskip("onnxscript")
    model, x = Fn(lambda x: x + 0 * len(x)), randn(5, 3)
    report = ku.export_model(model, tmp_path / "m.onnx", x[:2], format="onnx")
    assert report.writer == "torch.onnx's tracer"
    assert (ku.load_export(report.path)(x) == x).all()
