"""`python -m kerasutils`. The commands are the interface; the modules here are internal."""

import argparse
import sys
from collections.abc import Sequence

from kerasutils.cli import check, demo


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 on success, 1 on a failure and 2 on a wrong call."""
    parser = argparse.ArgumentParser(
        prog="python -m kerasutils",
        description="Shape and conditional logic for custom Keras 3 layers.",
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    demo.add_command(commands)
    check.add_command(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
