"""Following each non-finite value back to the call that made it.

Only the tensors that enter and leave calls are seen. One that was seen before keeps its origin. Any
other was computed by the running layer's own code, from what that code had at hand: its inputs and
its sublayers' outputs. If one of those was not finite, it passes its origin on. If all were, the
running layer is the origin.

Minus infinity is the exception, since masks make it on purpose. What comes after one gets an origin
of its own, which `resolve_origin` keeps only if a very negative number in its place would not have
helped.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import (
    flatten_layers,
    get_mask,
    keep_logits,
    own_weights,
    stored_value,
)
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Description, Tensor
from kerasutils.inspection._report import Call, Summary, kinds_of_nonfinite
from kerasutils.inspection._summaries import as_real_numbers, is_finite, summary_of
from kerasutils.inspection.portable import Inspection


@dataclasses.dataclass(eq=False)
class GradientTap:
    """A point where tensors pass into some code, whose backward pass makes their gradients."""

    call: Call | None  # Whose code that is. None stands for the loss.
    is_output: bool = False  # Whether the tensors come from a call that has ended.
    weights: list[keras.Variable] = dataclasses.field(default_factory=list)  # First used there.
    is_finite: bool = True

    def tapped(self, x: Tensor) -> Tensor:
        y = backend.part(Inspection).tapped(x, self._note, self.is_output)
        return x if y is x else keep_logits(keep_mask(y, x), x)

    def _note(self, gradient: Tensor) -> None:
        self.is_finite = self.is_finite and is_finite(gradient)


class Gradients:
    """The norm of each weight's gradient."""

    def __init__(self, weights: list[keras.Variable], gradients: Iterable[Tensor | None]) -> None:
        self._weights = weights
        self._norms = dict(zip(map(id, weights), map(_norm, gradients), strict=True))

    def are_finite(self) -> bool:
        return all(map(math.isfinite, self._norms.values()))

    def missing(self) -> list[str]:
        """Give the paths of the weights with no gradient. JAX cannot tell none from all zeros."""
        return [weight.path for weight in self._weights if self._norms[id(weight)] == 0]

    def norm_of(self, layer: keras.Layer) -> float | None:
        own = {id(weight) for inner in flatten_layers(layer) for weight in own_weights(inner)}
        norms = [self._norms[key] for key in own if key in self._norms]
        return math.hypot(*norms) if norms else None

    def first_fault(self, taps: list[GradientTap]) -> GradientTap | None:
        """Go back from the loss. Past finite gradients only, the first bad one was made there."""
        for tap in reversed(taps):
            norms = (self._norms.get(id(weight), 0) for weight in tap.weights)
            if not (tap.is_finite and all(map(math.isfinite, norms))):
                return tap
        return None


def _norm(gradient: Tensor | None) -> float:
    values = None if gradient is None else backend.part(Inspection).stored_values(gradient)
    if values is None or not values.size:
        return 0.0
    values = as_real_numbers(values).ravel()
    largest = float(np.abs(values).max())
    if not 0 < largest < math.inf:
        return largest
    return math.sqrt(np.square(values / largest).sum()) * largest  # The squares could overflow.


Cause = Literal["layer", "weight", "inputs", "targets", "loss"]


@dataclasses.dataclass(eq=False)
class Origin:
    call: Call
    cause: Cause
    finding: str
    is_minus_infinity: bool  # And nothing worse.
    suspects: list["Origin"]  # The minus infinities that may have led to it, earliest first.
    observations: list[int]  # When it was seen, as a count of the tensors seen before.
    was_absorbed: bool = False  # Whether some call took it, and gave only finite outputs.


def is_only_minus_infinity(summary: Summary) -> bool:
    return summary.nonfinite == summary.minus_infinity


def likeliest(origins: Iterable[Origin]) -> Origin | None:
    """Prefer what no layer has dealt with, and what a layer made to what the data came with."""

    def rank(origin: Origin) -> tuple:
        is_given = origin.cause in ("inputs", "targets")
        return origin.is_minus_infinity, origin.was_absorbed, is_given, origin.observations[0]

    return min(origins, key=rank, default=None)


def inherited(reachable: Iterable[Origin]) -> Origin | None:
    return likeliest(origin for origin in reachable if not origin.is_minus_infinity)


def suspects_among(reachable: Iterable[Origin]) -> list[Origin]:
    found = {suspect for origin in reachable for suspect in (origin, *origin.suspects)}
    return sorted(found, key=lambda origin: origin.observations[0])


def resolve_origin(origin: Origin, rerun: Callable[[Collection[int]], Collection[int]]) -> Origin:
    """Give `origin`, or else the minus infinity without which it would have been finite.

    `rerun(observations)` runs the model with a very negative number for each minus infinity at
    those observations, and gives the observations that are still not finite.
    """

    def is_cured_without(suspects: list[Origin]) -> bool:
        return origin.observations[0] not in rerun({n for s in suspects for n in s.observations})

    if not origin.suspects or not is_cured_without(origin.suspects):
        return origin
    for count, suspect in enumerate(origin.suspects[:-1], 1):
        if is_cured_without(origin.suspects[:count]):
            return suspect
    return origin.suspects[-1]


@dataclasses.dataclass
class RunningCall:
    """The body of a call that is running, or with no call, what lies around the model."""

    call: Call | None
    entry: GradientTap
    reachable: dict[Origin, None] = dataclasses.field(default_factory=dict)  # A set, in order.
    read: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    stage: Cause = "layer"  # What would be at fault for a new non-finite value.


class _Known(NamedTuple):
    tensor: weakref.ref  # Another tensor may take the id of one that was freed.
    version: object
    summary: Summary
    origin: Origin | None


class NonfiniteTracker:
    def __init__(self, clamped: Collection[int]) -> None:
        self.origins: list[Origin] = []
        self._clamped, self._count = clamped, 0
        self._known: dict[int, _Known] = {}

    def observe(
        self, x: Any, form: Description, code: RunningCall, model_call: Any, what: str
    ) -> tuple[Tensor, Summary, Origin | None]:
        """Give the tensor to go on with, its summary, and its origin if it is not finite."""
        self._count += 1
        if self._count in self._clamped:
            floor = -1e4 if form.dtype == "float16" else -1e9
            x = keep_mask(ops.where(ops.equal(x, -np.inf), ops.full_like(x, floor), x), x)
        # A variable's value may change while the object stays the same.
        value = x.value if isinstance(x, keras.Variable) else x
        known = self._known.get(id(value))
        if (
            known
            and known.tensor() is value
            and known.version == backend.part(Inspection).version(value)
        ):
            summary, origin = known.summary, known.origin
        else:
            summary, origin = summary_of(value, form), None
            if summary.nonfinite:
                is_given = code.stage in ("inputs", "targets")
                origin = None if is_given else inherited(code.reachable)
                origin = origin or self._new_origin(summary, code, model_call, what)
            self.remember(value, summary, origin)
        if origin is not None:
            origin.observations.append(self._count)
            code.reachable[origin] = None
        if (get_mask(x) is not None) != summary.has_mask:
            summary = summary._replace(has_mask=not summary.has_mask)
        return x, summary, origin

    def remember(self, x: Tensor, summary: Summary, origin: Origin | None) -> None:
        if not isinstance(x, np.generic):  # Those take no weak reference.
            self._known[id(x)] = _Known(
                weakref.ref(x), backend.part(Inspection).version(x), summary, origin
            )

    def nonfinite(self) -> set[int]:
        return {number for origin in self.origins for number in origin.observations}

    def _new_origin(
        self, summary: Summary, code: RunningCall, model_call: Call, what: str
    ) -> Origin:
        call, kinds = code.call or model_call, " and ".join(kinds_of_nonfinite(summary))
        cause, suspects = code.stage, suspects_among(code.reachable)
        if cause in ("inputs", "targets"):
            finding, suspects = f"The {what if cause == 'targets' else cause} hold {kinds}.", []
        elif (weight := _faulty_weight(code, summary)) is not None:
            cause, suspects = "weight", []
            finding = f"The weight `{weight.path}` is not finite, so `{call.path}` gives {kinds}."
        elif cause == "loss":
            finding = f"The loss of `{call.path}` makes {kinds} from finite values."
        else:
            finding = f"`{call.path}` makes {kinds} from finite values, in {what}."
        is_mild = is_only_minus_infinity(summary)
        self.origins.append(Origin(call, cause, finding, is_mild, suspects, []))
        return self.origins[-1]


def _faulty_weight(code: RunningCall, result: Summary) -> keras.Variable | None:
    for weight in list(code.read.values()):
        form: Any = owner_of(weight).describe(weight)
        summary = summary_of(stored_value(weight), form)
        # A fixed table of minus infinities is a mask, unless they show in the result.
        is_mask = not weight.trainable and is_only_minus_infinity(summary)
        if summary.nonfinite and (result.minus_infinity or not is_mask):
            return weight
    return None
