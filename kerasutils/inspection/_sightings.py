"""Looking at each tensor once, and giving each non-finite one its origin."""

import dataclasses
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import get_mask, stored_value
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Description, Tensor
from kerasutils.inspection import _origins
from kerasutils.inspection._backward import Crossing
from kerasutils.inspection._origins import Cause, Origin
from kerasutils.inspection._records import Call, Summary, kinds_of_nonfinite
from kerasutils.inspection._summaries import summary_of
from kerasutils.inspection.portable import Inspection


@dataclasses.dataclass
class Code:
    """The body of a call that is running, or with no call, what lies around the model."""

    call: Call | None
    entry: Crossing
    at_hand: dict[Origin, None] = dataclasses.field(default_factory=dict)  # A set, in order.
    read: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    stage: Cause = "layer"  # What would be at fault for a new non-finite value.


class _Known(NamedTuple):
    tensor: weakref.ref  # Another tensor may take the id of one that was freed.
    version: object
    summary: Summary
    origin: Origin | None


class Sightings:
    def __init__(self, softened: Collection[int]) -> None:
        self.origins: list[Origin] = []
        self._softened, self._count = softened, 0
        self._known: dict[int, _Known] = {}

    def look(
        self, x: Any, form: Description, code: Code, model_call: Any, what: str
    ) -> tuple[Tensor, Summary, Origin | None]:
        """Give the tensor to go on with, its summary, and its origin if it is not finite."""
        self._count += 1
        if self._count in self._softened:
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
                origin = None if is_given else _origins.inherited(code.at_hand)
                origin = origin or self._new_origin(summary, code, model_call, what)
            self.remember(value, summary, origin)
        if origin is not None:
            origin.sightings.append(self._count)
            code.at_hand[origin] = None
        if (get_mask(x) is not None) != summary.has_mask:
            summary = summary._replace(has_mask=not summary.has_mask)
        return x, summary, origin

    def remember(self, x: Tensor, summary: Summary, origin: Origin | None) -> None:
        if not isinstance(x, np.generic):  # Those take no weak reference.
            self._known[id(x)] = _Known(
                weakref.ref(x), backend.part(Inspection).version(x), summary, origin
            )

    def nonfinite(self) -> set[int]:
        return {number for origin in self.origins for number in origin.sightings}

    def _new_origin(self, summary: Summary, code: Code, model_call: Call, what: str) -> Origin:
        call, kinds = code.call or model_call, " and ".join(kinds_of_nonfinite(summary))
        cause, suspects = code.stage, _origins.suspects_among(code.at_hand)
        if cause in ("inputs", "targets"):
            finding, suspects = f"The {what if cause == 'targets' else cause} hold {kinds}.", []
        elif (weight := _faulty_weight(code, summary)) is not None:
            cause, suspects = "weight", []
            finding = f"The weight `{weight.path}` is not finite, so `{call.path}` gives {kinds}."
        elif cause == "loss":
            finding = f"The loss of `{call.path}` makes {kinds} from finite values."
        else:
            finding = f"`{call.path}` makes {kinds} from finite values, in {what}."
        is_mild = _origins.is_only_minus_infinity(summary)
        self.origins.append(Origin(call, cause, finding, is_mild, suspects, []))
        return self.origins[-1]


def _faulty_weight(code: Code, result: Summary) -> keras.Variable | None:
    for weight in list(code.read.values()):
        form: Any = owner_of(weight).describe(weight)
        summary = summary_of(stored_value(weight), form)
        # A fixed table of minus infinities is a mask, unless they show in the result.
        is_mask = not weight.trainable and _origins.is_only_minus_infinity(summary)
        if summary.nonfinite and (result.minus_infinity or not is_mask):
            return weight
    return None
