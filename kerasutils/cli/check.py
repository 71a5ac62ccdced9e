"""Check a layer on every installed backend, and print one table."""

import argparse
import ast
import functools
import math
import sys
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from kerasutils.testing import Result
from kerasutils.testing.runner import (
    COLORS,
    FRAMEWORKS,
    ON_REQUEST,
    WrongCall,
    check_on_backends,
    plain,
)

_MAX_ELEMENTS = 10**8
_DTYPES = ("float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8", "bool")


def add_command(commands: Any) -> None:
    parser = commands.add_parser("check", help="check a layer on every installed backend")
    add = parser.add_argument
    add("layer", type=_target, help="package.module:Layer or path/to/file.py:Layer")
    add(
        "--shape",
        type=_shape,
        action="append",
        required=True,
        help="as in 4,16,32; repeat it for a list of inputs",
    )
    add("--dtype", choices=_DTYPES, default="float32", help="default: %(default)s")
    add(
        "--arg",
        type=_argument,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a constructor argument",
    )
    add(
        "--dynamic-axis",
        type=int,
        action="append",
        default=[],
        metavar="AXIS",
        help="an axis, besides the batch, whose size may change",
    )
    add("--also", choices=list(ON_REQUEST), action="append", default=[], help="a check to add")
    add("--backend", choices=FRAMEWORKS, action="append", help="default: all that are installed")
    add(
        "--timeout", type=_seconds, default=120, help="seconds for each check; default: %(default)s"
    )
    parser.set_defaults(run=run)


def _target(text: str) -> str:
    module, _, name = text.rpartition(":")
    if not module or not all(part.isidentifier() for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"expected module:Layer or file.py:Layer, not {text!r}")
    return text


def _shape(text: str) -> list[int]:
    sizes = [size.strip() for size in text.strip("()[], ").split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected positive sizes, as in 4,16,32, not {text!r}")
    if math.prod(map(int, sizes)) > _MAX_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} is more than {_MAX_ELEMENTS:,} elements")
    return list(map(int, sizes))


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, as in units=8, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):  # A bare word, such as relu.
        return name, {"true": True, "false": False, "null": None}.get(value, value)


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    job = {key: getattr(arguments, key) for key in ("layer", "shape", "dtype", "dynamic_axis")}
    job["arguments"] = dict(arguments.arg)
    bars = Progress(console=Console(stderr=True), transient=True)
    bar_of = functools.cache(bars.add_task)

    def show(backend: str, check: str, done: int, total: int) -> None:
        bars.update(bar_of(backend), description=f"{backend}: {check}", completed=done, total=total)

    try:
        with bars:
            results = check_on_backends(
                job, arguments.backend, arguments.also, arguments.timeout, show
            )
    except WrongCall as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        return 2
    _print(arguments.layer, results)
    return int(any(r.status == "failed" for column in results.values() for r in column))


def _print(title: str, results: dict[str, list[Result]]) -> None:
    console = Console(highlight=False)
    table = Table("check", *results)
    notes: dict[tuple[str, str, str], list[str]] = {}
    for row in zip(*results.values(), strict=True):
        table.add_row(row[0].name, *(Text(r.status, COLORS[r.status]) for r in row))
        for backend, result in zip(results, row, strict=True):
            if result.message:
                notes.setdefault((result.name, result.status, result.message), []).append(backend)
    console.print(Text(plain(title), "bold"), table, sep="\n")
    for (name, status, message), backends in notes.items():
        heading = Text(f"\n{name} {status} on {', '.join(backends)}: ", COLORS[status])
        console.print(heading + Text(plain(message), "default"), soft_wrap=True)
