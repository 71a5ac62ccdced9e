"""Runs the quick tests, the `gpu` tests and the benchmarks, with a GPU as the default device."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from shards import BACKENDS, SHARDS, run_all

STAGES = {"quick": "not slow and not gpu", "gpu": "gpu", "benchmarks": None}
SHARD_SECONDS = 8 * 60
# Several processes share the GPU, so none may take all its memory at the start.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# The ordinary tests compare float32 results to five digits, of which TF32 keeps three.
FULL_PRECISION = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}


def python(backend, *arguments):
    return subprocess.call(
        [sys.executable, *arguments], env={**os.environ, "KERAS_BACKEND": backend}
    )


def has_gpu(backend):
    return not python(backend, "-c", "import kerasutils as ku; exit(not ku.is_gpu_available())")


def main():
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--shards", nargs="+", type=int, choices=SHARDS, default=SHARDS)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--topics", nargs="+", default=[], help="of the benchmarks; all by default")
    parser.add_argument("--on-cpu", action="store_true", help="try this script without a GPU")
    options = parser.parse_args()

    os.environ.update(SHARING)
    installed = list(filter(importlib.util.find_spec, options.backends))
    if not (backends := installed if options.on_cpu else list(filter(has_gpu, installed))):
        return f"No GPU was found by the installed backends: {', '.join(installed) or 'none'}."

    folder, has_passed = Path(".cache", "check-gpu"), True
    shutil.rmtree(folder, ignore_errors=True)
    for stage in options.stages:
        print(f"== {stage}: {', '.join(backends)}", flush=True)
        if stage == "benchmarks":
            for backend in backends:
                has_passed &= not python(backend, "-m", "benchmarks", *options.topics)
        else:
            variables = {"OMP_NUM_THREADS": "1", **(FULL_PRECISION if stage == "quick" else {})}
            has_passed &= run_all(
                folder / stage,
                backends,
                options.shards,
                options.jobs,
                STAGES[stage],
                variables,
                SHARD_SECONDS,
            )
    return not has_passed


if __name__ == "__main__":
    sys.exit(main())
