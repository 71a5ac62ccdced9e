"""What both displays show, and in which words."""

import collections
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kerasutils.inspection._records import Call, Choice, Summary, kinds_of_nonfinite
from kerasutils.inspection._report import RunReport

MOST_OUTPUTS = 4  # Of one call.
_MOST_NAMES = 8
_MOST_SITES = 16


def stretches(report: RunReport, max_rows: int | None) -> Iterator[tuple[bool, list[Call]]]:
    """Cut the calls into stretches, each with whether it is shown or folded away."""
    fits = max_rows is None or sum(map(_rows, report.calls)) <= max_rows
    shown = set(report.calls) if fits else _chosen(report, max_rows or 0)
    for is_shown, stretch in itertools.groupby(report.calls, shown.__contains__):
        calls = list(stretch)
        yield is_shown or len(calls) == 1, calls  # A line that says "1 more" saves nothing.


def _rows(call: Call) -> int:
    return min(len(call.outputs), MOST_OUTPUTS + 1) or 1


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


def folded_text(calls: list[Call]) -> str:
    bad = sum(any(y.nonfinite for y in call.outputs) for call in calls)
    return f"{len(calls):,} more calls" + (f", {bad:,} not finite" if bad else "")


def printable(text: str) -> str:
    """Spell out each character that a terminal would obey, or that would not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number_text(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "" if value is None else "NaN"
    return str(value) if isinstance(value, int) and abs(value) < 10**7 else f"{value:.3g}"


def form_text(summary: Summary) -> str:
    return f"{summary.dtype} {summary.shape}" + (" masked" if summary.has_mask else "")


def nonfinite_text(summary: Summary) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds_of_nonfinite(summary).items())


def heights(counts: Sequence[int], top: int) -> list[int]:
    """Scale counts to at most `top`, so that only zero has no height."""
    most = max(counts, default=0) or 1
    return [math.ceil(count / most * top) for count in counts]


def heading(report: RunReport) -> str:
    parts = [_counted(len(report.calls), "call")]
    if report.loss is not None:
        parts.append(f"loss {number_text(report.loss)}")
    if not report.findings:
        parts.append("no non-finite value to blame")
    return ", ".join(parts)


def remarks(report: RunReport) -> list[str]:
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


def sites(report: RunReport, max_rows: int | None) -> tuple[list[Site], str]:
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
