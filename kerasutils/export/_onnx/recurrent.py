"""Keras's three stock cells, as ONNX's `RNN`, `GRU` and `LSTM`."""

from typing import Any

from kerasutils.export._onnx.graphs import Builder, Value

# For each of ONNX's gates, its position among Keras's.
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 3, 1, 2]}


def recurrent(op: Builder, x: Value, *others: Value, **options: Any) -> list[Value]:
    """onnxruntime's kernels abort the process on an empty input, so they never get one.

    With no step this fails, as Keras does. An empty batch is given a row of zeros.
    """
    rows = op.Shape(op.Gather(x, 0, axis=1, name="A recurrent layer needs a step."), end=1)
    missing = op.Max(op.Sub(1, rows), 0)

    def filled(tensor: Value) -> Value:
        zeros = op.Expand(0.0, op.Concat(missing, op.Shape(tensor, start=1), axis=0))
        return op.Concat(op.cast(tensor, op.dtype), zeros, axis=0)

    weights, states_and_mask = others[:3], map(filled, others[3:])
    results = _recurrent(op, filled(x), *weights, *states_and_mask, **options)
    return [op.Slice(result, [0], rows, [0]) for result in results]


def _recurrent(
    op: Builder,
    x: Value,
    kernel: Value,
    recurrent_kernel: Value,
    bias: Value,
    *states_and_mask: Value,
    kind: str,
    units: int,
    activations: str,
    resets_after: int,
    backwards: int,
    masked: str,
) -> list[Value]:
    """Give the outputs in the order of the steps, the last of them, and the last states.

    Args:
        x: `(batch, time, features)`. The weights are laid out as in Keras.
        masked: What a masked step gives: "zeros", the "output" before it, the "state" before it,
            or "none" if no mask follows the states.
    """
    first = list(states_and_mask[: 2 if kind == "LSTM" else 1])
    weights = _weights(op, kernel, recurrent_kernel, bias, _GATES[kind], units, resets_after)
    options: dict[str, Any] = {"hidden_size": units, "activations": activations.split()}
    options |= {"linear_before_reset": resets_after} if kind == "GRU" else {}

    def in_order(sequences: Value) -> Value:
        return op.Slice(sequences, [-1], [-(2**62)], [1], [-1]) if backwards else sequences

    def run(x: Value, lengths: Value) -> list[Value]:
        starts = [op.Unsqueeze(state, [0]) for state in first]
        x = op.Transpose(x, perm=[1, 0, 2])
        ys, *last = op.several(1 + len(first), kind, x, *weights, lengths, *starts, **options)
        ys = op.Transpose(op.Squeeze(ys, [1]), perm=[1, 0, 2])
        return [ys, *(op.Squeeze(state, [0]) for state in last)]

    if masked == "none":
        ys, *last = run(in_order(x), None)
        return [ys, last[0], *last]

    # ONNX knows only padding at the end, so each row's live steps are moved to its front.
    is_live = op.cast(in_order(states_and_mask[-1]), "int64")
    length = op.size(x, 1)
    ranks = op.Sub(op.Range(0, length, 1), op.Mul(is_live, length))
    order = op.several(2, "TopK", ranks, op.Reshape(length, [1]), axis=1, largest=0)[1]
    counts = op.ReduceSum(is_live, [1])
    # A row with no live step takes one anyway, since runtimes differ on what none would give.
    lengths = op.cast(op.Max(op.Squeeze(counts, [1]), 1), "int32")
    ys, *last = run(_pick(op, in_order(x), order), lengths)
    last = [op.Where(op.Greater(counts, 0), *pair) for pair in zip(last, first, strict=True)]

    # Each step shows the output of the latest live one, counted from 1. At 0 lies `blank`.
    latest = op.CumSum(is_live, 1)
    latest = op.Mul(latest, is_live) if masked == "zeros" else latest
    blank = first[0] if masked == "state" else op.Expand(0.0, op.Shape(first[0]))
    ys = _pick(op, op.Concat(op.Unsqueeze(blank, [1]), ys, axis=1), latest)
    is_shown = op.Greater(op.Gather(latest, [-1], axis=1), 0)
    return [ys, op.Where(is_shown, last[0], blank), *last]


def _pick(op: Builder, sequences: Value, steps: Value) -> Value:
    return op.GatherND(sequences, op.Unsqueeze(steps, [2]), batch_dims=1)


def _weights(
    op: Builder,
    kernel: Value,
    recurrent_kernel: Value,
    bias: Value,
    gates: list[int],
    units: int,
    has_two_biases: int,
) -> list[Value]:
    """Lay the weights out for ONNX. A runtime does this once, when it loads the file."""

    def reordered(x: Value) -> Value:
        if gates == sorted(gates):
            return x
        return op.Gather(x, [gate * units + i for gate in gates for i in range(units)])

    matrices = [reordered(op.Transpose(x, perm=[1, 0])) for x in (kernel, recurrent_kernel)]
    if not has_two_biases:
        bias = op.Pad(reordered(bias), [0, len(gates) * units])
    return [*(op.Unsqueeze(x, [0]) for x in matrices), op.Reshape(bias, [1, -1])]
