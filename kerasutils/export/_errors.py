"""Saying why an export failed."""

import contextlib
import enum
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from kerasutils._compat.frames import is_library, module_of
from kerasutils._probing.advice import Advice, cause_of
from kerasutils._probing.batches import Batch
from kerasutils._probing.errors import (
    layer_of,
    notes_of,
    place_of,
    plain,
    reason_of,
    user_frames,
)
from kerasutils.backends.types import Writer
from kerasutils.export._matching import Mismatch

_USUAL_CAUSES = (
    "The usual causes are a size that a layer reads as a Python number, where `dim_size` and "
    "`shape_list` would keep it dynamic, and an op that the converter gets wrong. If the model "
    "never meets that size, declare those that it does in `sizes`."
)


class Stage(enum.IntEnum):
    TRACING = enum.auto()
    CONVERTING = enum.auto()
    LOADING = enum.auto()
    RUNNING = enum.auto()
    COMPARING = enum.auto()


class Setback(NamedTuple):
    """One attempt that failed."""

    error: Exception
    reach: tuple  # Larger for an attempt that got further.
    reason: str
    origin: str  # The layer and the user's line, as far as they are known.
    advice: Advice | None
    writer: Writer
    batch: Batch

    @classmethod
    def of(
        cls, error: Exception, stage: Stage, steps: int, writer: Writer, batch: Batch
    ) -> "Setback":
        """`steps` counts what went well in that stage."""
        lines = [line for _, line in user_frames(error)]
        reason, origin, advice = str(error), "", None
        if not isinstance(error, Mismatch):
            reason = "\n".join([*_our_words(error), reason_of(error), *notes_of(error)])
            layer, place = layer_of(error), place_of(error)
            origin = f"\nIn the layer `{layer.name}` ({type(layer).__name__})." if layer else ""
            origin += f"\nAt {place}" if place else ""
            advice = cause_of(error, is_export=True)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # A converter's frames may hold copies of the weights, while the next one makes its own.
            with contextlib.suppress(RuntimeError):  # One that is still running cannot be cleared.
                if is_library(module_of(frame)):
                    frame.clear()
        return cls(error, (stage, steps, lines), reason, origin, advice, writer, batch)

    @staticmethod
    def furthest(setbacks: Sequence["Setback"]) -> "Setback":
        """An earlier attempt may have tripped over something that a later one can convert."""
        return max(setbacks, key=lambda setback: setback.reach)

    @property
    def cause(self) -> BaseException | None:
        return self.error.__cause__ if isinstance(self.error, Mismatch) else self.error

    def as_error(self, format: str, blame: str) -> ValueError:
        """Give the converter's own words, with advice only if they show what to do."""
        if isinstance(self.error, Mismatch):
            causes = _USUAL_CAUSES if self.error.probe and self.error.probe.resized else ""
            return ValueError(" ".join(filter(None, [self.reason, blame, causes])))
        start = f"The model could not be converted to {format!r}. The converter said:"
        advice = f"\n{self.advice}" if self.advice else ""
        return ValueError(f"{start}\n{self.reason}{self.origin}{advice}")


def _our_words(error: Exception) -> list[str]:
    """A writer may say which op and layer a converter's error is about, as it passes that on."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = error.__cause__ is not None and module_of(frame).startswith("kerasutils.")
    return [plain(str(error))] if is_ours and str(error.__cause__) not in str(error) else []
