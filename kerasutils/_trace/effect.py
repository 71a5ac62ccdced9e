"""What every effect is, and the region that holds effects back.

Traced code may not touch anything outside it, or the change would happen whether or not the code
runs. So it runs in a `Region`, which holds each effect back as one tensor. A conditional, a loop or
a route passes those tensors through its own op, and applies them outside. It knows no more of an
effect than `Effect` says.

To add an effect, subclass `Effect` in a file of this folder. Where the deed is done, call
`current_trace().region.hold(effect, tensor)` if there is a region, and else do it at once.
"""

import contextlib
from typing import Any

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends import backend
from kerasutils.backends.trace import Purpose, current_trace, tracing
from kerasutils.backends.types import Outcome, Tensor


class Effect:
    """Something that code does besides returning. Two are equal if they have the same subject."""

    # Whether it comes out the same however a routed branch's rows are cut into batches.
    suits_rows = False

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
        if not (effect.suits_rows or in_shape_inference()):
            self.refuse_if_routed(str(effect))

    def refuse_if_routed(self, deed: str) -> None:
        """Compiled, a routed branch gets its rows in pieces. Eager calls keep to the same rules."""
        if self.routed_as:
            raise ValueError(
                f"{self.routed_as} {deed}. A routed branch must treat its rows independently, so "
                "it may draw random numbers but have no other effect. Move that step before or "
                "after the routing, and use `LayerNormalization` in place of `BatchNormalization`."
            )


def sketching() -> contextlib.AbstractContextManager:
    """Make a context in which only shapes and effects matter, so a loop runs its body just once."""
    return tracing(purpose=Purpose.SHAPES)


def only_shapes_matter() -> bool:
    is_sketch = current_trace().purpose is Purpose.SHAPES and backend.loops.is_tracing()
    return is_sketch or in_shape_inference()
