"""Compiling a layer under test, on JAX.

Eagerly, JAX compiles each op for each shape and dtype. That takes ten times as long as compiling a
whole call, so a check first runs with each call compiled as one program.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from kerasutils.backends.jax.runtime import quick_compile_options
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import ExportInput, Tensor
from kerasutils.testing import portable
from kerasutils.testing.portable import Compiled, CompiledCallCache, Compiler, FlatFunction

_call_cache: "Slot[_CompiledCallCache | None]" = Slot(None)


class _CompiledCallCache(CompiledCallCache):
    def __init__(self) -> None:
        self._programs: dict[tuple, Any] = {}

    def compile_call(self, function: FlatFunction, variables: list[keras.Variable]) -> FlatFunction:
        return _stateful(function, variables, self.jit)

    def compile_train_step(self, model: keras.Model) -> None:
        # Like Keras, it gives up the old state's memory, which fails if two weights share theirs.
        model.train_step = self.jit(model.train_step, donate_argnums=0)

    def jit(self, function: Callable, **jit_options: Any) -> Callable:
        def run(*arguments: Any) -> Any:
            self.was_used = True
            try:  # A new function each time, or JAX would not run its Python again.
                traced = jax.jit(lambda *args: function(*args), **jit_options).trace(*arguments)
            except Exception:
                self.has_failed = True
                raise
            lowered = traced.lower()
            key = lowered.as_text(), lowered.in_tree, jax.tree.structure(lowered.out_info)
            if key not in self._programs:
                # Half precision must round after each op, as it does eagerly.
                options = quick_compile_options() | {"xla_allow_excess_precision": False}
                self._programs[key] = lowered.compile(options)
            return self._programs[key](*arguments)

        return run


def _stateful(
    function: FlatFunction, variables: list[keras.Variable], jit: Callable
) -> FlatFunction:
    @jit
    def step(values: list[Tensor], inputs: list[Tensor]) -> Any:
        state = list(zip(variables, values, strict=True))
        with keras.StatelessScope(state, collect_losses=True) as scope:
            outputs = function(inputs)
        return outputs, [scope.get_current_value(variable) for variable in variables]

    def run(inputs: list[Tensor]) -> list[Tensor]:
        outputs, values = step([variable.value for variable in variables], inputs)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        return outputs

    return run


def _compile(function: FlatFunction, variables: list[keras.Variable]) -> Compiled:
    jit = functools.partial(jax.jit, compiler_options=quick_compile_options())
    return Compiled(_stateful(function, variables, jit))


class Harness(portable.Harness):
    has_gradients = traces_need_seeds = True
    compilers = (Compiler("`jax.jit`", True, _compile),)
    always_traced = (jax.lax.cond, jax.lax.switch, jax.lax.scan, jax.lax.while_loop)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        # The checks compile hundreds of tiny programs that run once or twice, so tuning their
        # machine code is wasted. The level keeps those programs apart from the caller's own.
        settings = {"jax_disable_most_optimizations": True, "jax_optimization_level": "O0"}
        before = {name: jax.config.values[name] for name in settings}
        try:
            for name, value in settings.items():
                jax.config.update(name, value)
            yield
        finally:
            for name, value in before.items():
                jax.config.update(name, value)

    @contextlib.contextmanager
    def caching_calls(self) -> Iterator[CompiledCallCache | None]:
        # With NNX, Keras goes straight to the `train_step` of a model's class.
        with _call_cache.holding(None if keras.config.is_nnx_enabled() else _CompiledCallCache()):
            yield _call_cache.get()

    def call_cache(self) -> CompiledCallCache | None:
        return _call_cache.get()

    def uncompiled(self, function: FlatFunction) -> FlatFunction:
        return jax.disable_jit()(function)  # Otherwise `lax.cond` traces both branches.

    def as_exported(self, function: FlatFunction, inputs: list[ExportInput]) -> FlatFunction:
        scope = jax.export.SymbolicScope()
        specs = [
            jax.ShapeDtypeStruct(
                jax.export.symbolic_shape(", ".join(map(str, x.shape)), scope=scope),
                keras.ops.convert_to_tensor(x.example).dtype,
            )
            for x in inputs
        ]
        return jax.export.export(jax.jit(function))(specs).call

    def lacks_kernel(self, function: FlatFunction, inputs: list[Tensor]) -> bool:
        # JAX checks shapes and dtypes as it traces, and looks for kernels only afterwards.
        traced = None
        try:
            with _call_cache.holding(None), keras.StatelessScope():
                traced = jax.jit(function).trace(inputs)
            traced.lower().compile(quick_compile_options())
        except Exception:
            return traced is not None
        return False
