"""Printing what the `check` command found."""

import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kerasutils.testing import Result
from kerasutils.testing.runner import COLORS, Findings, plain


def as_json(findings: Findings) -> str:
    results = [
        {
            "layer": layer,
            "backend": backend,
            "check": r.name,
            "status": r.status,
            "message": plain(r.message),
        }
        for layer, columns in findings.results.items()
        for backend, column in columns.items()
        for r in column
    ]
    whole = {"ok": findings.ok, "results": results, "without_case": findings.without_case}
    return json.dumps(whole, indent=2)


def print_findings(findings: Findings) -> None:
    console = Console(highlight=False)
    for layer, columns in findings.results.items():
        statuses = [result.status for column in columns.values() for result in column]
        if len(findings.results) > 1 and "failed" not in statuses:
            counts = [
                f"{statuses.count(status)} {status}" for status in COLORS if status in statuses
            ]
            console.print(Text(plain(layer), "bold") + Text(f": {', '.join(counts)}", "not bold"))
        else:
            _print_table(console, layer, columns, with_skips=len(findings.results) == 1)
    if findings.without_case:
        names = plain(", ".join(findings.without_case))
        console.print(Text(f"\nPublic layers with no case: {names}"), soft_wrap=True)


def _print_table(
    console: Console, title: str, columns: dict[str, list[Result]], with_skips: bool
) -> None:
    rows: dict[str, dict[str, Text]] = {}
    notes: dict[tuple[str, str, str], list[str]] = {}
    for backend, column in columns.items():
        for result in column:
            rows.setdefault(result.name, {})[backend] = Text(result.status, COLORS[result.status])
            if result.message and (with_skips or result.status != "skipped"):
                notes.setdefault((result.name, result.status, result.message), []).append(backend)
    table = Table("check", *columns)
    for name, cells in rows.items():
        table.add_row(name, *(cells.get(backend, "") for backend in columns))
    console.print(Text(plain(title), "bold"), table, sep="\n")
    for (name, status, message), backends in notes.items():
        heading = Text(f"{name} {status} on {', '.join(backends)}: ", COLORS[status])
        console.print(heading + Text(f"{plain(message)}\n", "default"), soft_wrap=True)
