"""Every use of torch's private API. tests/backends/test_private_apis.py fails if one moves."""

import contextlib
import re

import torch

# There is no public test for the stand-in tensors of `torch.export`.
from torch._subclasses.fake_tensor import is_fake

__all__ = [
    "drop_layout_guards",
    "fixed_size_error",
    "in_transform",
    "is_batched",
    "is_fake",
    "is_tracing",
    "sizes_may_be_1",
]

# What `torch.jit.is_tracing` calls, at a quarter of its cost. Every eager conditional pays it.
is_tracing = torch._C._is_tracing

# Nothing public tells of `vmap`'s tensors, or that one of `torch.func`'s transforms is running.
is_batched = torch._C._functorch.is_batchedtensor
in_transform = torch._C._are_functorch_transforms_active


def sizes_may_be_1() -> contextlib.AbstractContextManager:
    """Stop `torch.export` from assuming that no size, given or derived, is ever 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)


def fixed_size_error() -> type[Exception]:
    """Return what `torch.export` raises when an op fixes a size that was to stay dynamic."""
    from torch._dynamo.exc import UserError

    return UserError


def drop_layout_guards(program: torch.export.ExportedProgram) -> None:
    """Drop the checks that a size is not 1, which some ops add only to choose their strides."""
    program._guards_code = [g for g in program._guards_code if not re.search(r" (!= [12]|> 1)$", g)]
