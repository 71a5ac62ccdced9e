"""What `inspect_run` gives: plain records, none of which holds a tensor."""

import dataclasses
from typing import Any, NamedTuple

from kerasutils._core.arguments import as_int


class Summary(NamedTuple):
    """One tensor, in a few numbers.

    >>> (y,) = ku.inspect_run(keras.layers.Identity(), [1.0, 3.0, np.nan]).calls[0].outputs
    >>> y.shape, y.dtype, y.min, y.max, y.mean, y.nonfinite
    ((3,), 'float32', 1.0, 3.0, 2.0, 1)

    Attributes:
        shape: Its shape. A ragged axis is None.
        dtype: The name of its dtype.
        min: The least of its finite values. Like `max` and `mean`, it is None if there is none.
        max: The greatest of its finite values.
        mean: The mean of its finite values.
        nonfinite: How many of its values are NaN or infinite.
        nan: How many are NaN.
        minus_infinity: How many are minus infinity.
        has_mask: Whether it carries a Keras mask.
        histogram: Counts in equal bins from `min` to `max`, of at most 4,096 of its values.
    """

    shape: tuple[int | None, ...]
    dtype: str
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nonfinite: int = 0
    nan: int = 0
    minus_infinity: int = 0
    has_mask: bool = False
    histogram: tuple[int, ...] = ()


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer, or one value passed to `watch`.

    >>> model = keras.Sequential([keras.layers.Dense(4, name="wide")], name="net")
    >>> call = ku.inspect_run(model, np.ones((2, 3))).calls[1]
    >>> call.path, call.kind, call.depth, call.parameters
    ('net/wide', 'Dense', 1, 16)

    Attributes:
        name: The layer's name.
        path: The names of the calls that lead here, joined by "/".
        kind: The name of the layer's class, or "watch".
        depth: How many calls lie around this one.
        parameters: How many numbers the layer's own weights hold, without its sublayers'.
        inputs: A `Summary` of each tensor among its arguments.
        outputs: A `Summary` of each tensor in its result. There are none if it raised.
        gradient_norm: The L2 norm of the gradients of its trainable weights, with its sublayers'.
            It is None if it has none, or if nothing was differentiated.
        findings: What the report blames on this call, as sentences.
    """

    name: str
    path: str
    kind: str
    depth: int
    parameters: int = 0
    inputs: list[Summary] = dataclasses.field(default_factory=list, repr=False)
    outputs: list[Summary] = dataclasses.field(default_factory=list, repr=False)
    gradient_norm: float | None = None
    findings: list[str] = dataclasses.field(default_factory=list)


class Choice(NamedTuple):
    """What the data chose at one conditional, loop or route.

    >>> root = keras.layers.Lambda(lambda x: ku.smart_route(x > 0, [None, keras.ops.sqrt], x))
    >>> (choice,) = ku.inspect_run(root, [4.0, -1.0, 9.0]).control
    >>> choice.kind, choice.value
    ('route', (1, 2))

    Attributes:
        kind: "cond", "loop" or "route".
        path: The path of the call that it ran in.
        value: For a conditional, True or False, or the number of the branch where there are more.
            For a loop, the steps that it took. For a route, the rows that each branch got.
        line: The file and line of its code, as "file:line".
    """

    kind: str
    path: str
    value: Any
    line: str


def kinds_of_nonfinite(summary: Summary) -> dict[str, int]:
    """Count those of NaN, inf and -inf that a tensor holds."""
    plus = summary.nonfinite - summary.nan - summary.minus_infinity
    counts = {"NaN": summary.nan, "inf": plus, "-inf": summary.minus_infinity}
    return {kind: count for kind, count in counts.items() if count}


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
        from kerasutils.inspection._display import as_text  # Keeps the import light.

        return as_text(self, _limit(max_rows))

    def to_html(self, max_rows: int | None = _ROWS) -> str:
        """Draw the same as HTML, which needs no script. A click opens the folded calls."""
        from kerasutils.inspection._display import as_html

        return as_html(self, _limit(max_rows))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()


def _limit(max_rows: int | None) -> int | None:
    return None if max_rows is None else as_int(max_rows, "max_rows", minimum=1)
