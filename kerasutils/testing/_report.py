"""The results of the checks, as data, as a terminal table and as HTML."""

import dataclasses
import html
import io
from collections.abc import Iterator
from typing import Literal

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from kerasutils._probing.errors import plain

Status = Literal["passed", "failed", "skipped", "xfailed"]

COLORS = {"passed": "green", "failed": "red", "skipped": "grey50", "xfailed": "dark_orange"}
_HTML_COLORS = {"passed": "#1a7f37", "failed": "#cf222e", "skipped": "#777", "xfailed": "#bc4c00"}


def _as_text(table: object) -> str:
    text = io.StringIO()
    Console(file=text, width=100, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().rstrip()


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of one check.

    >>> report = testing.layer_report(keras.layers.ReLU, np.ones((2, 3)), checks=["masks"])
    >>> report["masks"].status
    'passed'

    Attributes:
        name: The check's name.
        status: "passed", "failed", "skipped", or "xfailed" for an expected failure.
        message: What was seen, with its cause and fix if they are known; why it was skipped; or
            for a pass, any size that the layer itself refused.
        error: The exception that the layer raised, if it raised one.
        layer: The layer that was checked, as its report names it.
    """

    name: str
    status: Status
    message: str = ""
    error: BaseException | None = None
    layer: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The outcome of all the checks. It prints as a table, and shows as one in a notebook.

    >>> report = testing.layer_report(keras.layers.ReLU, np.ones((2, 3)), checks=["outputs"])
    >>> report.ok, [result.name for result in report]
    (True, ['outputs'])

    Attributes:
        layer: The name of the layer's class, or in a model the layer's own name.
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
        return _as_text(self)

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


@dataclasses.dataclass(frozen=True, repr=False)
class ModelReport:
    """The outcome of the checks of a model's custom layers, and last of the model itself.

    >>> model = keras.Sequential([keras.layers.ReLU()], name="tiny")
    >>> report = testing.model_report(model, np.ones((2, 3)), checks=["outputs"])
    >>> report.ok, report["tiny"]["outputs"].status
    (True, 'passed')

    Attributes:
        reports: One `Report` for each distinct layer, innermost first. `report[name]` finds one by
            the name of any layer that it stands for.
    """

    reports: tuple[Report, ...]

    @property
    def failures(self) -> list[Result]:
        """The results whose status is "failed". Each names its `layer`."""
        return [failure for report in self.reports for failure in report.failures]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    def __iter__(self) -> Iterator[Report]:
        return iter(self.reports)

    def __getitem__(self, name: str) -> Report:
        return {own: r for r in self.reports for own in (*r.layer.split(", "), r.layer)}[name]

    def __rich__(self) -> Group:
        return Group(*(Text(report._title()) if report.ok else report for report in self.reports))

    def __repr__(self) -> str:
        return _as_text(self)

    def _repr_html_(self) -> str:
        return "".join(report._repr_html_() for report in self.reports)
