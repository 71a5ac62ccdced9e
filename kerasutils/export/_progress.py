"""Showing on a terminal what a long export is doing."""

import contextlib
from collections.abc import Callable, Iterator

Progress = Callable[[str], None]


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """Give a function that names the step that begins. The line is gone once the export ends."""
    from rich import console, progress

    terminal = console.Console(stderr=True, force_jupyter=False)
    if not terminal.is_terminal:
        yield lambda step: None
        return
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task("Exporting", total=None)
        yield lambda step: display.update(task, description=f"Exporting: {step}", refresh=True)
