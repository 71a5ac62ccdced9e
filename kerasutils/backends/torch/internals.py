"""Every use of torch's private API. tests/compat/test_private_apis.py fails if one moves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kerasutils._compat.upstream import private_name


def _private(name: str) -> Any:
    return private_name(f"torch{name}", ">=2.11,<2.17")


# The one sign of a recording that belongs to its thread.
_TracingContext = _private("._guards:TracingContext")

# There is no public test for the stand-in tensors of `torch.export`.
is_fake = _private("._subclasses.fake_tensor:is_fake")

# What `torch.jit.is_tracing` calls, at a quarter of its cost. Every eager conditional pays it.
is_tracing = _private(":_C._is_tracing")

# Nothing public tells of `vmap`'s tensors, or that one of `torch.func`'s transforms is running.
_is_batched = _private(":_C._functorch.is_batchedtensor")
_is_tracked = _private(":_C._functorch.is_gradtrackingtensor")
_unwrapped = _private(":_C._functorch.get_unwrapped")
# As `is_grads_batched` and `hessian(vectorize=True)` make them, outside of `torch.func`.
is_batched_gradient = _private(":_C._functorch.is_legacy_batchedtensor")
in_transform = _private(":_C._are_functorch_transforms_active")
outside_transforms = _private(":_C._DisableFuncTorch")

# The only assertion on a tensor that an exported program keeps, with its message.
assert_true = _private(":_assert_async")

# The op with which `torch.export` checks the dtype and device of what a cast is given.
metadata_check = _private(":ops.aten._assert_tensor_metadata.default")

# Nothing public tells that a checkpoint is open, or that a backward pass is running.
_saved_tensor_hooks = _private(":_C._autograd._top_saved_tensors_default_hooks")
backward_pass = _private(":_C._current_graph_task_id")


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as a checkpoint, handles the tensors that autograd saves now."""
    return _saved_tensor_hooks(False) is not None


def in_backward() -> bool:
    return backward_pass() != -1


def is_exporting() -> bool:
    """Whether this thread is in `torch.export`. torch's own answer is the same for all threads."""
    if not (torch.compiler.is_exporting() and _is_recorded_here()):
        return False
    return getattr(torch.compiler, "_is_exporting_flag", True)  # 2.11 says so in any compilation.


def is_compiling() -> bool:
    """Likewise, for `torch.export` or `torch.compile`."""
    return torch.compiler.is_compiling() and _is_recorded_here()


def _is_recorded_here() -> bool:
    return torch.compiler.is_dynamo_compiling() or _TracingContext.try_get() is not None


def is_batched(x: torch.Tensor) -> bool:
    """Whether `x` differs between the examples of a `vmap`, which may lie around a `grad`."""
    return _is_batched(x) or (in_transform() and _is_tracked(x) and is_batched(_unwrapped(x)))


def unbatched(x: torch.Tensor) -> torch.Tensor:
    """Give the plain tensor behind those of `torch.func`, which holds every example of a `vmap`."""
    while _is_batched(x) or (in_transform() and _is_tracked(x)):
        x = _unwrapped(x)
    return x


def write_count(x: torch.Tensor) -> int:
    """Count the in-place ops on `x` and its views."""
    return x._version


def creation_order(node: Any) -> int:
    """Give a number that is higher for each later node of autograd's graph."""
    return node._sequence_nr()


@contextlib.contextmanager
def without_hooks(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Keep a gradient of `tensors` from their hooks, and from their retained `grad`."""
    with contextlib.ExitStack() as stack:
        for x in tensors:
            if x.retains_grad:
                stack.callback(setattr, x, "grad", x.grad)
            if hooks := x._backward_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def writes_in_place(op: object) -> bool:
    """Whether the target of a graph's node changes one of its arguments."""
    return hasattr(op, "_schema") and op._schema.is_mutable
