"""Runs every test in shards, and skips those that have passed on the same files and packages."""

import argparse
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SHARDS = 12  # A backend's. Each starts the frameworks again, and takes some minutes.
NOTHING_COLLECTED = 5  # pytest's exit status.


def targets_of(shard):
    """Deal the test files out in turn. The package's doctests count as one more."""
    return ["kerasutils", *sorted(map(str, Path("tests").rglob("test_*.py")))][shard - 1 :: SHARDS]


def fingerprint():
    """Name the state of the checkout and of the environment."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\0")
    packages = sorted(f"{x.name} {x.version}" for x in importlib.metadata.distributions())
    digest = hashlib.sha256(repr((sys.version, packages)).encode())
    for path in filter(Path.is_file, map(Path, sorted(names))):
        digest.update(bytes(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def run(folder, backend, shard):
    """Run one shard unless it has passed, and say whether it has now."""
    log = folder / f"{backend}-{shard}.log"
    passed = log.with_suffix(".passed")
    if not (was_done := passed.exists()):
        # An empty `-m` selects the slow tests too, and has conftest.py leave XLA's settings alone.
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", ""]
        environment = {**os.environ, "KERAS_BACKEND": backend}
        with log.open("w") as file:
            status = subprocess.call(
                command + targets_of(shard), env=environment, stdout=file, stderr=file
            )
        if status in (0, NOTHING_COLLECTED):
            log.rename(passed)
    lines = (passed if passed.exists() else log).read_text().splitlines() or ["no output"]
    note = " (earlier)" if was_done else "" if passed.exists() else f". FAILED: see {log}"
    print(f"{backend} {shard}/{SHARDS}: {lines[-1]}{note}", flush=True)
    return passed.exists()


def main():
    every_shard = range(1, SHARDS + 1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax", "torch"])
    parser.add_argument("--shards", nargs="+", type=int, choices=every_shard, default=every_shard)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    options = parser.parse_args()

    folder = Path(".cache", "check-all", fingerprint())
    folder.mkdir(parents=True, exist_ok=True)
    work = [(b, shard) for shard in options.shards if targets_of(shard) for b in options.backends]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda job: run(folder, *job), work))
    print(f"{sum(results)} of {len(results)} shards have passed. The logs are in {folder}.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
