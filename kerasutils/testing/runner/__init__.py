"""Checking one layer on several backends, each in its own process. Internal: not public API."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kerasutils.backends import FRAMEWORKS
from kerasutils.testing._checker import plan_checks
from kerasutils.testing._checks import ON_REQUEST
from kerasutils.testing._report import COLORS, Result, plain
from kerasutils.testing.runner._worker import CROSS_BACKEND, Worker

__all__ = ["COLORS", "FRAMEWORKS", "ON_REQUEST", "WrongCall", "check_on_backends", "plain"]

# Told of each check as it starts: (backend, check, how many are done, how many there are).
Progress = Callable[[str, str, int, int], None]


class WrongCall(Exception):
    """Nothing could be checked: a backend is missing, or no backend can make the layer."""


def check_on_backends(
    job: dict[str, Any],
    backends: Sequence[str] | None,
    also: Sequence[str],
    timeout: float,
    progress: Progress,
) -> dict[str, list[Result]]:
    """Run the checks on each backend, and then have each load the files that the others saved."""
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    backends = list(dict.fromkeys(backends or installed))
    if missing := [name for name in backends if name not in installed]:
        raise WrongCall(f"{missing[0]} is not installed")
    with tempfile.TemporaryDirectory() as folder:
        workers = [Worker(backend, job | {"folder": folder}, timeout) for backend in backends]
        try:
            results = _run_checks(workers, list(plan_checks(also=also)), progress)
        finally:
            for worker in workers:
                worker.stop()
    if all(worker.refusal for worker in workers):
        raise WrongCall(workers[0].refusal)
    return results


def _run_checks(
    workers: list[Worker], names: list[str], progress: Progress
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {worker.backend: [] for worker in workers}

    def ask(worker: Worker, name: str) -> None:
        progress(worker.backend, name, len(results[worker.backend]), len(names) + 1)
        results[worker.backend].append(worker.ask(name))

    def own_checks(worker: Worker) -> None:
        for name in names:
            ask(worker, name)
        worker.ask("save")  # If this fails, "saving" has said why, and the others find no file.

    def everywhere(work: Callable[[Worker], None]) -> None:
        pool = ThreadPoolExecutor(len(workers))
        try:
            list(pool.map(work, workers))
        finally:
            pool.shutdown(wait=False)  # On Ctrl-C, the caller stops the workers.

    everywhere(own_checks)
    everywhere(lambda worker: ask(worker, CROSS_BACKEND))
    return results
