"""Checking layers on several backends, each in its own process. Internal: not public API."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from kerasutils._probing.errors import plain
from kerasutils.backends import FRAMEWORKS
from kerasutils.testing._checks import CHECKS, ON_REQUEST
from kerasutils.testing._report import COLORS, Result
from kerasutils.testing.runner._worker import CROSS_BACKEND, SAVE, Worker

__all__ = [
    "CHECK_NAMES",
    "COLORS",
    "FRAMEWORKS",
    "ON_REQUEST",
    "Findings",
    "WrongCall",
    "check_on_backends",
    "plain",
]

CHECK_NAMES = [*CHECKS, CROSS_BACKEND]
# Told of each check as it starts: (backend, what it is, how many are done, how many there are).
Progress = Callable[[str, str, int, int], None]


class WrongCall(Exception):
    """Nothing could be checked: a backend is missing, or no backend can read what was named."""


class Findings(NamedTuple):
    results: dict[str, dict[str, list[Result]]]  # By layer, and then by backend.
    without_case: list[str]  # The public layers of the cases' packages that no case makes.

    @property
    def ok(self) -> bool:
        columns = (column for layer in self.results.values() for column in layer.values())
        return all(result.status != "failed" for column in columns for result in column)


def check_on_backends(
    job: dict[str, Any], backends: Sequence[str] | None, timeout: float, progress: Progress
) -> Findings:
    """Run the checks on each backend, and then have each load the files that the others saved."""
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    backends = list(dict.fromkeys(backends or installed))
    if missing := [name for name in backends if name not in installed]:
        raise WrongCall(f"{missing[0]} is not installed")
    with tempfile.TemporaryDirectory(prefix="kerasutils-") as folder:
        job = job | {"folder": folder, "backends": backends}
        workers = [Worker(backend, job, timeout) for backend in backends]
        try:
            results = _run_checks(workers, job["target"], progress)
        finally:
            for worker in workers:
                worker.stop()
    if all(worker.refusal for worker in workers):
        raise WrongCall(workers[0].refusal)
    return Findings(results, sorted({name for worker in workers for name in worker.without_case}))


def _run_checks(
    workers: list[Worker], target: str, progress: Progress
) -> dict[str, dict[str, list[Result]]]:
    found: dict[str, list[Result]] = {worker.backend: [] for worker in workers}

    def ask(worker: Worker, wanted: Callable[[str], bool]) -> None:
        total, done = sum(map(len, worker.plans.values())), found[worker.backend]
        for layer, names in worker.plans.items():
            for name in filter(wanted, names):
                progress(worker.backend, f"{layer}, {name}", len(done), total)
                done.append(worker.ask(layer, name))

    def own_checks(worker: Worker) -> None:
        progress(worker.backend, "starting", 0, 1)
        if (failure := worker.start()) is not None:
            found[worker.backend].append(Result("load", "failed", failure, layer=target))
        ask(worker, lambda name: name != CROSS_BACKEND)
        for layer, names in worker.plans.items():
            # If this fails, "saving" has said why, and the others find no file.
            if CROSS_BACKEND in names and len(workers) > 1:
                worker.ask(layer, SAVE)

    def everywhere(work: Callable[[Worker], None]) -> None:
        pool = ThreadPoolExecutor(len(workers))
        try:
            list(pool.map(work, workers))
        finally:
            pool.shutdown(wait=False)  # On Ctrl-C, the caller stops the workers.

    everywhere(own_checks)
    everywhere(lambda worker: ask(worker, lambda name: name == CROSS_BACKEND))
    results: dict[str, dict[str, list[Result]]] = {}
    for backend, own in found.items():
        for result in own:
            results.setdefault(result.layer, {name: [] for name in found})[backend].append(result)
    return results
