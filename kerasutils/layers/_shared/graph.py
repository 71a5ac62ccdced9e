"""What the graph layers have in common: Dense's options, and flat tensors for a graph."""

from typing import Any, ClassVar

import keras
from keras import activations, constraints, initializers, regularizers

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.trainer_internals import Run, before_runs
from kerasutils._core.arguments import as_int
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Tensor
from kerasutils.sparse import SparseTensor
from kerasutils.utils import shape_list

# Dense's options: the module that reads each, and its default.
_OPTIONS = {
    "activation": (activations, None),
    "kernel_initializer": (initializers, "glorot_uniform"),
    "bias_initializer": (initializers, "zeros"),
    "kernel_regularizer": (regularizers, None),
    "bias_regularizer": (regularizers, None),
    "kernel_constraint": (constraints, None),
    "bias_constraint": (constraints, None),
}


class GraphLayer(keras.Layer):
    # The name and the rank of each input, in order.
    _inputs: ClassVar[dict[str, int]]

    def __init__(self, units: int, use_bias: bool = True, **kwargs: Any) -> None:
        options = {
            name: kind.get(kwargs.pop(name, default)) for name, (kind, default) in _OPTIONS.items()
        }
        super().__init__(**kwargs)
        self.units = as_int(units, "units", minimum=1)
        self.use_bias = use_bias
        for name, value in options.items():
            setattr(self, name, value)

    def _feature_count(self, input_shape: Any) -> int:
        """Check the shapes of the inputs, and give the number of features of a node."""
        is_list = isinstance(input_shape, list | tuple)
        shapes = [s for s in input_shape if isinstance(s, list | tuple)] if is_list else []
        if list(map(len, shapes)) != list(self._inputs.values()) or shapes[1][1] != 2:
            raise ValueError(
                f"`{type(self).__name__}` takes a list `[{', '.join(self._inputs)}]` of one graph, "
                "with no batch axis: features of shape (nodes, features), and for each edge a row "
                f"of indices, of shape (edges, 2). Received shapes: {input_shape}."
            )
        if shapes[0][1] is None:
            raise ValueError(f"The number of features must be known. Received: {shapes[0]}.")
        others = [keras.InputSpec(ndim=rank) for rank in list(self._inputs.values())[1:]]
        self.input_spec = [keras.InputSpec(shape=(None, shapes[0][1])), *others]
        return shapes[0][1]

    def _add_kernel(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        # A copy of an unseeded initializer draws other numbers; the same one would repeat itself.
        initializer = self.kernel_initializer
        if isinstance(initializer, initializers.Initializer):
            initializer = type(initializer).from_config(initializer.get_config())
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )

    def _add_bias(self, size: int) -> keras.Variable | None:
        if not self.use_bias:
            return None
        return self.add_weight(
            name="bias",
            shape=(size,),
            initializer=self.bias_initializer,
            regularizer=self.bias_regularizer,
            constraint=self.bias_constraint,
        )

    def _finish(self, outputs: Tensor) -> Tensor:
        return self.activation(outputs if self.bias is None else keras.ops.add(outputs, self.bias))

    def get_config(self) -> dict[str, Any]:
        options = {
            name: kind.serialize(getattr(self, name)) for name, (kind, _) in _OPTIONS.items()
        }
        return {**super().get_config(), "units": self.units, "use_bias": self.use_bias, **options}


_graph_sizes = Slot[list[tuple[int, int]] | None](None)


def adjacency(features: Tensor, indices: Tensor, values: Tensor) -> SparseTensor:
    nodes = shape_list(features)[0]
    if (sizes := _graph_sizes.get()) is not None:
        sizes.append((nodes, indices.shape[0]))
    return SparseTensor(indices, values, (nodes, nodes))


def _graphs_in(model: keras.Model, x: Any, rows: int) -> list[tuple[int, int]]:
    """Count the nodes and edges of each graph that `model` meets in a batch of `x`."""

    class Call(keras.Operation):  # Keras infers its shapes by tracing every layer's own `call`.
        def call(self, x: Any) -> Any:
            return model(x)

    def spec(array: Any) -> keras.KerasTensor:
        dtype = "int32" if "int" in str(getattr(array, "dtype", "")) else keras.config.floatx()
        return keras.KerasTensor((rows, *array.shape[1:]), dtype)

    with _graph_sizes.holding(sizes := []):
        Call(name="call").compute_output_spec(keras.tree.map_structure(spec, x))
    return sizes


def _refuse_a_batched_graph(run: Run) -> None:
    """Keras would cut or shuffle the rows of nodes and of edges, and not renumber the edges."""
    options, model = run.arguments, run.model
    shapes = [getattr(array, "shape", ()) for array in keras.tree.flatten(options.get("x"))]
    if not shapes or not all(map(len, shapes)):  # A dataset gives each batch as it is.
        return
    rows = min(shapes[0][0], options["batch_size"] or 32)
    is_cut = rows < shapes[0][0] or options.get("validation_split")
    has_graph = any(isinstance(layer, GraphLayer) for layer in flatten_layers(model))
    if not (has_graph and (is_cut or options.get("shuffle"))):
        return
    cause = None
    try:  # It is safe for a graph of the model's own, and for a whole graph in each row.
        few, many = (_graphs_in(model, options["x"], n) for n in (rows, 2 * rows))
        pairs = zip(few[len(few) - len(many) :], many, strict=True)  # Building calls it once more.
        if all(a == b or rows < a[0] == b[0] / 2 for a, b in pairs):
            return
    except Exception as error:
        cause = error
    raise ValueError(
        f"`{run.method}` would {'cut' if is_cut else 'shuffle'} the rows of these arrays, but they "
        f"{'may ' * bool(cause)}hold the nodes or edges of one whole graph. Use `train_on_batch`, "
        "`test_on_batch` or `predict_on_batch`, or pass a generator of whole graphs."
    ) from cause


before_runs.append(_refuse_a_batched_graph)
