"""Running the live model on JAX, which has to compile it for each shape of its inputs."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import while_p

from kerasutils.backends.jax.runtime import quick_compile_options
from kerasutils.export.portable import Work

_KEPT = 2  # How many of the latest programs are kept, besides the example's.
_FEW_WEIGHTS = 2**22  # Below this, the time to compile matters more than that to run.


class Compiler:
    """Compiles a function whole, since eagerly JAX would compile each op apart at each new size."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._work = function, Work()
        self._programs: dict[Any, Callable] = {}
        self._max_equations = 0
        self._unrolls = False

    def __call__(self, work: Work, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *map(jax.typeof, leaves)
        self._work = work
        try:
            if key not in self._programs and not (self._unrolls and work.is_unlimited):
                # A program holds tens of megabytes, and most sizes are tried only once.
                for old in list(self._programs)[1:-_KEPT]:
                    del self._programs[old]
                self._programs[key] = self._compiled(arguments)
            result = jax.block_until_ready(self._programs[key](*arguments))
        except Exception:  # There is no program, or it failed. The eager call decides.
            work.check()
            result = self._function(*arguments)
        work.check()
        return result

    def _compiled(self, arguments: tuple) -> Callable:
        # JAX would reuse an earlier trace of the same function, which its listeners have to hear.
        trace = jax.make_jaxpr(functools.partial(self._function), return_shape=True)
        program, outputs = trace(*arguments)
        size = sum(1 for _ in _equations(program.jaxpr))
        self._max_equations = self._max_equations or 2 * size + 100
        if size > self._max_equations:
            # A Python loop over a length is unrolled. Eagerly, its steps share their kernels.
            self._unrolls = True
            return self._function
        is_small = sum(map(np.size, jax.tree.leaves(arguments[0]))) < _FEW_WEIGHTS
        run = jax.jit(
            functools.partial(jax.core.eval_jaxpr, self._metered(program.jaxpr)),
            compiler_options=quick_compile_options(unoptimized=is_small),
        )
        layout = jax.tree.structure(outputs)
        return lambda *values: layout.unflatten(run(program.consts, *jax.tree.leaves(values)))

    def _metered(self, part: Any) -> Any:
        """Make each `while` in a jaxpr or a parameter count its steps, and stop at the limit."""
        # From JAX 0.11.2 on, these two are one class.
        if isinstance(part, core.ClosedJaxpr) and not isinstance(part, core.Jaxpr):
            return part.map_jaxpr(self._metered)
        if isinstance(part, tuple) and part and isinstance(part[0], core.ClosedJaxpr):
            return tuple(map(self._metered, part))
        if not isinstance(part, core.Jaxpr):
            return part
        if all(equation.primitive is not while_p for equation in _equations(part)):
            return part
        equations = []
        for equation in part.eqns:
            params = {name: self._metered(value) for name, value in equation.params.items()}
            if equation.primitive is while_p:
                if not any(y.aval.size for y in equation.outvars):
                    # It takes no step or never ends, and XLA would crash on a callback in it.
                    self._work.steps = sys.maxsize
                    raise TimeoutError("its loop has nothing but empty tensors to change")
                test = functools.partial(self._goes_on, params["cond_jaxpr"])
                params["cond_jaxpr"] = jax.make_jaxpr(test)(*params["cond_jaxpr"].in_avals)
            equations.append(equation.replace(params=params))
        return part.replace(eqns=equations)

    def _goes_on(self, test: core.ClosedJaxpr, *state: Any) -> Any:
        (answer,) = core.jaxpr_as_fun(test)(*state)

        def count(answer: np.ndarray) -> np.ndarray:
            self._work.steps += 1
            return np.asarray(answer) & (self._work.steps <= self._work.max_steps)

        return jax.pure_callback(count, jax.typeof(answer), answer)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)
