"""What the ONNX converters share: their versions, inputs and errors, and the finished file.

A converter copies its graph many times over. So it gets each large weight as an input, and the
values go from the live model straight to the disk, one at a time.
"""

import collections
import contextlib
import importlib.metadata
import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import keras
import numpy as np
from packaging.specifiers import SpecifierSet

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import flatten_layers, stored_value
from kerasutils._compat.upstream import require
from kerasutils.backends.types import ExportJob, Tensor
from kerasutils.export._onnx import repairs
from kerasutils.export._onnx.graphs import (
    Builder,
    Model,
    Value,
    constant,
    dtype_of,
    onnx_ir,
    origin,
    passes,
    rewrite,
)

# We repair what these write by their undocumented parts. pyproject.toml has the same ranges.
SUPPORTED = {"jax2onnx": ">=0.17,<0.21", "tf2onnx": ">=1.17,<1.18"}


def require_converter(name: str) -> ModuleType:
    """Import a converter, or say which versions of it work."""
    converter, wanted = require(name, "onnx"), SUPPORTED[name]
    found = importlib.metadata.version(name)
    if not SpecifierSet(wanted).contains(found, prereleases=True):
        raise ImportError(
            f"kerasutils exports to ONNX with {name}{wanted}, but {name} {found} is installed. "
            f'Upgrade kerasutils, or run `pip install "{name}{wanted}"`.'
        )
    return converter


def unsupported_op(converter: str, op: str, scope: str, model: keras.Layer) -> ValueError:
    """Make the error. `scope` is the op's name scope, such as "model/dense_1/MatMul"."""
    layers = {layer.name: layer for layer in flatten_layers(model)}
    names = scope.split("/")[::-1]
    if converter == "tf2onnx":  # TensorFlow numbers a scope that is opened again, as Keras's are.
        names = [name for part in names for name in (re.sub(r"_\d+$", "", part), part)]
    layer = next((layers[name] for name in names if name in layers), model)
    function = inspect.unwrap(layer.function if type(layer) is keras.layers.Lambda else layer.call)
    place = ""
    if hasattr(function, "__code__") and not is_library(function.__module__):
        place = f", {function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    return ValueError(
        f"{converter} cannot convert the op `{op}` of the layer `{layer.name}` "
        f"({type(layer).__name__}{place}). Write it with other ops, or export to another format "
        "or from another backend."
    )


@contextlib.contextmanager
def naming_the_op(
    converter: str, job: ExportJob, kind: type, describe: Callable[[list], tuple[str, str]]
) -> Iterator[None]:
    """Say which op a converter failed on, from the nodes of a `kind` in the error's traceback.

    `describe` takes those, outermost first, and gives the op and its name scope.
    """
    try:
        yield
    except Exception as error:  # The converters share no narrower class of error.
        nodes: list[Any] = []
        cause: BaseException | None = error
        while cause is not None:
            for frame, _ in traceback.walk_tb(cause.__traceback__):
                nodes += [x for x in frame.f_locals.values() if isinstance(x, kind)][:1]
            cause = cause.__cause__
        if not nodes:
            raise
        raise unsupported_op(converter, *describe(nodes), job.model) from error


LARGE_WEIGHT = 2**16  # In bytes. Smaller ones stay constants, which a converter can fold.
LARGEST_FILE = 2**31 - 2**20  # Protobuf cannot read a message of 2 GiB.
_CHUNK = 2**24  # About this many bytes of a weight are written at a time.
_ALIGNMENT = 2**16  # At such offsets a runtime can map external data into memory, on any system.


class Weight(NamedTuple):
    name: str
    variable: keras.Variable

    @property
    def value(self) -> Tensor:
        return stored_value(self.variable)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(keras.backend.standardize_dtype(self.value.dtype))

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.variable.shape) * self.dtype.itemsize

    def write_to(self, file: BinaryIO) -> None:
        rows = self.value
        step = max(rows.shape[0] * _CHUNK // self.size, 1)
        for start in range(0, rows.shape[0], step):  # A framework may copy what it converts, twice.
            array = np.ascontiguousarray(keras.ops.convert_to_numpy(rows[start : start + step]))
            file.write(array.reshape(-1).view("uint8").data)


class Conversion:
    """A job as a converter sees it: a function of the job's inputs, and then of large weights."""

    def __init__(self, job: ExportJob, keeps_weights_out: bool = True) -> None:
        self.job = job
        numbered = enumerate(x for x in job.model.weights if x.dtype != "string")
        weights = [Weight(f"weight_{number}/{x.path}", x) for number, x in numbered]
        self.weights = [x for x in weights if keeps_weights_out and x.size >= LARGE_WEIGHT]
        self.input_names = [x.name for x in job.inputs] + [x.name for x in self.weights]

    def run(self, *tensors: Tensor) -> list[Tensor]:
        count, variables = len(self.job.inputs), [weight.variable for weight in self.weights]
        values = list(zip(variables, tensors[count:], strict=True))
        return self.job._replace(values=values).run_flat(*tensors[:count])


def _write(model: Any, weights: list[Weight], path: Path) -> None:
    """Write `model` with `weights` as initializers: in one file, or past 2 GB with a second."""
    onnx = require("onnx", "onnx")
    tensors = [
        onnx.TensorProto(
            name=weight.name,
            dims=weight.variable.shape,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(weight.dtype),
        )
        for weight in weights
    ]
    if model.ByteSize() + sum(weight.size for weight in weights) <= LARGEST_FILE:
        _write_whole(model, tensors, weights, path)
        return
    with path.with_name(name := f"{path.name}.data").open("wb") as file:
        for tensor, weight in zip(tensors, weights, strict=True):
            offset = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
            weight.write_to(file)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": name, "offset": offset, "length": weight.size}.items():
                tensor.external_data.add(key=key, value=str(value))
    model.graph.initializer.extend(tensors)
    path.write_bytes(model.SerializeToString())


def _write_whole(model: Any, tensors: list[Any], weights: list[Weight], path: Path) -> None:
    """Protobuf would hold three copies of the weights. Its fields may simply follow each other."""
    graph, heads = model.graph.SerializeToString(), []
    for tensor, weight in zip(tensors, weights, strict=True):
        head = tensor.SerializeToString() + _field_head(tensor, "raw_data", weight.size)
        heads.append(_field_head(model.graph, "initializer", len(head) + weight.size) + head)
    size = len(graph) + sum(map(len, heads)) + sum(weight.size for weight in weights)
    model.ClearField("graph")
    with path.open("wb") as file:
        file.write(model.SerializeToString() + _field_head(model, "graph", size) + graph)
        for head, weight in zip(heads, weights, strict=True):
            file.write(head)
            weight.write_to(file)


def _field_head(message: Any, name: str, size: int) -> bytes:
    """Give what comes before the `size` bytes of a field: its tag and its length, as varints."""
    encoded = bytearray()
    for number in (message.DESCRIPTOR.fields_by_name[name].number << 3 | 2, size):
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def save(model: Model, conversion: Conversion) -> None:
    """Finish a converter's model, which is used up, and write it if ONNX's checker passes it."""
    onnx, count = require("onnx", "onnx"), len(conversion.job.inputs)
    repairs.repair(model, set(model.graph.inputs[count:]))
    shared = _share_constants(model.graph)
    _transpose_in_products(model, model.graph.inputs[count:])
    _hoist_from_weights(model.graph, {*model.graph.inputs[count:], *shared})
    passes().RemoveUnusedNodesPass()(model)
    _name_ports(model.graph, conversion)
    for port, x in zip(model.graph.inputs, conversion.job.inputs, strict=False):
        if x.nonempty:
            _refuse_empty(model.graph, port, x.nonempty)
    passes().NameFixPass()(model)
    passes().ClearMetadataAndDocStringPass()(model)  # They hold the paths of the source files.
    ports = zip(conversion.weights, model.graph.inputs[count:], strict=True)
    used = [weight for weight, port in ports if port.uses()]
    proto = onnx_ir().to_proto(model)
    # A converter may write an IR version that is older than its own opset.
    oldest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, oldest)
    # The weights are still inputs, of the same types, so the checker makes no copy of them.
    # It also asks for the rank of each output, which may be known only at run time.
    unranked = [
        y.type.tensor_type for y in proto.graph.output if not y.type.tensor_type.HasField("shape")
    ]
    for each in unranked:
        each.shape.SetInParent()
    onnx.checker.check_model(proto, full_check=not unranked)
    for each in unranked:
        each.ClearField("shape")
    del proto.graph.input[count:]
    _write(proto, used, conversion.job.path)


def _share_constants(graph: Any) -> list[Value]:
    """Keep one of each constant, and give the weights among those that came more than once.

    A converter copies a weight into every loop and branch that reads it. And a runtime merges two
    computations of a size only if they start from the very same constants.
    """
    values = [x for each in (graph, *graph.subgraphs()) for x in each.initializers.values()]
    values += [node.outputs[0] for node in graph.all_nodes() if node.op_type == "Constant"]
    copies = collections.defaultdict(list)
    for x in values:
        if not x.is_graph_output() and (array := constant(x)) is not None and array.dtype != object:
            # A scalar or an integer may be an op's setting, which a runtime looks for beside it.
            home = None if array.dtype.kind == "f" and array.size > 8 else x.graph
            copies[home, array.dtype, array.shape, array.tobytes()].append(x)
    shared: list[Value] = []
    for (home, *_), (kept, *others) in copies.items():
        if others and home is None:
            tensor, others = onnx_ir().tensor(constant(kept)), [kept, *others]
            name = f"shared_{len(shared)}"
            shared.append(
                kept := onnx_ir().val(name, tensor.dtype, tensor.shape, const_value=tensor)
            )
            graph.register_initializer(kept)
        for x in others:
            x.replace_all_uses_with(kept)
            if x.is_initializer():
                del x.graph.initializers[x.name]
    return shared


def _transpose_in_products(model: Model, weights: Sequence[Value]) -> None:
    """Have `x @ w.T` read the weight as it is, as tied embeddings do. A runtime would copy it."""

    def product(op: Builder, x: Value, y: Value) -> Value | None:
        source = origin(y).producer()
        if not (source and source.op_type == "Transpose" and origin(source.inputs[0]) in weights):
            return None
        weight, order = origin(source.inputs[0]), source.attributes.get_ints("perm", (1, 0))
        if dtype_of(weight) != "float32" or len(weight.shape) != 2 or tuple(order) != (1, 0):
            return None
        shape = op.Concat(op.Shape(x, end=-1), [weight.shape[0]], axis=0)
        return op.Reshape(op.Gemm(op.Flatten(x, axis=-1), weight, transB=1), shape, allowzero=1)

    rewrite(model, {"MatMul": product})


def _hoist_from_weights(graph: Any, weights: set[Value]) -> None:
    """Transpose or cast each weight once, before anything else, and never in a loop."""
    done: dict[tuple, Value] = {}
    for node in (nodes := list(graph.all_nodes())):
        if node.op_type in ("Transpose", "Cast") and origin(node.inputs[0]) in weights:
            x, (y,) = origin(node.inputs[0]), node.outputs
            if y.is_graph_output():
                continue
            if (key := (x, node.op_type, *map(str, node.attributes.values()))) not in done:
                done[key] = onnx_ir().Value(name=y.name, type=y.type, shape=y.shape)
                hoisted = onnx_ir().node(node.op_type, [x], node.attributes, outputs=[done[key]])
                graph.insert_before(nodes[0], hoisted)
                weights.add(done[key])
            y.replace_all_uses_with(done[key])


def _name_ports(graph: Any, conversion: Conversion) -> None:
    """Give the inputs and outputs the job's names, and the inputs its dtypes."""
    ir, job = onnx_ir(), conversion.job
    for position, (y, name) in enumerate(zip(list(graph.outputs), job.output_names, strict=True)):
        graph.outputs[position] = port = ir.Value(name=name, type=y.type, shape=y.shape)
        graph.append(ir.node("Identity", [y], outputs=[port]))
    dtypes = [*(x.example.dtype for x in job.inputs), *(x.dtype for x in conversion.weights)]
    for x, name, dtype in zip(graph.inputs, conversion.input_names, dtypes, strict=True):
        x.name, given = name, ir.DataType.from_numpy(dtype)
        if given != x.dtype:  # JAX narrows 64-bit inputs, so the file converts what it is given.
            narrow = ir.Value(name=f"{name}/narrow")
            x.replace_all_uses_with(narrow)
            graph.insert_before(graph[0], ir.node("Cast", [x], {"to": x.dtype}, outputs=[narrow]))
            x.type = ir.TensorType(given)


def _refuse_empty(graph: Any, port: Any, axes: tuple[int, ...]) -> None:
    """Reshape an input to at least 1 on `axes`. That copies nothing, and fails if one is empty."""
    ir, name = onnx_ir(), f"{port.name}/must_not_be_empty"
    checked = ir.Value(name=name, type=port.type, shape=port.shape)
    port.replace_all_uses_with(checked)
    least = np.array([axis in axes for axis in range(len(port.shape))], "int64")
    own, limit = ir.node("Shape", [port]), ir.node("Constant", [], {"value": ir.tensor(least)})
    shape = ir.node("Max", [*own.outputs, *limit.outputs])
    reshape = ir.node("Reshape", [port, *shape.outputs], outputs=[checked], name=name)
    graph.insert_before(graph[0], [own, limit, shape, reshape])
