"""Converting to ONNX with our writers or with a bare converter, and none of the export's checks."""

import keras
import pytest

from kerasutils.backends import backend
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, ExportJob
from kerasutils.export._live import ServedCall
from kerasutils.export._sequences import with_real_loops
from kerasutils.export._stock_ops import with_portable_ops
from kerasutils.export.portable import Export
from tests.export.runtimes import skip_without_runtime
from tests.helpers import BACKEND


def job_for(model, example, path, axes=(0, 1)):
    """A job for a model of one input and one output, which this builds."""
    with keras.StatelessScope():
        model(backend.runtime.to_tensor(example))
    symbols = {axis: f"size{axis}" for axis in axes if axis < example.ndim}
    inputs = [ExportInput("x", example, symbols)]
    return ExportJob(model, path, inputs, lambda xs: xs[0], ["y"], ServedCall(model, []))


def write(job, writer):
    if job.path.suffix == ".onnx":
        skip_without_runtime("onnx")
    with targeting(is_export=True), with_real_loops(job.model), with_portable_ops():
        return writer.write(job)


def convert(model, example, folder, axes=(0, 1)):
    """Write with the first writer that can and that keeps branches. Give the served function."""
    skip_without_runtime("onnx")
    job = job_for(model, example, folder / "model.onnx", axes)
    *others, last = (writer for writer in backend.part(Export).onnx if writer.keeps_branches)
    for writer in others:
        try:
            write(job, writer)
        except Exception:  # As in `export_model`, the next one gets its turn.
            continue
        return serving(job.path)
    write(job, last)
    return serving(job.path)


def serving(path):
    import onnx
    import onnxruntime

    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)

    def serve(x):
        return session.run(None, {session.get_inputs()[0].name: x})[0]

    serve.path = path
    return serve


def operators(path):
    import onnx_ir

    return [node.op_type for node in onnx_ir.load(path).graph.all_nodes()]


def convert_bare(function, example, folder):
    """Call the backend's converter as its own docs say, with the first two axes dynamic."""
    skip_without_runtime("onnx")
    path = folder / "bare.onnx"
    path.write_bytes(_BARE[BACKEND](function, example).SerializeToString())
    return serving(path)


def _with_tf2onnx(function, example):
    import tensorflow as tf

    signature = [tf.TensorSpec([None, None, *example.shape[2:]], example.dtype)]
    traced = tf.function(lambda x: function(x), signature, autograph=False)
    return pytest.importorskip("tf2onnx").convert.from_function(traced, signature, opset=18)[0]


def _with_jax2onnx(function, example):
    import jax

    from kerasutils.export._jax.onnx_writer import side_effects_undone

    shape = (*jax.export.symbolic_shape("batch, length"), *example.shape[2:])
    with side_effects_undone():
        convert = pytest.importorskip("jax2onnx").to_onnx
        return convert(lambda x: function(x), [jax.ShapeDtypeStruct(shape, example.dtype)])


def _with_torch(function, example):
    import torch

    from kerasutils.export._torch.internals import sizes_may_be_1
    from kerasutils.export._torch.programs import Module

    dynamic = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
    with torch.no_grad(), sizes_may_be_1():
        program = torch.export.export(
            Module(function), (torch.tensor(example),), dynamic_shapes=dynamic
        )
        return torch.onnx.export(program, verbose=False).model_proto


_BARE = {"tensorflow": _with_tf2onnx, "jax": _with_jax2onnx, "torch": _with_torch}
