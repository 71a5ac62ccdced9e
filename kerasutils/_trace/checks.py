"""Checks at run time. Every one of them, from `error_if` to an index out of range, is made here.

A failed check raises where the runtime can. Everywhere, it also spoils the tensors that it guards,
so that a runtime which cannot raise gives no plausible number. In a step of `fit`, `evaluate` or
`predict`, the backend's guard raises it, and leaves the model as it was before that step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasutils._compat import trainer_internals
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._compat.patching import swapped
from kerasutils._core.masks import keep_mask
from kerasutils._core.structures import map_flat
from kerasutils._trace.effect import Effect, Region, only_shapes_matter
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.trace import current_trace, tracing
from kerasutils.backends.types import Outcome, Tensor

trainer_internals.install(lambda model, kind: backend.checks.step_guard(model, kind))


class Failure(Effect):
    """Whether the check with one message has failed."""

    is_allowed_in_route = True

    def __str__(self) -> str:
        return f"makes the check {self.subject!r}"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return keras.ops.convert_to_tensor(False)

    def combine(self, earlier: Tensor, later: Tensor) -> Tensor:
        return earlier | later

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        # Always a new tensor. TensorFlow's XLA fails on a constant that passes through two loops.
        return self.combine(before.effects[self], outcome.carried([self], before)[0])

    def ends_loop(self, value: Tensor) -> Tensor:
        return value  # A spoiled state may never meet the loop's own condition.

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        if only_shapes_matter() and (region := current_trace().region) is not None:
            region.hold(self, value)  # Here it is a constant, which `check` would drop.
        else:
            outputs[:] = check(outputs, value, self.subject)


def check(tensors: Sequence[Any], pred: Any, message: str) -> list[Any]:
    """Give `tensors`, and fail with `message` if any element of `pred` is true.

    `pred` is a bool, or a bool array or tensor. Whatever among `tensors` is no dense tensor of a
    framework passes through as it is. With no tensors, the check is made all the same.
    """
    return spoiled(tensors, has_failed(pred, message, must_run=not tensors))


def has_failed(pred: Any, message: str, must_run: bool = False) -> Tensor | None:
    """Make a check. Give a scalar for `spoiled`, or None if nothing needs spoiling.

    Without `must_run`, a compiler may drop the check along with all that it spoils.
    """
    backend.checks.begin()
    if in_shape_inference():  # Sizes and values are stand-ins there.
        return None
    if owner_of(pred).is_symbolic(pred):
        pred = backend_for(pred).control.fold(pred)
    if owner_of(pred).is_symbolic_size(pred):
        pred = backend.checks.any(pred)
    if (is_known := backend.checks.known_any(pred)) is False:
        return None
    region, framework = current_trace().region, backend_for(pred)
    # A value cannot leave a loop or a branch that is not one of ours.
    if region is not None and region.program != framework.checks.current_program():
        region = None
    may_not_run = region is not None and region.may_not_run
    if is_known and not may_not_run:
        raise ValueError(message)
    if region is not None and only_shapes_matter():
        never = keras.ops.convert_to_tensor(False)
        if (
            region.routed_as and not is_known
        ):  # The proof that rows are independent must see `pred`.
            never = backend.control.together([never, pred])[0]
        region.hold(Failure(message), never)
        return None
    failed = framework.checks.any(True if is_known else pred)
    if not may_not_run or framework.checks.skips_untaken_code():
        failed = framework.checks.raise_if(failed, message, must_run)
    if region is not None and failed is not None:
        region.hold(Failure(message), failed)
    return failed


def unless_failed(go: Tensor) -> Tensor:
    """Give `go`, or False if an earlier check failed. A loop may never end on what it refused."""
    region, failures = current_trace().region, backend.checks.failures_so_far()
    while region and region.program == backend.checks.current_program() and not region.routed_as:
        failures += [x for effect, x in region.held.items() if isinstance(effect, Failure)]
        region = region.outer
    return functools.reduce(lambda go, failed: go & ~failed, failures, go)


def spoiled(tensors: Sequence[Any], failed: Tensor | None) -> list[Any]:
    """Give `tensors`, or if `failed`, values that cannot be mistaken for them."""
    if failed is None:
        return list(tensors)
    framework = backend_for(failed)

    def spoil(x: Any) -> Any:
        description = owner_of(x).describe(x)
        if description is None or description.sparse or description.ragged:
            return x
        return keep_mask(framework.checks.spoil(x, failed), x)

    return list(map(spoil, tensors))


def guarded(function: Callable[[], Any]) -> Any:
    """Call `function`, and have every check that it makes guard its whole result.

    An exported file drops a check that no output depends on, such as that of an `assert`.
    """
    if not backend.loops.is_tracing():
        return function()
    outer, region = current_trace().region, Region(may_not_run=False)
    with tracing(region=region):
        result = function()
    for effect, failed in region.held.items():
        result = map_flat(functools.partial(spoiled, failed=failed), result)
        if outer is not None and outer.program == region.program:
            outer.hold(effect, failed)
    return result


def _guard_an_export(run: trainer_internals.Run) -> None:
    if run.method == "export":
        call = run.model.call

        @functools.wraps(call)
        def guarded_call(*args: Any, **kwargs: Any) -> Any:
            return guarded(lambda: call(*args, **kwargs))

        run.exits.enter_context(swapped(run.model, "call", guarded_call))


trainer_internals.before_runs.append(_guard_an_export)
