"""The `demo` command: train a small model on handwritten digits, then reload and export it."""

import argparse
import sys
from typing import Any

import keras
from rich.console import Console
from rich.progress import Progress

from kerasutils.testing.demo import run_demo

_LARGEST_ERROR = 0.05


def add_command(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train a small model on handwritten digits")
    parser.add_argument("--epochs", type=_positive, default=30, help="default: %(default)s")
    parser.add_argument("--xla", action="store_true", help="compile with XLA, as a GPU would")
    parser.set_defaults(run=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    if arguments.xla and keras.backend.backend() == "torch":
        print("error: --xla needs the TensorFlow or the JAX backend", file=sys.stderr)
        return 2
    console = Console(highlight=False, markup=False)
    console.print(f"Backend: {keras.backend.backend()}")
    with Progress(console=console) as progress:
        task = progress.add_task("Training", total=arguments.epochs)
        result = run_demo(
            arguments.epochs, arguments.xla, after_epoch=lambda: progress.advance(task)
        )
    console.print(f"Compiled with XLA: {'yes' if result.used_xla else 'no'}")
    console.print(f"Weights on: {', '.join(result.devices)}")
    for name, runs in result.runs.items():
        console.print(f"{name}: ran {runs}, skipped {result.steps - runs} of {result.steps} steps")
    console.print(f"Test accuracy: {result.accuracy:.1%}")
    for (server, size), error in result.errors.items():
        console.print(f"{server}, batch of {size}: logits within {error:.1e}")
    return 0 if all(error < _LARGEST_ERROR for error in result.errors.values()) else 1
