"""The `check` command: check layers on every installed backend, and print what was found."""

import argparse
import contextlib
import functools
import json
import math
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from kerasutils.testing import Result
from kerasutils.testing.runner import (
    CHECK_NAMES,
    COLORS,
    FRAMEWORKS,
    ON_REQUEST,
    Findings,
    WrongCall,
    check_on_backends,
    plain,
)

_MAX_ELEMENTS = 10**8
_DTYPES = ("float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8", "bool")
_JOB = ("target", "example", "imports", "packages", "shape", "dtype", "arguments", "dynamic_axis")


def add_command(commands: Any) -> None:
    parser = commands.add_parser("check", help="check layers or a model on every installed backend")
    parser.add_argument(
        "target",
        help="a class, as module:Layer or file.py:Layer; a module or a file with a list named "
        "CASES, or module:NAME for another list; or a .keras file",
    )

    def repeated(group: Any, flag: str, help: str, **options: Any) -> None:
        group.add_argument(flag, action="append", default=[], help=help, **options)

    group = parser.add_argument_group("for a class")
    repeated(group, "--shape", "as in 4,16,32; repeat it for a list of inputs", type=_shape)
    group.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: %(default)s")
    repeated(
        group,
        "--arg",
        "a constructor argument",
        type=_argument,
        dest="arguments",
        metavar="NAME=VALUE",
    )
    group = parser.add_argument_group("for a list of cases")
    repeated(
        group,
        "--package",
        "list its public layers that have no case; default: the cases' own",
        dest="packages",
    )
    group = parser.add_argument_group("for a .keras file")
    group.add_argument("--example", metavar="FILE", help="one real batch, as .npy or .npz")
    repeated(
        group,
        "--import",
        "a module or a file that defines its custom layers",
        dest="imports",
        metavar="MODULE",
    )

    repeated(
        parser,
        "--dynamic-axis",
        "an axis, besides the batch, whose size may change",
        type=int,
        metavar="AXIS",
    )
    named = {"choices": CHECK_NAMES, "metavar": "CHECK"}
    repeated(parser, "--check", f"run only these: {', '.join(CHECK_NAMES)}", dest="checks", **named)
    repeated(parser, "--skip", "a check not to run", **named)
    repeated(parser, "--also", "a check to add", choices=list(ON_REQUEST))
    repeated(parser, "--backend", "default: all that are installed", choices=FRAMEWORKS)
    parser.add_argument(
        "--timeout", type=_seconds, default=120, help="seconds for each check; default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.set_defaults(run=functools.partial(run, parser))


def _misuse(arguments: argparse.Namespace) -> str | None:
    """Say what is wrong with a call, as far as can be told before anything is imported."""
    target, (module, _, name) = arguments.target, arguments.target.rpartition(":")
    if target.endswith(".keras"):
        if arguments.shape or not arguments.example:
            return "a .keras file needs --example, and takes no --shape"
        return next(
            (f"there is no file {x}" for x in (target, arguments.example) if not Path(x).is_file()),
            None,
        )
    if arguments.example:
        return "--example goes with a .keras file"
    if arguments.shape and not (module and all(map(str.isidentifier, name.split(".")))):
        return f"expected module:Layer or file.py:Layer, not {target!r}"
    is_class = module and name[:1].isupper() and not name.isupper()
    if not arguments.shape and (is_class or arguments.arguments or arguments.dynamic_axis):
        return "a class needs --shape; a list of cases holds its own arguments and axes"
    return None


def _shape(text: str) -> list[int]:
    sizes = [size.strip() for size in text.strip("()[], ").split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected positive sizes, as in 4,16,32, not {text!r}")
    if math.prod(map(int, sizes)) > _MAX_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} is more than {_MAX_ELEMENTS:,} elements")
    return list(map(int, sizes))


def _argument(text: str) -> str:
    name, equals, _ = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in units=8, not {text!r}")
    return text


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return float(text)


@contextlib.contextmanager
def _cleaning_up_on_termination() -> Iterator[None]:
    """Python would end at once on this signal, and leave the workers and their folder behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if (misuse := _misuse(arguments)) is not None:
        parser.error(misuse)
    job = {key: getattr(arguments, key) for key in (*_JOB, "checks", "skip", "also")}
    bars = Progress(console=Console(stderr=True), transient=True)
    bar_of = functools.cache(bars.add_task)

    def show(backend: str, what: str, done: int, total: int) -> None:
        description = Text(f"{backend}: {plain(what)}").markup
        bars.update(bar_of(backend), description=description, completed=done, total=total)

    try:
        with _cleaning_up_on_termination(), bars:
            findings = check_on_backends(job, arguments.backend, arguments.timeout, show)
    except WrongCall as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if arguments.json:
        print(as_json(findings))
    else:
        print_findings(findings)
    return int(not findings.ok)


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
