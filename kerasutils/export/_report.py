"""What an export tried and found."""

import dataclasses
from pathlib import Path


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
        inputs: The names of the flat inputs, in order.
        outputs: The names of the flat outputs, in order.
        probes: How many inputs the artifact answered as the model does.
        sizes: The sizes among those inputs, for each dynamic axis.
        largest_error: The largest difference seen, as a share of that output's largest value.
        evaluates_both_branches: Whether the artifact computes the untaken branch too.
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

    def __repr__(self) -> str:
        lines = [
            f"Exported {str(self.path)!r} as {self.format}, with {self.writer}.",
            f"Inputs: {', '.join(self.inputs)}. Outputs: {', '.join(self.outputs)}.",
            f"Verified on {self.probes} inputs. The largest error is {self.largest_error:.1e}.",
            *(f"Sizes of {axis}: {_as_runs(sizes)}." for axis, sizes in self.sizes.items()),
        ]
        if self.evaluates_both_branches:
            lines.append("It evaluates both branches of each conditional, and selects one.")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def _as_runs(sizes: tuple[int, ...]) -> str:
    starts = [n for n in sizes if n - 1 not in sizes]
    ends = [n for n in sizes if n + 1 not in sizes]
    runs = zip(starts, ends, strict=True)
    return ", ".join(str(start) if start == end else f"{start} to {end}" for start, end in runs)
