"""Sparse products on JAX. On a CPU its compressed-row kernel is far faster than a scatter."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor
from kerasutils.sparse import portable
from kerasutils.sparse.portable import Pattern, RowForm

# With fewer entries than this, the kernel saves less than its set-up costs.
MIN_NATIVE_ENTRIES = 2_000


@jax.tree_util.register_pytree_node_class
class _Matrix:
    """A pattern as arrays, so that it can be an argument of a compiled function."""

    def __init__(
        self, shape: tuple, rows: Tensor, columns: Tensor, forms: tuple[RowForm, RowForm] | None
    ) -> None:
        self.shape, self.rows, self.columns = shape, rows, columns
        self.forms = forms  # Of the matrix and of its transpose; None if the indices are traced.

    @classmethod
    def of(cls, pattern: Pattern) -> "_Matrix":
        forms = (pattern.row_form(), pattern.transposed().row_form()) if pattern.is_known else None
        return cls(pattern.shape, pattern.coordinates(0), pattern.coordinates(1), forms)

    def transposed(self) -> "_Matrix":
        return _Matrix(self.shape[::-1], self.columns, self.rows, self.forms and self.forms[::-1])

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.rows, self.columns, self.forms), self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple, children: tuple) -> "_Matrix":
        return cls(shape, *children)


@jax.custom_vjp
def _spmm(a: _Matrix, values: Tensor, x: Tensor) -> Tensor:
    def compressed(form: RowForm) -> Tensor:
        ordered = values if form.order is None else values[form.order]
        return sparse.BCSR((ordered, form.columns, form.offsets), shape=a.shape) @ x

    def scattered(kernels: "Sparse") -> Tensor:
        terms = backend.ops.take(x, a.columns) * values[:, None]
        return kernels.segment_sum(terms, a.rows, a.shape[0])

    if a.forms is not None:
        return compressed(a.forms[0])
    # Sorting would cost more than the kernel saves, so traced indices must come sorted. The
    # kernel does not check its reads either.
    in_range = (a.rows[0] >= 0) & (a.rows[-1] < a.shape[0])
    in_range &= ((a.columns >= 0) & (a.columns < a.shape[1])).all()
    return jax.lax.cond(
        in_range & (a.rows[1:] >= a.rows[:-1]).all(),
        lambda: compressed(RowForm(None, _offsets(a), a.columns)),
        lambda: scattered(Sparse()),
    )


def _offsets(a: _Matrix) -> Tensor:
    return jnp.zeros(a.shape[0] + 1, a.columns.dtype).at[a.rows + 1].add(1).cumsum()


@jax.custom_vjp
def _sampled(a: _Matrix, x: Tensor, y: Tensor) -> Tensor:
    # In blocks that fit the cache. All at once, XLA would write out both gathered matrices.
    return jax.lax.map(lambda at: (x[at[0]] * y[at[1]]).sum(), (a.rows, a.columns), batch_size=1024)


def _spmm_backward(saved: tuple, grad: Tensor) -> tuple:
    a, values, x = saved
    return None, _sampled(a, grad, x), _spmm(a.transposed(), values, grad)


def _sampled_backward(saved: tuple, grad: Tensor) -> tuple:
    a, x, y = saved
    # One after the other: two calls of the kernel at once fight over the thread pool.
    by_x, x = jax.lax.optimization_barrier((_spmm(a, grad, y), x))
    return None, by_x, _spmm(a.transposed(), grad, x)


def _saving_arguments(function: Any, *arguments: Any) -> tuple:
    return function(*arguments), arguments


_spmm.defvjp(functools.partial(_saving_arguments, _spmm), _spmm_backward)
_sampled.defvjp(functools.partial(_saving_arguments, _sampled), _sampled_backward)
_compiled_spmm, _compiled_sampled = jax.jit(_spmm), jax.jit(_sampled)


def _goes_native(pattern: Pattern, x: Tensor) -> bool:
    sizes = (*pattern.shape, *x.shape, pattern.indices.shape[0])
    if current_target().is_export or in_shape_inference():
        return False
    if not all(isinstance(size, int) and size for size in sizes):
        return False
    is_cpu = jax.default_backend() == "cpu"
    return is_cpu and sizes[-1] >= MIN_NATIVE_ENTRIES and x.dtype in (np.float32, np.float64)


class Sparse(portable.Sparse):
    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return jax.lax.full((count, *x.shape[1:]), 0, x.dtype).at[segments].add(x)

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        lowest = jnp.finfo(x.dtype).min
        return jax.lax.full((count, *x.shape[1:]), lowest, x.dtype).at[segments].max(x)

    def spmm(self, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        if _goes_native(pattern, x):
            return _compiled_spmm(_Matrix.of(pattern), values, x)
        return super().spmm(pattern, values, x)

    def sampled(self, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        if _goes_native(pattern, x):
            return _compiled_sampled(_Matrix.of(pattern), x, y)
        return super().sampled(pattern, x, y)

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        flags = {"indices_sorted": is_canonical, "unique_indices": is_canonical}
        return sparse.BCOO((values, pattern.indices), shape=pattern.shape, **flags)

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        if isinstance(x, sparse.BCSR):
            x = x.to_bcoo()
        if not isinstance(x, sparse.BCOO):
            raise TypeError(f"Of JAX's sparse types, pass BCOO or BCSR, not {type(x).__name__}.")
        if x.n_batch or x.n_dense:
            x = x.update_layout(n_batch=0, n_dense=0)
        # BCOO pads with indices out of range.
        is_real = (x.indices < np.array(x.shape)).all(1)
        if isinstance(is_real, jax.core.Tracer):
            return x.indices * is_real[:, None], jnp.where(is_real, x.data, 0), x.shape
        return x.indices[is_real], x.data[is_real], x.shape
