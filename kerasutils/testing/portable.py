"""What the layer checker needs from a framework: its compilers and its random state."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import keras

from kerasutils._compat.frames import Place
from kerasutils.backends import backend
from kerasutils.backends.types import ExportInput, Tensor

FlatFunction = Callable[[list[Tensor]], list[Tensor]]


class Compiled(NamedTuple):
    run: FlatFunction  # Updates the variables, as the eager function does.
    # Whether what has run so far draws other random numbers than it would eagerly.
    draws_differently: Callable[[], bool] = lambda: False


class Compiler(NamedTuple):
    name: str
    is_jit: bool  # What `jit_compile=True` turns on.
    compile: Callable[[FlatFunction, list[keras.Variable]], Compiled]


class CompiledCallCache:
    """A way to run whole calls as programs, on a framework that is slow at one op after another."""

    was_used = False
    has_failed = False  # Some call could not be traced, and eagerly it may well work.

    def compile_call(self, function: FlatFunction, variables: list[keras.Variable]) -> FlatFunction:
        """Run `function` as one program. Its Python still runs at each call."""
        raise NotImplementedError

    def compile_train_step(self, model: keras.Model) -> None:
        """Compile the step of an uncompiled model as `fit` would, only sooner."""
        raise NotImplementedError


class Harness:
    has_gradients = False
    traces_need_seeds = False  # Whether a draw with no seed fails in a trace.
    _no_kernel_errors: tuple[type[Exception], ...] = (NotImplementedError,)
    # What `fit` and `predict` use unless told not to, and what they use only when told to.
    compilers: tuple[Compiler, ...] = ()
    optional_compilers: tuple[Compiler, ...] = ()
    # The framework's functions that trace what they are given, even in an eager call.
    always_traced: tuple[Callable, ...] = ()

    def uncompiled(self, function: FlatFunction) -> FlatFunction:
        """Run `function` with the framework's control flow as plain Python."""
        return function

    def with_open_sizes(self, function: FlatFunction, inputs: list[ExportInput]) -> FlatFunction:
        """Run `function` as `fit` does when it has seen several sizes on each dynamic axis."""
        return function

    def as_exported(self, function: FlatFunction, inputs: list[ExportInput]) -> FlatFunction:
        """Trace `function` once for all sizes, as an export does. Its Python never runs again."""
        return self.with_open_sizes(function, inputs)

    def lacks_kernel(self, function: FlatFunction, inputs: list[Tensor]) -> bool:
        """Whether `function` fails only because this device has no kernel for one of its ops."""
        try:
            function(inputs)
        except Exception as error:
            return isinstance(error, self._no_kernel_errors)
        return False

    def find_data_dependent_size(
        self, layer: keras.Layer, function: FlatFunction, inputs: list[Tensor]
    ) -> Place | None:
        """Find the line of `layer` that makes a size from values, in the graph of `function`."""
        return None

    def with_strict_gradients(self, function: FlatFunction) -> FlatFunction:
        """Run `function` so that `0 * inf` in a gradient is NaN, as it is once compiled."""
        return function

    def find_detached_gradient(self, loss: Callable[[], Tensor]) -> Place | None:
        """Find the line of a gradient that `loss` uses and that cannot be differentiated again."""
        return None

    def seeded(self, seed: int) -> contextlib.AbstractContextManager:
        """Make a context that seeds the framework's own generator and turns its gradients on."""
        return contextlib.nullcontext()

    def checking(self) -> contextlib.AbstractContextManager:
        """Make a context that suits the framework to the checks, which compile again and again."""
        return contextlib.nullcontext()

    def caching_calls(self) -> contextlib.AbstractContextManager[CompiledCallCache | None]:
        """Make a context in which there is a `call_cache`, if that helps."""
        return contextlib.nullcontext()

    def call_cache(self) -> CompiledCallCache | None:
        return None


def harness() -> Harness:
    """Give the active backend's own."""
    return backend.part(Harness)
