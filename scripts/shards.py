"""Runs every test in shards, and skips those that have passed on the same files and packages."""

import argparse
import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BACKENDS = ("tensorflow", "jax", "torch")
SHARDS = range(1, 13)  # A backend's. Each starts the frameworks again, and takes minutes.
NOTHING_COLLECTED = 5  # pytest's exit status.


def targets_of(shard):
    """Deal the test files out in turn. The package's doctests count as one more."""
    return ["kerasutils", *sorted(map(str, Path("tests").rglob("test_*.py")))][
        shard - 1 :: len(SHARDS)
    ]


def fingerprint():
    """Name the state of the checkout and of the environment."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\0")
    packages = sorted(f"{x.name} {x.version}" for x in importlib.metadata.distributions())
    digest = hashlib.sha256(repr((sys.version, packages)).encode())
    for path in filter(Path.is_file, map(Path, sorted(names))):
        digest.update(bytes(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def run(folder, backend, shard, marks, variables, seconds):
    """Run one shard unless it has passed, and say whether it has now."""
    log = folder / f"{backend}-{shard}.log"
    passed = log.with_suffix(".passed")
    if not (was_done := passed.exists()):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks]
        environment = {**os.environ, **variables, "KERAS_BACKEND": backend}
        with log.open("w") as file:
            try:
                status = subprocess.call(
                    command + targets_of(shard),
                    env=environment,
                    stdout=file,
                    stderr=file,
                    timeout=seconds,
                )
            except subprocess.TimeoutExpired:
                status = None
                file.write(f"\nStopped after {seconds} seconds")
        if status in (0, NOTHING_COLLECTED):
            log.rename(passed)
    lines = (passed if passed.exists() else log).read_text().splitlines() or ["no output"]
    # A framework may print more as the process ends.
    lines = [x for x in lines if re.search(r"\d+ \w+ in [\d.]+s", x)] or lines
    note = " (earlier)" if was_done else "" if passed.exists() else f". FAILED: see {log}"
    print(f"{backend} {shard}/{len(SHARDS)}: {lines[-1]}{note}", flush=True)
    return passed.exists()


def run_all(folder, backends, shards, jobs, marks, variables=(), seconds=None):
    """Run the tests that `marks` selects, side by side, and say whether all have passed."""
    folder.mkdir(parents=True, exist_ok=True)
    work = [(backend, shard) for shard in shards if targets_of(shard) for backend in backends]
    with ThreadPoolExecutor(jobs) as pool:
        results = list(
            pool.map(lambda job: run(folder, *job, marks, dict(variables), seconds), work)
        )
    print(f"{sum(results)} of {len(results)} shards have passed. The logs are in {folder}.")
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--shards", nargs="+", type=int, choices=SHARDS, default=SHARDS)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    options = parser.parse_args()
    folder = Path(".cache", "check-all", fingerprint())
    # No marks selects the slow tests too, and has conftest.py leave XLA's settings alone.
    return not run_all(folder, options.backends, options.shards, options.jobs, marks="")


if __name__ == "__main__":
    sys.exit(main())
