"""A report as HTML, with no script and no colour that needs a light or a dark page."""

import html
import math
from collections.abc import Iterable, Sequence

from kerasutils.inspection import _layout
from kerasutils.inspection._layout import number_text
from kerasutils.inspection._records import Call, Summary
from kerasutils.inspection._report import RunReport

_MOST_FOLDED = 2000  # Rows behind a click. More would only swell the notebook.
_HEADERS = ("layer", "output", "min", "mean", "max", "values", "params", "gradient", "")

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
        f"<p>{_text(_layout.heading(report))}.</p>",
        *(f'<p class="bad">{_text(finding)}</p>' for finding in report.findings),
        *(f"<p>{_text(remark)}</p>" for remark in _layout.remarks(report)),
        _calls(report, max_rows),
        _control(report, max_rows),
    ]
    return f'<div class="ku-run"><style>{_STYLE}</style>{"".join(lines)}</div>'


def _calls(report: RunReport, max_rows: int | None) -> str:
    has_gradients = any(call.gradient_norm is not None for call in report.calls)
    headers = ["" if name == "gradient" and not has_gradients else name for name in _HEADERS]
    rows, room = [_row(headers, "head")], _MOST_FOLDED
    for is_shown, calls in _layout.stretches(report, max_rows):
        if is_shown:
            rows += map(_call, calls)
            continue
        inner, room = calls[:room], max(room - len(calls), 0)
        rest = f"<p>{len(calls) - len(inner):,} more are in `calls`</p>" * (len(inner) < len(calls))
        indent = _indent(min(call.depth for call in calls))
        summary = f'<summary style="{indent}">{_layout.folded_text(calls)}</summary>'
        rows.append(f"<details>{summary}{''.join(map(_call, inner))}{rest}</details>")
    names = _width((2 * c.depth + len(c.name) + 1 + len(c.kind) for c in report.calls), 48)
    forms = _width((len(_layout.form_text(y)) for c in report.calls for y in c.outputs), 36)
    gradients = "9ch" if has_gradients else "0"
    columns = f"{names} {forms} 9ch 9ch 9ch 66px 11ch {gradients} 18ch"
    return f'<section class="calls" style="--columns:{columns}">{"".join(rows)}</section>'


def _call(call: Call) -> str:
    name = (
        f'<span style="display:block;{_indent(call.depth)}" title="{_text(call.path)}">'
        f"{_text(call.name)} <i>{_text(call.kind)}</i></span>"
    )
    outputs = [_output(y) for y in call.outputs[: _layout.MOST_OUTPUTS]]
    if len(call.outputs) > len(outputs):
        outputs.append([f"{len(call.outputs) - len(outputs):,} more", *[""] * 5])
    *cells, bad = ["<br>".join(column) for column in zip(*outputs, strict=True)] or [""] * 6
    norm = number_text(call.gradient_norm)
    own = (
        f"{call.parameters:,}" if call.parameters else "",
        norm if math.isfinite(call.gradient_norm or 0) else f'<span class="bad">{norm}</span>',
    )
    return _row([name, *cells, *own, bad], "blamed" if call.findings else "")


def _output(y: Summary) -> list[str]:
    numbers = map(number_text, (y.min, y.mean, y.max))
    bad = f'<span class="bad">{_layout.nonfinite_text(y)}</span>' if y.nonfinite else ""
    return [_text(_layout.form_text(y)), *numbers, _bars(y.histogram, 64, 14), bad]


def _control(report: RunReport, max_rows: int | None) -> str:
    sites, others = _layout.sites(report, max_rows)
    if not sites:
        return ""
    rows = [_row(("control", "in", "line", "chose"), "head")]
    for site in sites:
        bars = _bars(site.rows, min(20 * len(site.rows), 384), 32)
        chose = f"{bars}<br>{_text(site.text)}" if bars else _text(site.text)
        rows.append(_row([site.kind, _text(site.path), _text(site.line), chose]))
    paths, lines = (
        _width((len(s.path) for s in sites), 48),
        _width((len(s.line) for s in sites), 32),
    )
    rest = f"<p>{others}</p>" if others else ""
    return f'<section style="--columns:8ch {paths} {lines} 56ch">{"".join(rows)}{rest}</section>'


def _bars(counts: Sequence[int], width: int, height: int) -> str:
    if not counts:
        return ""
    bars = (
        f"M{i} {height}v-{h}h.8v{h}" for i, h in enumerate(_layout.heights(counts, height)) if h
    )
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
    return html.escape(_layout.printable(text))
