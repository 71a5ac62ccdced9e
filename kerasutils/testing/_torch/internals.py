"""The private names of torch that the layer checker needs."""

import itertools
from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kerasutils._compat.frames import frames
from kerasutils._compat.upstream import private_names_of


def traced_without_guards(function: Callable, inputs: list[torch.Tensor]) -> Callable:
    """Trace `function(inputs)` with symbolic sizes, into a graph that takes any size.

    `torch.export` would refuse each size on the other side of a Python `if`, even a harmless one.
    No public option lets `make_fx` read weights, or keep two equal sizes apart.
    """
    with private_names_of("torch", ">=2.11,<2.17"):
        from torch.fx.experimental import _config

        apart = _config.patch(use_duck_shape=False)
    with apart:
        return make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(inputs)


def is_ending_a_functional_derivative() -> bool:
    """Whether `torch.autograd.functional` is detaching a result, which no mode gets to see."""
    return any(x.f_code.co_name == "_grad_postprocess" for x in itertools.islice(frames(), 6))
