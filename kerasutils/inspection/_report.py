"""What `inspect_run` gives."""

import dataclasses
from typing import Any

from kerasutils._core.arguments import as_int
from kerasutils.inspection._records import Call, Choice

_ROWS = 60


@dataclasses.dataclass(eq=False, repr=False)
class RunReport:
    """What happened in one run. It prints as a tree, and shows as HTML in a notebook.

    >>> report = ku.inspect_run(keras.layers.Dense(4), np.ones((2, 3)))
    >>> report.calls[0].parameters, report.calls[0].outputs[0].shape, report.first_nonfinite
    (16, (2, 4), None)

    Attributes:
        calls: Each layer call and watched value, in the order that it began.
        outputs: For each name in `keep`, a list with the result of each call, as NumPy arrays.
        control: What each conditional, loop and route chose, in the order that it began.
        first_nonfinite: The innermost call that first made NaN or infinity from finite values, or
            None. It is the model's own call if the inputs, the targets or the loss are at fault.
        cause: What is at fault there: "layer", "weight", "inputs", "targets" or "loss", or None.
        loss: The value of the compiled loss, if it was computed.
        first_nonfinite_gradient: The call whose backward pass first made one from a finite loss,
            or None.
        weights_without_gradient: The paths of the trainable weights whose gradient is missing or
            all zeros, if the loss was differentiated.
        failed: In the report that an error carries, the innermost call that raised it.
    """

    calls: list[Call]
    outputs: dict[str, list[Any]]
    control: list[Choice]
    first_nonfinite: Call | None = None
    cause: str | None = None
    loss: float | None = None
    first_nonfinite_gradient: Call | None = None
    weights_without_gradient: list[str] = dataclasses.field(default_factory=list)
    failed: Call | None = None

    @property
    def findings(self) -> list[str]:
        """What went wrong, as sentences: the forward pass, the backward pass, then any error."""
        blamed = self.first_nonfinite, self.first_nonfinite_gradient, self.failed
        return [text for call in dict.fromkeys(blamed) if call for text in call.findings]

    def to_text(self, max_rows: int | None = _ROWS) -> str:
        """Draw the tree of calls. Past `max_rows`, the deepest and the middle ones are folded."""
        from kerasutils.inspection._terminal import as_text  # Keeps the import light.

        return as_text(self, _limit(max_rows))

    def to_html(self, max_rows: int | None = _ROWS) -> str:
        """Draw the same as HTML, which needs no script. A click opens the folded calls."""
        from kerasutils.inspection._html import as_html

        return as_html(self, _limit(max_rows))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()


def _limit(max_rows: int | None) -> int | None:
    return None if max_rows is None else as_int(max_rows, "max_rows", minimum=1)
