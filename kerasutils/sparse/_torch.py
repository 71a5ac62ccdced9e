"""Sparse products on torch, on its compressed-row kernels. Each one's gradient is the other."""

from typing import Any

import torch

from kerasutils._compat.upstream import ignoring_warnings
from kerasutils.backends import backend
from kerasutils.backends.torch.internals import in_transform
from kerasutils.backends.types import Size, Tensor
from kerasutils.sparse import portable
from kerasutils.sparse.portable import Pattern, RowForm

# torch 2.11 gives the second even when it is told what to do.
_NO_NEWS = "Sparse (CSR tensor support is in beta|invariant checks are implicitly disabled)"


def _csr(pattern: Pattern, form: RowForm, values: Tensor) -> Tensor:
    with ignoring_warnings(_NO_NEWS):
        return torch.sparse_csr_tensor(
            form.offsets, form.columns, values, pattern.shape, check_invariants=False
        )


def _uses_cusparse(x: Tensor) -> bool:
    return x.is_cuda


def _multiply(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    form = pattern.row_form()
    values = values.contiguous() if form.order is None else values.index_select(0, form.order)
    # cuSPARSE promises nothing for repeated entries, which `embedding_bag` adds up.
    if _uses_cusparse(x) and not pattern.has_duplicates():
        return _csr(pattern, form, values) @ x
    return torch.nn.functional.embedding_bag(
        form.columns,
        x.contiguous(),
        form.offsets,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        context.pattern = pattern
        context.save_for_backward(values, x)
        # Detached, `embedding_bag` takes a faster path that prepares no gradient.
        return _multiply(pattern, values.detach(), x.detach())

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple:
        (values, x), pattern = context.saved_tensors, context.pattern
        _, for_values, for_x = context.needs_input_grad
        grad = grad.contiguous()
        return (
            None,
            _Sampled.apply(pattern, grad, x) if for_values else None,
            _Spmm.apply(pattern.transposed(), values, grad) if for_x else None,
        )


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        context.pattern = pattern
        context.save_for_backward(x, y)
        if _uses_cusparse(x) and pattern.has_duplicates():
            return portable.Sparse.sampled(Sparse(), pattern, x, y)
        form = pattern.row_form()
        matrix = _csr(pattern, form, x.new_zeros(len(form.columns)))
        x, y = x.detach().contiguous(), y.detach().contiguous()
        dots = torch.sparse.sampled_addmm(matrix, x, y.T, beta=0, out=matrix).values().detach()
        if form.order is None:
            return dots
        return torch.empty_like(dots).index_copy_(0, form.order.long(), dots)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple:
        (x, y), pattern = context.saved_tensors, context.pattern
        _, for_x, for_y = context.needs_input_grad
        return (
            None,
            _Spmm.apply(pattern, grad, y) if for_x else None,
            _Spmm.apply(pattern.transposed(), grad, x) if for_y else None,
        )


def _goes_native(pattern: Pattern, x: Tensor) -> bool:
    if not pattern.is_known or backend.values.is_symbolic(x) or x.device != pattern.indices.device:
        return False
    if in_transform():
        return False
    # A compressed matrix cannot hold more entries than it has places, as duplicates might ask.
    fits = 0 < len(pattern.indices) <= pattern.shape[0] * pattern.shape[1] and x.numel() > 0
    return fits and x.dtype in (torch.float32, torch.float64) and x.device.type in ("cpu", "cuda")


def _spread(segments: Tensor, x: Tensor) -> Tensor:
    return segments.long()[(..., *[None] * (x.ndim - 1))].expand_as(x)


class Sparse(portable.Sparse):
    # Keras's own forms of these three compute in float32 and do not export to ONNX.

    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return x.new_zeros((count, *x.shape[1:])).scatter_add(0, _spread(segments, x), x)

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        lowest = x.new_full((count, *x.shape[1:]), torch.finfo(x.dtype).min)
        return lowest.scatter_reduce(0, _spread(segments, x), x, "amax")

    def spmm(self, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        if _goes_native(pattern, x):
            return _Spmm.apply(pattern, values, x)
        return super().spmm(pattern, values, x)

    def sampled(self, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        if _goes_native(pattern, x):
            return _Sampled.apply(pattern, x, y)
        return super().sampled(pattern, x, y)

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        arguments = pattern.indices.T.long(), values, pattern.shape
        with ignoring_warnings(_NO_NEWS):
            return torch.sparse_coo_tensor(
                *arguments, is_coalesced=is_canonical, check_invariants=False
            )

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        x = x.to_sparse_coo().coalesce()
        indices, values = x.indices().T, x.values()
        if x.dense_dim():  # Each entry is a block: spell it out.
            inner = torch.ones(values.shape, device=x.device).nonzero()
            indices, values = torch.cat([indices[inner[:, 0]], inner[:, 1:]], 1), values.flatten()
        return indices, values, tuple(x.shape)
