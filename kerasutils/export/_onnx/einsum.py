"""`Einsum` as products of matrices.

onnxruntime's own divides by zero on an empty input, and takes the process with it.
"""

import functools
from collections.abc import Sequence

from kerasutils.export._onnx.graphs import Builder, Value
from kerasutils.export._onnx.indexing import nonempty


def einsum(op: Builder, *operands: Value, equation: str) -> Value | None:
    terms, wanted = _subscripts(equation, operands)
    if wanted is None or any(len(set(term)) < len(term) for term in terms):
        return op.again(
            *(nonempty(op, x, "This einsum cannot take an empty tensor.") for x in operands)
        )[0]
    (x, labels), *others = zip(operands, terms, strict=True)
    for number, (y, term) in enumerate(others):
        kept = wanted + "".join(terms[number + 2 :])
        x, labels = _contract(
            op, *_summed(op, x, labels, kept + term), *_summed(op, y, term, kept + labels), kept
        )
    return _transposed(op, *_summed(op, x, labels, wanted), wanted)


def _subscripts(equation: str, operands: Sequence[Value]) -> tuple[list[str], str | None]:
    """Label each axis, with digits for "...". Give None for the output if it is not known."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or ("..." in inputs and any(x.shape is None for x in operands)):
        return [], None
    terms, digits, most = inputs.split(","), "9876543210", 0
    for number, (term, x) in enumerate(zip(terms, operands, strict=True)):
        if "..." in term:
            most = max(most, count := len(x.shape) - len(term) + 3)
            terms[number] = term.replace("...", digits[len(digits) - count :])
    return terms, output.replace("...", digits[len(digits) - most :])


def _summed(op: Builder, x: Value, labels: str, kept: str) -> tuple[Value, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    x = op.ReduceSum(x, axes, keepdims=0) if axes else x
    return x, "".join(label for label in labels if label in kept)


def _transposed(op: Builder, x: Value, labels: str, order: str) -> Value:
    return x if labels == order else op.Transpose(x, perm=list(map(labels.index, order)))


def _contract(
    op: Builder, x: Value, of_x: str, y: Value, of_y: str, kept: str
) -> tuple[Value, str]:
    batch = "".join(label for label in of_x if label in of_y and label in kept)
    inner = "".join(label for label in of_x if label in of_y and label not in kept)
    rows = "".join(label for label in of_x if label not in of_y)
    columns = "".join(label for label in of_y if label not in of_x)

    def sizes(tensor: Value, labels: str, group: str) -> list[Value]:
        return [op.Gather(op.Shape(tensor), [labels.index(label)]) for label in group]

    def matrices(tensor: Value, labels: str, *groups: str) -> Value:
        moved = _transposed(op, tensor, labels, batch + "".join(groups))
        if all(len(group) == 1 for group in groups):
            return moved
        merged = [functools.reduce(op.Mul, sizes(tensor, labels, g) or [[1]]) for g in groups]
        return reshaped(moved, *sizes(tensor, labels, batch), *merged)

    def reshaped(tensor: Value, *shape: Value) -> Value:
        if not shape:
            return op.Squeeze(tensor)
        return op.Reshape(tensor, op.Concat(*shape, axis=0), allowzero=1)

    product = op.MatMul(matrices(x, of_x, rows, inner), matrices(y, of_y, inner, columns))
    if not len(rows) == len(columns) == 1:
        leading = sizes(product, batch, batch)
        product = reshaped(product, *leading, *sizes(x, of_x, rows), *sizes(y, of_y, columns))
    return product, batch + rows + columns
