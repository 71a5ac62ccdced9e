"""Run the benchmarks: `python -m benchmarks [topic ...]`, on each installed backend in turn."""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
import traceback

TOPICS = (
    "gpu",
    "overhead",
    "eager",
    "tracing",
    "training",
    "checks",
    "loops",
    "routing",
    "experts",
    "autograph",
    "shapes",
    "selecting",
    "pipelines",
    "exports",
    "generator",
    "checker",
    "inspection",
    "sparse",
    "torchlike",
)
BACKENDS = ("tensorflow", "jax", "torch")


def run(topic: str) -> int:
    """Print a topic's rows. One that fails, or lacks a peer, does not stop the others."""
    try:
        for row in importlib.import_module(f"benchmarks.{topic}").measure():
            print(row, flush=True)
    except ImportError as error:
        print(f"The rest of `{topic}` is skipped: {error}", flush=True)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=", ".join(TOPICS))
    topics = parser.parse_args().topics or TOPICS
    if unknown := set(topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(sorted(unknown))}")

    if "KERAS_BACKEND" not in os.environ:
        command = [sys.executable, "-m", "benchmarks", *topics]
        return max(
            subprocess.call(command, env={**os.environ, "KERAS_BACKEND": backend})
            for backend in BACKENDS
            if importlib.util.find_spec(backend)
        )

    import kerasutils as ku

    print(f"== {os.environ['KERAS_BACKEND']} on {ku.default_device()}", flush=True)
    return max(map(run, topics))


if __name__ == "__main__":
    raise SystemExit(main())
