"""A report as plain text."""

import io
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kerasutils.inspection import _layout
from kerasutils.inspection._layout import number_text, printable
from kerasutils.inspection._records import Call, Summary
from kerasutils.inspection._report import RunReport

_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEADERS = ("layer", "output", "min", "mean", "max", "values", "params", "gradient", "")
_NUMBERS = {"min", "mean", "max", "params", "gradient"}
_DEEPEST = 12  # Calls below this depth are indented no further.


def as_text(report: RunReport, max_rows: int | None) -> str:
    parts = [_table(_HEADERS, list(_call_rows(report, max_rows)))]
    sites, others = _layout.sites(report, max_rows)
    if sites:
        rows = [[s.kind, s.path, s.line, _bars(s.rows[:64]), s.text] for s in sites]
        table = _table(("control", "in", "line", "rows", "chose"), rows)
        parts.append(f"{table}\n… {others}" if others else table)
    lines = [f"{_layout.heading(report)}.", *_layout.remarks(report), *report.findings]
    return "\n\n".join([*parts, "\n".join(map(printable, lines))]).lstrip("\n")


def _call_rows(report: RunReport, max_rows: int | None) -> Iterator[list[str]]:
    lines: list[tuple[int, Call | str]] = []
    for is_shown, calls in _layout.stretches(report, max_rows):
        if is_shown:
            lines += [(call.depth, call) for call in calls]
        else:
            lines.append((min(call.depth for call in calls), _layout.folded_text(calls)))
    for (_, line), (first, rest) in zip(lines, _guides([d for d, _ in lines]), strict=True):
        if isinstance(line, str):
            yield [f"{first}… {line}"]
            continue
        outputs = [_output_cells(y) for y in line.outputs[: _layout.MOST_OUTPUTS]] or [[""] * 6]
        *cells, bad = outputs[0]
        parameters = f"{line.parameters:,}" if line.parameters else ""
        mark = f"{bad} ◀" if line.findings else bad
        name = f"{first}{line.name} ({line.kind})"
        yield [name, *cells, parameters, number_text(line.gradient_norm), mark.strip()]
        yield from ([rest, *cells, "", "", bad] for *cells, bad in outputs[1:])
        if len(line.outputs) > len(outputs):
            yield [rest, f"… {len(line.outputs) - len(outputs):,} more"]


def _guides(depths: list[int]) -> list[tuple[str, str]]:
    """Draw the tree's lines for each row: those before its name, and those of its further rows."""
    guides, goes_on = [], set[int]()  # The depths at which a later sibling follows.
    for depth in (min(depth, _DEEPEST) for depth in reversed(depths)):
        trunk = "".join("│ " if level in goes_on else "  " for level in range(1, depth))
        branch, below = ("├ ", "│ ") if depth in goes_on else ("└ ", "  ")
        guides.append((trunk + branch, trunk + below) if depth else ("", ""))
        goes_on = {level for level in goes_on if level < depth} | {depth}
    return guides[::-1]


def _output_cells(y: Summary) -> list[str]:
    halved = [a + b for a, b in zip(y.histogram[::2], y.histogram[1::2], strict=True)]
    numbers = map(number_text, (y.min, y.mean, y.max))
    return [_layout.form_text(y), *numbers, _bars(halved), _layout.nonfinite_text(y)]


def _bars(counts: Sequence[int]) -> str:
    return "".join(_BLOCKS[height] for height in _layout.heights(counts, len(_BLOCKS) - 1))


def _table(headers: Sequence[str], rows: list[list[str]]) -> str:
    """Align the rows, without the columns that are empty in all of them."""
    rows = [[*row, *[""] * (len(headers) - len(row))] for row in rows]
    used = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    columns = [
        Column(headers[i], justify="right" if headers[i] in _NUMBERS else "left") for i in used
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(row[i])) for i in used))  # `Text` is never read as markup.
    # So wide that no name is cut.
    console = Console(
        file=(out := io.StringIO()), width=10_000, color_system=None, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
