"""Failing at run time on JAX.

A check is a primitive, which compiles to a call to the host that is made only on failure. That call
raises, and a step that raises loses the weights that were donated to it. So in Keras's steps, the
checks are taken out of the jaxpr, and the number of the first that fails becomes part of the state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import (
    Literal,
    Primitive,
    get_opaque_trace_state,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from kerasutils._compat import trainer_internals
from kerasutils.backends.jax import internals
from kerasutils.backends.portable import checks
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


class CheckError(jax.errors.JaxRuntimeError, ValueError):
    """A check has failed in `fit`, `evaluate` or `predict`."""


class Checks(checks.Checks):
    def current_program(self) -> Any:
        return get_opaque_trace_state()

    def raise_if(self, failed: Tensor, message: str, must_run: bool = False) -> Tensor | None:
        if not self.can_raise():
            return super().raise_if(failed, message)
        distribution, mesh = keras.distribution.distribution(), None
        if distribution is not None and not jax.sharding.get_abstract_mesh().manual_axes:
            mesh = distribution.device_mesh.backend_mesh
        return check_p.bind(failed, message=message, must_run=must_run, mesh=mesh)

    def can_raise(self) -> bool:
        # A file cannot hold a call to the host.
        return not (current_target().is_export or internals.is_being_exported())

    def step_guard(self, model: keras.Model, kind: str) -> trainer_internals.StepGuard:
        return _StepGuard(model, kind)

    def copier(self) -> Callable:
        return jax.jit(super().copier())


def _raise_now(failed: Any, message: str, **_: Any) -> Any:
    if failed:
        raise ValueError(message)
    return failed


def _raise_on_host(failed: Tensor, message: str, must_run: bool, mesh: Any) -> Tensor:
    on_host = functools.partial(_raise_now, message=message)

    def call_host(failed: Tensor) -> Tensor:
        if not must_run:
            return jax.pure_callback(on_host, jax.ShapeDtypeStruct((), bool), failed)
        jax.debug.callback(on_host, failed)
        return failed

    if mesh is not None:
        # Every device must raise. If one alone did, the others would wait for it, and abort.
        whole = PartitionSpec()
        call_host = jax.shard_map(
            call_host, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
    return jax.lax.cond(failed, call_host, lambda failed: failed, failed)


def _abstract_eval(failed: Any, must_run: bool, **_: Any) -> tuple[Any, Any]:
    # An effect keeps an unused check in the program, but costs the function JAX's fast dispatch.
    return failed, _effects_of_callback() if must_run else frozenset()


@functools.cache
def _effects_of_callback() -> frozenset:
    return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(print))().effects)


def _batched(inputs: Sequence[Tensor], axes: Sequence[int], **params: Any) -> tuple[Tensor, int]:
    return inputs[0] & check_p.bind(inputs[0].any(), **params), axes[0]


check_p = Primitive("kerasutils_check")
check_p.def_impl(_raise_now)
check_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(check_p, mlir.lower_fun(_raise_on_host, False), cacheable=False)
batching.primitive_batchers[check_p] = _batched
ad.defjvp(check_p, None)


def holds(jaxpr: Any, *names: str) -> bool:
    return any(_is_or_has(equation, *names) for equation in jaxpr.eqns)


def _is_or_has(equation: Any, *names: str) -> bool:
    inner = jaxprs_in_params(equation.params)
    return equation.primitive.name in names or any(holds(jaxpr, *names) for jaxpr in inner)


class _Discharger:
    """Evaluates a jaxpr with no check raising, and threads the first failure through it instead.

    A failure is the number of a message, counted from 1, or 0. `jax.experimental.checkify` does the
    same, but loses an unused check in the gradient of a `scan`, and refuses a `while` under `vmap`.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []

    def run(
        self, jaxpr: Any, failure: Tensor, *inputs: Tensor, old: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Give the failure after `jaxpr` and its outputs, which end in `old` if it fails."""
        jaxpr, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        pending = dict(enumerate(old, len(jaxpr.outvars) - len(old)))
        places = {id(jaxpr.outvars[place]): place for place in pending}
        last = max(i for i, x in enumerate(jaxpr.eqns) if _is_or_has(x, check_p.name)) if old else 0

        def read(atoms: Sequence[Any]) -> list[Tensor]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for position, equation in enumerate(jaxpr.eqns):
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            origin = source_info_util.user_context(source.traceback, name_stack=names)
            with origin, equation.ctx.manager:
                failure, outputs = self._apply(equation, failure, read(equation.invars))
            for x, value in zip(equation.outvars, outputs, strict=True):
                # XLA updates a variable in one pass only if later ops read it after the select.
                place = places.get(id(x)) if position >= last else None
                values[x] = value if place is None else _unless(failure, value, pending.pop(place))
        outputs = read(jaxpr.outvars)
        for place, value in pending.items():
            outputs[place] = _unless(failure, outputs[place], value)
        return failure, outputs

    def _apply(self, equation: Any, failure: Tensor, inputs: list[Tensor]) -> tuple[Tensor, list]:
        primitive, params = equation.primitive, equation.params
        # A loop after a failure is stopped too, since spoiled values may never end it.
        if _is_or_has(equation, check_p.name, "while"):
            if primitive is check_p:
                # A failed step is thrown away whole, so nothing in it needs spoiling.
                return self._check(failure, inputs[0], params["message"]), [np.False_]
            if primitive.name == "cond":
                branches = [functools.partial(self.run, each) for each in params["branches"]]
                return jax.lax.switch(inputs[0], branches, failure, *inputs[1:])
            if primitive.name == "scan":
                return self._scan(equation, failure, inputs)
            if primitive.name == "while":
                return self._while(equation, failure, inputs)
            if primitive.name in _CALLS:
                if params.get("differentiated") and params["prevent_cse"]:
                    inputs = jax.lax.optimization_barrier(inputs)  # As `jax.checkpoint` would.
                return self.run(params[_CALLS[primitive.name]], failure, *inputs)
        if _is_or_has(equation, check_p.name):
            if primitive.name == "shard_map":
                return self._shard_map(params, failure, inputs)
            raise ValueError(
                f"A check inside `{primitive.name}` could fail only at the cost of the model's "
                "weights. Move it before or after that call."
            )
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return failure, outputs if primitive.multiple_results else [outputs]

    def _check(self, failure: Tensor, failed: Tensor, message: str) -> Tensor:
        if message not in self.messages:
            self.messages.append(message)
        number = np.int32(self.messages.index(message) + 1)
        return jnp.where(failed & (failure == 0), number, failure)

    def _shard_map(self, params: dict, failure: Tensor, inputs: list) -> tuple[Tensor, list]:
        axes, whole = params.get("newly_manual_axes") or params["manual_axes"], PartitionSpec()

        def on_each_device(*values: Tensor) -> tuple[Tensor, list[Tensor]]:
            failure, outputs = self.run(params["jaxpr"], *values)
            return jax.lax.pmax(failure, tuple(axes)), outputs

        return jax.shard_map(
            on_each_device,
            mesh=params["mesh"],
            in_specs=(whole, *params["in_specs"]),
            out_specs=(whole, list(params["out_specs"])),
            axis_names=axes,
            check_vma=False,
        )(failure, *inputs)

    def _scan(self, equation: Any, failure: Tensor, inputs: list[Tensor]) -> tuple[Tensor, list]:
        body, (begin, end) = equation.params["jaxpr"], internals.carry_range(equation)
        constants, carries = inputs[:begin], end - begin

        def step(carry: tuple, slices: list[Tensor]) -> tuple[tuple, list[Tensor]]:
            failure, outputs = self.run(body, carry[0], *constants, *carry[1], *slices)
            return (failure, outputs[:carries]), outputs[carries:]

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        start = failure, inputs[begin:end]
        (failure, last), stacks = jax.lax.scan(step, start, inputs[end:], **options)
        return failure, [*last, *stacks]

    def _while(self, equation: Any, failure: Tensor, inputs: list[Tensor]) -> tuple[Tensor, list]:
        condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        count = len(equation.outvars)
        split, end = len(condition.in_avals) - count, len(inputs) - count

        def tested(failure: Tensor, state: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
            failure, (go,) = self.run(condition, failure, *inputs[:split], *state)
            return failure, go, state

        def step(carry: tuple) -> tuple:
            failure, go, old = carry
            failure, new = self.run(body, failure, *inputs[split:end], *old)
            if go.ndim:  # Under `vmap`, each row stops by itself.
                rows = [jax.lax.broadcast_in_dim(go, x.shape, range(go.ndim)) for x in old]
                new = list(map(jax.lax.select, rows, new, old))
            return tested(failure, new)

        failure, _, last = jax.lax.while_loop(
            lambda carry: carry[1].any() & (carry[0] == 0), step, tested(failure, inputs[end:])
        )
        return failure, last


# The primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def _unless(failure: Tensor, new: Any, old: Tensor) -> Tensor:
    if new is old:
        return new
    return jax.lax.select(failure > 0, old.astype(jax.typeof(new).dtype), new)


def _with_failure(state: Sequence[Any], failure: Tensor) -> tuple:
    return state[0], [*state[1], failure], *state[2:]


def _without_failure(state: Sequence[Any]) -> tuple[tuple, Tensor]:
    return (state[0], state[1][:-1], *state[2:]), state[1][-1]


class _StepGuard(trainer_internals.StepGuard):
    """Passes the failure from step to step, after the non-trainable variables."""

    def __init__(self, model: keras.Model, kind: str) -> None:
        super().__init__(model, kind)
        self._discharger = _Discharger()
        self._latest: Any = None  # During an execution, the state after its last good step.

    def trainer(self) -> Any:
        return trainer_internals.GuardedTrainer(self)

    def step(self, step: Callable, state: Sequence[Any], data: Any) -> tuple[Any, Any]:
        state, failure = _without_failure(state)
        # `predict_step` gives back only the non-trainable variables.
        old = state[1] if self.kind == "predict" else state
        if not isinstance(failure, jax.core.Tracer):
            self._latest = state
            result, new = jax.block_until_ready(step(state, data))
        else:
            jaxpr, layout = jax.make_jaxpr(lambda: step(state, data), return_shape=True)()
            if holds(jaxpr, check_p.name):
                failure, flat = self._discharger.run(jaxpr, failure, old=jax.tree.leaves(old))
            else:
                flat = jaxpr_as_fun(jaxpr)()
            result, new = jax.tree.unflatten(jax.tree.structure(layout), flat)
        return result, [*new, failure] if self.kind == "predict" else _with_failure(new, failure)

    def execute(self, function: Callable, state: Sequence[Any], iterator: Any) -> tuple[Any, Any]:
        self._latest = state
        try:
            results, failure = [], np.int32(0)
            # Keras would lose the state between two calls, if a check fails as one is traced.
            for batches in trainer_internals.executions(self.model, iterator):
                result, state = function(_with_failure(state, failure), iter([batches]))
                state, failure = _without_failure(state)
                self._latest = state
                results.append(result)
            if self._discharger.messages and (number := int(failure)):
                raise CheckError(self._discharger.messages[number - 1])
            if self.kind == "predict" and len(results) > 1:
                result = keras.tree.map_structure(lambda *parts: jnp.concatenate(parts), *results)
            return result, state
        except StopIteration:
            raise
        except BaseException as error:
            if isinstance(error, Exception):
                trainer_internals.skip_weight_averaging()
            if not any(x.is_deleted() for x in jax.tree.leaves(self._latest)):
                trainer_internals.hand_back_jax_state(self.model, self.kind, self._latest)
            raise
        finally:
            self._latest = None
