"""Showing a report as plain text and as HTML."""

import collections
import html
import io
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kerasutils.inspection._report import Call, Choice, RunReport, Summary, kinds_of_nonfinite

_MOST_OUTPUTS = 4  # Of one call.
_MOST_NAMES = 8
_MOST_SITES = 16


def _stretches(report: RunReport, max_rows: int | None) -> Iterator[tuple[bool, list[Call]]]:
    """Cut the calls into stretches, each with whether it is shown or folded away."""
    fits = max_rows is None or sum(map(_rows, report.calls)) <= max_rows
    shown = set(report.calls) if fits else _chosen(report, max_rows or 0)
    for is_shown, stretch in itertools.groupby(report.calls, shown.__contains__):
        calls = list(stretch)
        yield is_shown or len(calls) == 1, calls  # A line that says "1 more" saves nothing.


def _rows(call: Call) -> int:
    return min(len(call.outputs), _MOST_OUTPUTS + 1) or 1


def _chosen(report: RunReport, count: int) -> set[Call]:
    """Choose the blamed calls with what surrounds them, then the others level by level."""
    parents: dict[Call, Call | None] = {}
    children: dict[Call | None, list[Call]] = collections.defaultdict(list)
    running: list[Call] = []
    for call in report.calls:
        running[call.depth :] = [call]
        parents[call] = running[-2] if call.depth else None
        children[parents[call]].append(call)

    chosen: set[Call] = set()
    for blamed in (report.first_nonfinite, report.first_nonfinite_gradient, report.failed):
        while blamed is not None:
            siblings = children[parents[blamed]]
            position = siblings.index(blamed)
            chosen.update(siblings[max(position - 2, 0) : position + 2])
            blamed = parents[blamed]
    # A call that made others needs one more row, to say how many are folded.
    level, room = [children[None]], count - sum(_rows(call) + (call in children) for call in chosen)
    while level and room > 0:
        for siblings in level:
            # From both ends inwards, since the middle of a long row is mostly repeats.
            inwards = itertools.chain.from_iterable(zip(siblings, siblings[::-1], strict=True))
            for call in inwards:
                if room > 0 and call not in chosen:
                    chosen.add(call)
                    room -= _rows(call) + (call in children)
        level = [children[call] for siblings in level for call in siblings if call in children]
    return chosen


def _folded_text(calls: list[Call]) -> str:
    bad = sum(any(y.nonfinite for y in call.outputs) for call in calls)
    return f"{len(calls):,} more calls" + (f", {bad:,} not finite" if bad else "")


def _printable(text: str) -> str:
    """Spell out each character that a terminal would obey, or that would not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _number_text(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "" if value is None else "NaN"
    return str(value) if isinstance(value, int) and abs(value) < 10**7 else f"{value:.3g}"


def _form_text(summary: Summary) -> str:
    return f"{summary.dtype} {summary.shape}" + (" masked" if summary.has_mask else "")


def _nonfinite_text(summary: Summary) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds_of_nonfinite(summary).items())


def _heights(counts: Sequence[int], top: int) -> list[int]:
    """Scale counts to at most `top`, so that only zero has no height."""
    most = max(counts, default=0) or 1
    return [math.ceil(count / most * top) for count in counts]


def _heading(report: RunReport) -> str:
    parts = [_counted(len(report.calls), "call")]
    if report.loss is not None:
        parts.append(f"loss {_number_text(report.loss)}")
    if not report.findings:
        parts.append("no non-finite value to blame")
    return ", ".join(parts)


def _remarks(report: RunReport) -> list[str]:
    if not (paths := report.weights_without_gradient):
        return []
    more = f" and {len(paths) - _MOST_NAMES:,} more" if len(paths) > _MOST_NAMES else ""
    return [f"No gradient, or only zeros: {', '.join(paths[:_MOST_NAMES])}{more}."]


class Site(NamedTuple):
    """All that one conditional, loop or route chose."""

    kind: str
    path: str
    line: str
    text: str
    rows: list[int]  # For a route, what each branch got in all.


def _sites(report: RunReport, max_rows: int | None) -> tuple[list[Site], str]:
    """Give the sites to show, and the words for any others."""
    groups: dict[tuple, list[Choice]] = collections.defaultdict(list)
    for choice in report.control:
        groups[choice.kind, choice.path, choice.line].append(choice)
    found = [_site(group) for group in groups.values()]
    if max_rows is None or len(found) <= _MOST_SITES:
        return found, ""
    return found[:_MOST_SITES], f"{len(found) - _MOST_SITES:,} more are in `control`"


def _site(choices: list[Choice]) -> Site:
    first, values, rows = choices[0], [choice.value for choice in choices], []
    if first.kind == "route":
        rows = [sum(column) for column in itertools.zip_longest(*values, fillvalue=0)]
        few = len(rows) <= _MOST_NAMES
        each = ", ".join(map(str, rows)) if few else f"{min(rows)} to {max(rows)} for each"
        text = f"{_counted(sum(rows), 'row')}: {each}"
    elif first.kind == "loop":
        low = f"{min(values)} to " if min(values) < max(values) else ""
        text = low + _counted(max(values), "step")
    else:
        counts = collections.Counter(
            str(v) if isinstance(v, bool) else f"branch {v}" for v in values
        )
        is_one = len(counts) == 1
        text = ", ".join(name if is_one else f"{name} ({n})" for name, n in counts.items())
    again = f", in {len(choices):,} runs" if len(choices) > 1 else ""
    return Site(first.kind, first.path, os.path.basename(first.line), text + again, rows)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEADERS = ("layer", "output", "min", "mean", "max", "values", "params", "gradient", "")
_NUMBERS = {"min", "mean", "max", "params", "gradient"}
_DEEPEST = 12  # Calls below this depth are indented no further.


def as_text(report: RunReport, max_rows: int | None) -> str:
    parts = [_table(_HEADERS, list(_call_rows(report, max_rows)))]
    sites, others = _sites(report, max_rows)
    if sites:
        rows = [[s.kind, s.path, s.line, _bars(s.rows[:64]), s.text] for s in sites]
        table = _table(("control", "in", "line", "rows", "chose"), rows)
        parts.append(f"{table}\n… {others}" if others else table)
    lines = [f"{_heading(report)}.", *_remarks(report), *report.findings]
    return "\n\n".join([*parts, "\n".join(map(_printable, lines))]).lstrip("\n")


def _call_rows(report: RunReport, max_rows: int | None) -> Iterator[list[str]]:
    lines: list[tuple[int, Call | str]] = []
    for is_shown, calls in _stretches(report, max_rows):
        if is_shown:
            lines += [(call.depth, call) for call in calls]
        else:
            lines.append((min(call.depth for call in calls), _folded_text(calls)))
    for (_, line), (first, rest) in zip(lines, _guides([d for d, _ in lines]), strict=True):
        if isinstance(line, str):
            yield [f"{first}… {line}"]
            continue
        outputs = [_output_cells(y) for y in line.outputs[:_MOST_OUTPUTS]] or [[""] * 6]
        *cells, bad = outputs[0]
        parameters = f"{line.parameters:,}" if line.parameters else ""
        mark = f"{bad} ◀" if line.findings else bad
        name = f"{first}{line.name} ({line.kind})"
        yield [name, *cells, parameters, _number_text(line.gradient_norm), mark.strip()]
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
    numbers = map(_number_text, (y.min, y.mean, y.max))
    return [_form_text(y), *numbers, _bars(halved), _nonfinite_text(y)]


def _bars(counts: Sequence[int]) -> str:
    return "".join(_BLOCKS[height] for height in _heights(counts, len(_BLOCKS) - 1))


def _table(headers: Sequence[str], rows: list[list[str]]) -> str:
    """Align the rows, without the columns that are empty in all of them."""
    rows = [[*row, *[""] * (len(headers) - len(row))] for row in rows]
    used = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    columns = [
        Column(headers[i], justify="right" if headers[i] in _NUMBERS else "left") for i in used
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(row[i])) for i in used))  # `Text` is never read as markup.
    # So wide that no name is cut.
    console = Console(
        file=(out := io.StringIO()), width=10_000, color_system=None, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


_MOST_FOLDED = 2000  # Rows behind a click. More would only swell the notebook.

# Each row is a grid of its own, since a table's rows cannot lie in a `details` element.
_STYLE = """
.ku-run{font:12px/1.7 ui-monospace,Menlo,Consolas,monospace;overflow-x:auto}
.ku-run p{margin:.2em 0;font:inherit}
.ku-run section{margin-top:.8em;width:max-content}
.ku-run .row{display:grid;gap:0 1.5ch;grid-template-columns:var(--columns);margin:0;
border-bottom:1px solid #8882}
.ku-run .row:hover{background:#8882}
.ku-run .row>span{overflow-wrap:anywhere}
.ku-run .calls .row>:is(:nth-child(n+3):nth-child(-n+5),:nth-child(7),:nth-child(8)){
text-align:right}
.ku-run .head{font-weight:bold;border-bottom-color:#888}
.ku-run .blamed{background:#e5484d26}
.ku-run .bad{color:#e5484d;font-weight:bold}
.ku-run i,.ku-run summary{opacity:.65;font-style:normal}
.ku-run summary{cursor:pointer;display:list-item}
.ku-run svg{fill:#4c8dd6;vertical-align:middle;border-bottom:1px solid #8886}
"""


def as_html(report: RunReport, max_rows: int | None) -> str:
    lines = [
        f"<p>{_text(_heading(report))}.</p>",
        *(f'<p class="bad">{_text(finding)}</p>' for finding in report.findings),
        *(f"<p>{_text(remark)}</p>" for remark in _remarks(report)),
        _calls(report, max_rows),
        _control(report, max_rows),
    ]
    return f'<div class="ku-run"><style>{_STYLE}</style>{"".join(lines)}</div>'


def _calls(report: RunReport, max_rows: int | None) -> str:
    has_gradients = any(call.gradient_norm is not None for call in report.calls)
    headers = ["" if name == "gradient" and not has_gradients else name for name in _HEADERS]
    rows, room = [_row(headers, "head")], _MOST_FOLDED
    for is_shown, calls in _stretches(report, max_rows):
        if is_shown:
            rows += map(_call, calls)
            continue
        inner, room = calls[:room], max(room - len(calls), 0)
        rest = f"<p>{len(calls) - len(inner):,} more are in `calls`</p>" * (len(inner) < len(calls))
        indent = _indent(min(call.depth for call in calls))
        summary = f'<summary style="{indent}">{_folded_text(calls)}</summary>'
        rows.append(f"<details>{summary}{''.join(map(_call, inner))}{rest}</details>")
    names = _width((2 * c.depth + len(c.name) + 1 + len(c.kind) for c in report.calls), 48)
    forms = _width((len(_form_text(y)) for c in report.calls for y in c.outputs), 36)
    gradients = "9ch" if has_gradients else "0"
    columns = f"{names} {forms} 9ch 9ch 9ch 66px 11ch {gradients} 18ch"
    return f'<section class="calls" style="--columns:{columns}">{"".join(rows)}</section>'


def _call(call: Call) -> str:
    name = (
        f'<span style="display:block;{_indent(call.depth)}" title="{_text(call.path)}">'
        f"{_text(call.name)} <i>{_text(call.kind)}</i></span>"
    )
    outputs = [_output(y) for y in call.outputs[:_MOST_OUTPUTS]]
    if len(call.outputs) > len(outputs):
        outputs.append([f"{len(call.outputs) - len(outputs):,} more", *[""] * 5])
    *cells, bad = ["<br>".join(column) for column in zip(*outputs, strict=True)] or [""] * 6
    norm = _number_text(call.gradient_norm)
    own = (
        f"{call.parameters:,}" if call.parameters else "",
        norm if math.isfinite(call.gradient_norm or 0) else f'<span class="bad">{norm}</span>',
    )
    return _row([name, *cells, *own, bad], "blamed" if call.findings else "")


def _output(y: Summary) -> list[str]:
    numbers = map(_number_text, (y.min, y.mean, y.max))
    bad = f'<span class="bad">{_nonfinite_text(y)}</span>' if y.nonfinite else ""
    return [_text(_form_text(y)), *numbers, _svg_bars(y.histogram, 64, 14), bad]


def _control(report: RunReport, max_rows: int | None) -> str:
    sites, others = _sites(report, max_rows)
    if not sites:
        return ""
    rows = [_row(("control", "in", "line", "chose"), "head")]
    for site in sites:
        bars = _svg_bars(site.rows, min(20 * len(site.rows), 384), 32)
        chose = f"{bars}<br>{_text(site.text)}" if bars else _text(site.text)
        rows.append(_row([site.kind, _text(site.path), _text(site.line), chose]))
    paths, lines = (
        _width((len(s.path) for s in sites), 48),
        _width((len(s.line) for s in sites), 32),
    )
    rest = f"<p>{others}</p>" if others else ""
    return f'<section style="--columns:8ch {paths} {lines} 56ch">{"".join(rows)}{rest}</section>'


def _svg_bars(counts: Sequence[int], width: int, height: int) -> str:
    if not counts:
        return ""
    bars = (f"M{i} {height}v-{h}h.8v{h}" for i, h in enumerate(_heights(counts, height)) if h)
    return (
        f'<svg width="{width}" height="{height}" viewBox="0 0 {len(counts)} {height}" '
        f'preserveAspectRatio="none"><path d="{"".join(bars)}"/></svg>'
    )


def _row(cells: Iterable[str], style: str = "") -> str:
    return f'<div class="row {style}">{"".join(f"<span>{cell}</span>" for cell in cells)}</div>'


def _indent(depth: int) -> str:
    return f"padding-left:{2 * min(depth, 12)}ch"


def _width(lengths: Iterable[int], most: int) -> str:
    return f"{min(max([6, *lengths]) + 1, most)}ch"


def _text(text: str) -> str:
    return html.escape(_printable(text))
