"""The effects of traced code, and the region that holds them back.

Traced code may not touch anything outside it, or the change would happen whether or not the code
runs. So it runs in a `Region`, which holds each effect back as one tensor. A conditional, a loop or
a route passes those tensors through its own op, and applies them outside. It knows no more of an
effect than `Effect` says.

To add an effect, subclass `Effect`. Where it happens, call
`current_trace().region.hold(effect, tensor)` if there is a region, and else do it at once.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._compat.frames import layer_methods
from kerasutils._compat.keras_internals import (
    current_scope,
    get_mask,
    in_shape_inference,
    is_seed_state,
    no_autocast,
    no_scope,
    set_mask,
    stored_value,
)
from kerasutils._core.heap import reachable_tensors
from kerasutils.backends import backend
from kerasutils.backends.trace import Purpose, current_trace, tracing
from kerasutils.backends.types import Outcome, Tensor


class Effect:
    """Something that code does besides returning. Two are equal if they have the same subject."""

    # Whether it comes out the same however a routed branch's rows are cut into batches.
    is_allowed_in_route = False

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        # By identity, since `==` on two variables compares their elements.
        self._key = type(self), subject if isinstance(subject, int | str) else id(subject)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Effect) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        """Say what the code does, in words that follow its name."""
        raise NotImplementedError

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        """Give the tensor that says "this did not happen" for `outcome`, when `other` has it."""
        raise NotImplementedError

    def combine(self, earlier: Tensor, later: Tensor) -> Tensor:
        """Give the tensor that stands for two of these in a row."""
        return later

    def resume(self, value: Tensor, region: "Region", inputs: list[Tensor]) -> None:
        """Let a step of a loop, with these flat inputs, see what earlier steps have done."""

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        """Give the tensor that a loop carries on, from a step's outcome and its start."""
        earlier = before.effects[self]
        return self.combine(earlier, outcome.effects[self]) if self in outcome.effects else earlier

    def ends_loop(self, value: Tensor) -> Tensor | None:
        """Give a bool that is true if a loop that carries `value` must stop, if one ever must."""
        return None

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        """Make it happen, outside the code that gave the flat `outputs`, which it may replace."""
        raise NotImplementedError


class Region:
    """The effects that some code has had so far.

    Args:
        may_not_run: Whether the code is only being traced, or run on stand-ins.
        routed_as: What errors call the code, if it is a routed branch.
    """

    def __init__(self, may_not_run: bool = True, routed_as: str | None = None) -> None:
        outer: Region | None = current_trace().region
        self.outer = outer
        self.may_not_run: bool = may_not_run or (outer is not None and outer.may_not_run)
        self.routed_as: str | None = routed_as or (outer.routed_as if outer else None)
        self.held: dict[Effect, Tensor] = {}
        self.values: dict[int, Tensor] = {}  # What each variable holds here, by its id.
        self.read: dict[int, Any] = {}  # The variables that the code has read, by their ids.
        self.program = backend.checks.current_program()

    def hold(self, effect: Effect, value: Tensor) -> None:
        self.admit(effect)
        self.held[effect] = (
            effect.combine(self.held[effect], value) if effect in self.held else value
        )

    def admit(self, effect: Effect) -> None:
        # Keras throws away what is done while it infers shapes, and hides errors in a warning.
        if not (effect.is_allowed_in_route or in_shape_inference()):
            self.refuse_if_routed(str(effect))

    def refuse_if_routed(self, action: str) -> None:
        """Compiled, a routed branch gets its rows in pieces. Eager calls keep to the same rules."""
        if self.routed_as:
            raise ValueError(
                f"{self.routed_as} {action}. A routed branch must treat its rows independently, so "
                "it may draw random numbers but have no other effect. Move that step before or "
                "after the routing, and use `LayerNormalization` in place of `BatchNormalization`."
            )


def abstract_evaluation() -> contextlib.AbstractContextManager:
    """Make a context in which only shapes and effects matter, so a loop runs its body just once."""
    return tracing(purpose=Purpose.SHAPES)


def only_shapes_matter() -> bool:
    trace = current_trace()
    # Under torch's `vmap`, the abstract run of a routed branch is not traced.
    is_routed = trace.region is not None and bool(trace.region.routed_as)
    is_abstract = trace.purpose is Purpose.SHAPES and (is_routed or backend.loops.is_tracing())
    return is_abstract or in_shape_inference()


class Loss(Effect):
    """The sum of the losses of one layer."""

    def __str__(self) -> str:
        return f"adds a loss, with `add_loss` of the layer `{self.subject.name}`"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return ops.zeros((), keras.config.floatx())

    def combine(self, earlier: Tensor, later: Tensor) -> Tensor:
        return earlier + later

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        self.subject.add_loss(value)


def hold_loss(region: Region, loss: Tensor) -> keras.Layer:
    """Hold back a loss, from inside `Layer.add_loss`, and give the layer that is adding it."""
    layer, _ = next(layer_methods())
    region.hold(Loss(layer), ops.sum(ops.cast(loss, keras.config.floatx())))
    return layer


def can_count_a_loss() -> bool:
    """Whether `add_loss` would work here, which is anywhere but in a routed branch."""
    region = current_trace().region
    return region is None or not region.routed_as


class Mask(Effect):
    """The mask of the output at one position among the flat ones."""

    is_allowed_in_route = True

    def __str__(self) -> str:
        return "gives an output a mask"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        """Make an all-true mask that covers the same axes of this output as the other's does."""
        output, other_output = (
            keras.tree.flatten(o.result)[self.subject] for o in (outcome, other)
        )
        own_sizes = ops.shape(ops.convert_to_tensor(output))
        sizes = list(other.effects[self].shape)
        for axis, (own, theirs) in enumerate(zip(own_sizes, other_output.shape, strict=False)):
            if axis < len(sizes) and (
                sizes[axis] is None or theirs is None or sizes[axis] == theirs
            ):
                sizes[axis] = own
        return ops.ones(sizes, "bool")

    def resume(self, value: Tensor, region: Region, inputs: list[Tensor]) -> None:
        self.apply(value, inputs)

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        return outcome.carried([self], before)[0]  # A step that drops the mask hides nothing.

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        set_mask(outputs[self.subject], value)


def masks_of(tensors: Sequence[Any]) -> dict[Effect, Tensor]:
    masks = enumerate(map(get_mask, tensors))
    return {Mask(position): ops.cast(mask, "bool") for position, mask in masks if mask is not None}


@contextlib.contextmanager
def masks_restored(function: Callable[..., Any]) -> Iterator[None]:
    """Undo what `function` does to the masks of the tensors that it closes over.

    Keras keeps a mask on the tensor itself. A layer that returns its input therefore puts its mask
    on the caller's tensor, where the other branch and all later code would find it.
    """
    masks = [(x, get_mask(x)) for x in reachable_tensors(function)]
    try:
        yield
    finally:
        for x, mask in masks:
            if get_mask(x) is not mask:
                set_mask(x, mask)


class NestedScope(keras.StatelessScope):
    """A `StatelessScope` whose reads fall back on the enclosing one, which Keras's would hide."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.outer = current_scope()

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None and self.outer is not None:
            return self.outer.get_current_value(variable)
        return value


class Write(Effect):
    """The new value of a variable."""

    def __str__(self) -> str:
        return f"writes to the variable `{self.subject.path}`"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return exact_value(self.subject)

    def resume(self, value: Tensor, region: Region, inputs: list[Tensor]) -> None:
        region.values[id(self.subject)] = value

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        if current_scope() is None:  # Inside a scope, the write is only recorded once more.
            old = exact_value(self.subject)
            value = backend.control.agree_across_replicas(self.subject, old, value)
        with no_autocast():
            self.subject.assign(value)


class Draw(Write):
    """The state of a seed generator, after its draws."""

    is_allowed_in_route = True


def write_to(variable: keras.Variable) -> Write:
    return Draw(variable) if is_seed_state(variable) else Write(variable)


def exact_value(variable: keras.Variable) -> Tensor:
    """Read `variable` in the current scope, without the rounding of mixed precision."""
    scope = current_scope()
    value = None if scope is None else scope.get_current_value(variable)
    if value is None:
        value = stored_value(variable)
        if value is not None and (read := backend.control.read_before_trace(variable)) is not None:
            return read
    return ops.convert_to_tensor(variable if value is None else value)


def initialize_deferred_variables() -> None:
    """Give values to the weights of the layers that were built inside a scope."""
    # Keras does so when its outermost scope ends, and has no public call for it.
    with no_scope(), backend.runtime.outside_trace(), keras.StatelessScope():
        pass
