"""Exporting Keras's layers over time at any batch size and length.

Keras unrolls them on some backends, and on others writes loops that the converters refuse. So while
a model is traced for an export, they run as one loop of ours, or as ONNX's own operator.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers, ops

from kerasutils._compat.keras_internals import flatten_layers, without_cudnn
from kerasutils._compat.patching import swapped
from kerasutils._control.loop import run_scan
from kerasutils._trace import recording
from kerasutils._trace.effect import abstract_evaluation
from kerasutils.backends import backend, onnx_ops
from kerasutils.backends.portable.loops import zero_slice
from kerasutils.backends.trace import current_target, current_trace, tracing
from kerasutils.backends.types import Tensor
from kerasutils.export.portable import Export

_STOCK_LOOPS = (layers.RNN.inner_loop, layers.GRU.inner_loop, layers.LSTM.inner_loop)
_OPERATORS = {layers.SimpleRNNCell: "RNN", layers.GRUCell: "GRU", layers.LSTMCell: "LSTM"}
_ACTIVATIONS = {
    keras.activations.tanh: "Tanh",
    keras.activations.sigmoid: "Sigmoid",
    keras.activations.relu: "Relu",
}


@contextlib.contextmanager
def with_real_loops(model: keras.Layer) -> Iterator[None]:
    """Make a context for tracing `model`. Calls outside an export are as they always are."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_cudnn(model))  # Or `Bidirectional` goes past its two layers.
        for layer in flatten_layers(model):
            if getattr(type(layer), "inner_loop", None) in _STOCK_LOOPS and not layer.unroll:
                stack.enter_context(_in_exports(layer, "inner_loop", _recur))
            elif type(layer).call is layers.TimeDistributed.call:
                stack.enter_context(_in_exports(layer, "call", _distribute))
        yield


def _in_exports(
    layer: keras.Layer, name: str, replacement: Callable
) -> contextlib.AbstractContextManager:
    """Replace a method of this one layer, for the calls that an export traces."""
    method = getattr(layer, name)

    @functools.wraps(method)
    def either(*args: Any, **kwargs: Any) -> Any:
        if current_target().is_export and backend.loops.has_loops():
            return replacement(layer, *args, **kwargs)
        return method(*args, **kwargs)

    return swapped(layer, name, either)


def _recur(
    layer: layers.RNN, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> tuple[Tensor, Tensor | None, list[Any]]:
    """Give the last output, all of them, and the last states, as `RNN.inner_loop` does."""
    states = list(initial_state) if keras.tree.is_nested(initial_state) else [initial_state]
    if (mask := keras.tree.flatten(mask)[0]) is None:
        masked = "none"
    else:
        mask = ops.cast(mask, "bool")
        mask = mask if len(mask.shape) == 2 else ops.any(mask, tuple(range(2, len(mask.shape))))
        masked = "zeros" if layer.zero_output_for_mask else backend.part(Export).masked_step_repeats
    # OpenVINO's kernels ignore the length of each row, and so give the wrong last state.
    has_operator = onnx_ops.can_record() and (mask is None or current_target().has_run_time_sizes)
    # A cell that is told to train applies its dropout, which the operator lacks.
    if has_operator and not training and _operator_options(layer.cell):
        return _as_operator(layer, sequences, states, mask, masked)
    return _as_loop(layer, sequences, states, mask, masked, training)


def _operator_options(cell: Any) -> dict[str, Any] | None:
    """Describe `cell` to ONNX's operator, if there is one and onnxruntime has a kernel for it."""
    if (kind := _OPERATORS.get(type(cell))) is None or cell.compute_dtype != "float32":
        return None
    functions = [cell.activation] * (2 if kind == "LSTM" else 1)
    functions = functions if kind == "RNN" else [cell.recurrent_activation, *functions]
    if not all(function in _ACTIVATIONS for function in functions):
        return None
    return {
        "kind": kind,
        "units": cell.units,
        "activations": " ".join(_ACTIVATIONS[function] for function in functions),
        "resets_after": kind == "GRU" and bool(cell.reset_after),
    }


def _as_operator(
    layer: layers.RNN, sequences: Tensor, states: list[Tensor], mask: Tensor | None, masked: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    cell, options = layer.cell, _operator_options(layer.cell) or {}
    bias = cell.bias
    if bias is None:
        bias = ops.zeros((2,) * options["resets_after"] + cell.kernel.shape[1:], "float32")
    weights = [ops.convert_to_tensor(x) for x in (cell.kernel, cell.recurrent_kernel, bias)]
    batch, length = sequences.shape[:2]
    step = (batch, cell.units), "float32"
    outputs, last, *states = onnx_ops.record(
        "Recurrent",
        [ops.cast(sequences, "float32"), *weights, *states, *([] if mask is None else [mask])],
        [((batch, length, cell.units), "float32"), *[step] * (1 + len(states))],
        backwards=bool(layer.go_backwards),
        masked=masked,
        **options,
    )
    return last, outputs, states


def _as_loop(
    layer: layers.RNN,
    sequences: Tensor,
    states: list[Any],
    mask: Tensor | None,
    masked: str,
    training: bool,
) -> tuple[Tensor, Tensor, list[Any]]:
    cell = _as_if_outside_loops(layer.cell)
    options = {"training": training} if _takes(layer.cell, "training") else {}
    xs = [_swapped(x) for x in (sequences, mask) if x is not None]
    xs = list(map(backend.ops.flip, xs)) if layer.go_backwards else xs

    def call_cell(x: Tensor, flat: list[Tensor]) -> list[Tensor]:
        output, new = cell(x, keras.tree.pack_sequence_as(states, flat), **options)
        return [output, *keras.tree.flatten(new)]

    def step(before: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        after = call_cell(slices[0], before[1:])
        if mask is not None:
            kept = [_shown_when_masked(masked, before, states), *before[1:]]
            after = [_where_rows(slices[1], *pair) for pair in zip(after, kept, strict=True)]
        return after, after[0] if layer.return_sequences else None

    flat = keras.tree.flatten(states)
    with abstract_evaluation():
        output = recording.record(lambda: call_cell(zero_slice(xs[0]), flat), carried={}).result[0]
    blank = backend.ops.zeros([_sizes(sequences, 0)[0], *_sizes(output, 1)], output)
    (last, *flat), _, stacks = run_scan(step, [blank, *flat], xs, backend.ops.shape(xs[0])[0])
    outputs = _swapped(stacks[0]) if layer.return_sequences else last
    return last, outputs, keras.tree.pack_sequence_as(states, flat)


def _shown_when_masked(masked: str, before: list[Tensor], states: list[Any]) -> Tensor:
    output, *flat = before
    if masked == "state":  # The first state of the top cell.
        nested = keras.tree.pack_sequence_as(states, flat)
        return nested[-1][0] if keras.tree.is_nested(nested[0]) else nested[0]
    return ops.zeros_like(output) if masked == "zeros" else output


def _where_rows(is_live: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return backend.ops.select(is_live[(..., *[None] * (len(new.shape) - 1))], new, old)


def _distribute(
    wrapper: layers.TimeDistributed, inputs: Tensor, training: Any = None, mask: Any = None
) -> Tensor:
    """Call the wrapped layer on each step, as `TimeDistributed.call` does."""
    layer, call = wrapper.layer, _as_if_outside_loops(wrapper.layer.call)
    options = {"training": training} if _takes(layer, "training") else {}
    tensors = [inputs, mask] if mask is not None and _takes(layer, "mask") else [inputs]
    batch, length = backend.ops.shape(inputs)[:2]

    def apply(x: Tensor, *mask: Tensor) -> Tensor:
        return call(x, **options, **({"mask": mask[0]} if mask else {}))

    if training or not all(map(_treats_rows_alone, flatten_layers(layer))):
        xs = list(map(_swapped, tensors))
        return _swapped(run_scan(lambda _, slices: (None, apply(*slices)), None, xs, length)[2][0])
    # All the steps make one batch, which is much faster than a loop.
    y = apply(*(backend.ops.reshape(x, [batch * length, *_sizes(x, 2)]) for x in tensors))
    return backend.ops.reshape(y, [batch, length, *_sizes(y, 1)])


def _treats_rows_alone(layer: keras.Layer) -> bool:
    """Keras's stock layers do in inference. A `Lambda` or a functional model may hold any op."""
    kind = type(layer)
    is_stock = getattr(layers, kind.__name__, None) is kind or kind is keras.Sequential
    return is_stock and kind is not layers.Lambda and not getattr(layer, "stateful", False)


def _sizes(x: Tensor, first_axis: int) -> list[Any]:
    return backend.ops.shape(x)[first_axis:]


def _swapped(x: Tensor) -> Tensor:
    return backend.ops.transpose(x, [1, 0, *range(2, len(x.shape))])


def _takes(layer: Any, argument: str) -> bool:
    return isinstance(layer, keras.Layer) and argument in inspect.signature(layer.call).parameters


def _as_if_outside_loops(function: Callable) -> Callable:
    """Hide our loop from listeners, so that they know a branch in it as the live model's."""
    place = current_trace().place

    def call(*args: Any, **kwargs: Any) -> Any:
        with tracing(place=place):
            return function(*args, **kwargs)

    return call
