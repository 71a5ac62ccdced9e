"""The results of the checks, as data, as a terminal table and as HTML."""

import dataclasses
import html
import io
import re
from collections.abc import Iterator
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

Status = Literal["passed", "failed", "skipped", "xfailed"]

COLORS = {"passed": "green", "failed": "red", "skipped": "grey50", "xfailed": "dark_orange"}
_HTML_COLORS = {"passed": "#1a7f37", "failed": "#cf222e", "skipped": "#777", "xfailed": "#bc4c00"}


def plain(text: str) -> str:
    """Drop the escape codes that Keras puts in its errors, and any other control character."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x09\x0b-\x1f\x7f-\x9f]", "", text)


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of one check.

    >>> report = testing.layer_report(keras.layers.ReLU, np.ones((2, 3)), checks=["masks"])
    >>> report["masks"].status
    'passed'

    Attributes:
        name: The check's name.
        status: "passed", "failed", "skipped", or "xfailed" for an expected failure.
        message: What was seen, its likely cause and the fix; or why the check was skipped.
        error: The exception that the layer raised, if it raised one.
    """

    name: str
    status: Status
    message: str = ""
    error: BaseException | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The outcome of all the checks. It prints as a table, and shows as one in a notebook.

    >>> report = testing.layer_report(keras.layers.ReLU, np.ones((2, 3)), checks=["outputs"])
    >>> report.ok, [result.name for result in report]
    (True, ['outputs'])

    Attributes:
        layer: The name of the layer's class.
        backend: The backend that the checks ran on.
        results: One `Result` for each check. `report[name]` finds one.
    """

    layer: str
    backend: str
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        """The results whose status is "failed"."""
        return [result for result in self.results if result.status == "failed"]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    def _title(self) -> str:
        statuses = [result.status for result in self.results]
        counts = [f"{statuses.count(status)} {status}" for status in COLORS if status in statuses]
        return plain(f"{self.layer} on {self.backend}: {', '.join(counts)}")

    def __rich__(self) -> Table:
        table = Table("check", "result", title=Text(self._title()), title_justify="left")
        table.add_column("details", overflow="fold", min_width=30)
        for result in self.results:
            status = Text(result.status, COLORS[result.status])
            table.add_row(Text(result.name), status, Text(plain(result.message)))
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; white-space: pre-wrap; {}">{}</td>'.format
        rows = [
            cell("", html.escape(result.name))
            + cell(f"color: {_HTML_COLORS[result.status]}", result.status)
            + cell("", html.escape(plain(result.message)))
            for result in self.results
        ]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table><caption>{html.escape(self._title())}</caption>{body}</table>"
