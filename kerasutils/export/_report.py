"""What an export tried and found."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np


class StatePart(NamedTuple):
    """One variable that a call writes, as an export takes it and hands it back.

    >>> part = ku.export.StatePart("count", "new_count", np.array(0))
    >>> {part.input: part.initial}
    {'count': array(0)}

    Attributes:
        input: The name of its input.
        output: The name of its output, which is the input of the next call.
        initial: The input of the first call: what the variable held when the model was exported.
    """

    input: str
    output: str
    initial: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False)
class ExportReport:
    """What `export_model` wrote, and how far it was verified. It prints as a few lines.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2, name="y")])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = ku.export_model(model, f"{folder}/m.onnx", np.ones((2, 3)), format="onnx")
    >>> report.inputs, report.outputs, report.largest_error < 1e-4
    (('x',), ('y',), True)

    Attributes:
        path: Where the artifact is.
        format: The name of its format.
        writer: The converter that wrote it.
        inputs: The names of the flat inputs, in order: the model's own, and then its state's.
        outputs: The names of the flat outputs, in the same order.
        state: A `StatePart` for each variable that a call writes, unless the file keeps it inside.
        probes: How many inputs the artifact answered as the model does.
        sizes: The sizes among those inputs, for each dynamic axis.
        largest_error: The largest difference seen, in the terms of `rtol`.
        evaluates_both_branches: Whether the artifact computes the untaken branch too.
        refuses: The empty or non-finite inputs on which the artifact fails, as `error_if` does.
        left_out: The sizes and values that were not compared, such as those that the model itself
            refuses, each with the reason.
        warnings: What could not be verified. Each is also raised as a `UserWarning`.
    """

    path: Path
    format: str
    writer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    probes: int
    sizes: dict[str, tuple[int, ...]]
    largest_error: float
    evaluates_both_branches: bool
    warnings: tuple[str, ...]
    state: tuple[StatePart, ...] = ()
    left_out: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"Exported {str(self.path)!r} as {self.format}, with {self.writer}.",
            f"Inputs: {', '.join(self.inputs)}. Outputs: {', '.join(self.outputs)}.",
            *(f"State: {part.output} is the next call's {part.input}." for part in self.state),
            f"Verified on {self.probes} inputs. The largest error is {self.largest_error:.1e}.",
            *(f"Sizes of {axis}: {as_runs(sizes)}." for axis, sizes in self.sizes.items()),
        ]
        if self.evaluates_both_branches:
            lines.append("It evaluates both branches of each conditional, and selects one.")
        if self.refuses:
            lines.append(f"It fails {'; '.join(self.refuses)}.")
        lines += (f"Left out: {reason}" for reason in self.left_out)
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def as_runs(sizes: Collection[int]) -> str:
    starts = [n for n in sorted(sizes) if n - 1 not in sizes]
    ends = [n for n in sorted(sizes) if n + 1 not in sizes]
    runs = zip(starts, ends, strict=True)
    return ", ".join(str(start) if start == end else f"{start} to {end}" for start, end in runs)
