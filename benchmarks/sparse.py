"""The sparse products, beside the framework's own kernels and beside `take` and `segment_sum`."""

import os
import subprocess
import sys
import warnings

import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, race, wait, with_gradients
from kerasutils import sparse

ROWS, ENTRIES, COLUMNS = (200_000, 5_000_000, 128) if ku.is_gpu_available() else (50_000, 10**6, 64)


def problem(entries):
    a = sparse.random((ROWS, ROWS), entries / ROWS**2, seed=0)
    x = ops.convert_to_tensor(np.random.default_rng(0).standard_normal((ROWS, COLUMNS), "float32"))
    return a, x


def ours(a):
    def with_values(v):
        return sparse.map_values(lambda _: v, a)

    return {
        "spmm": lambda v, x: sparse.spmm(with_values(v), x),
        "sampling_dot": lambda v, x: sparse.sampling_dot(x, x, with_values(v)).values,
    }


def by_hand(a):
    rows, columns = ops.copy(a.indices[:, 0]), ops.copy(a.indices[:, 1])
    return {
        "spmm": lambda v, x: ops.segment_sum(ops.take(x, columns, 0) * v[:, None], rows, ROWS),
        "sampling_dot": lambda v, x: v * ops.sum(ops.take(x, rows, 0) * ops.take(x, columns, 0), 1),
    }


def native(a):
    """The framework's kernels for each product, on a matrix compressed beforehand."""
    matrix = sparse.to_scipy(a).tocsr()
    offsets, columns = (ops.convert_to_tensor(x, "int32") for x in (matrix.indptr, matrix.indices))
    if BACKEND == "torch":
        import torch

        def csr(v):
            return torch.sparse_csr_tensor(offsets, columns, v, a.shape, check_invariants=False)

        def bag(v, x):
            options = {"mode": "sum", "per_sample_weights": v, "include_last_offset": True}
            return torch.nn.functional.embedding_bag(columns, x, offsets, **options)

        warnings.filterwarnings("ignore", "Sparse CSR")
        ones = csr(ops.ones_like(a.values))
        return {
            "spmm": [bag] if ku.default_device() == "cpu:0" else [bag, lambda v, x: csr(v) @ x],
            "sampling_dot": [
                lambda v, x: v * torch.sparse.sampled_addmm(ones, x, x.T, beta=0).values()
            ],
        }
    if BACKEND == "jax":
        from jax.experimental import sparse as jsparse

        def sampled(v, x):
            axes = (([1], [1]), ([], []))
            return v * jsparse.bcoo_dot_general_sampled(x, x, a.indices, dimension_numbers=axes)

        return {
            "spmm": [lambda v, x: jsparse.BCSR((v, columns, offsets), shape=a.shape) @ x],
            "sampling_dot": [sampled],
        }
    import tensorflow as tf
    from tensorflow.python.ops.linalg.sparse import sparse as csr  # Registers its gradients.

    def as_native(v):
        return tf.SparseTensor(indices, v, a.shape)

    indices = tf.cast(a.indices, tf.int64)
    return {
        "spmm": [
            lambda v, x: tf.sparse.sparse_dense_matmul(as_native(v), x),
            lambda v, x: csr.matmul(csr.CSRSparseMatrix(as_native(v)), x),
        ],
        "sampling_dot": [],
    }


def timed(function, *tensors, xla=True):
    function = compiled(function, xla)
    return lambda: wait(function(*tensors))


def peak_megabytes(entries):
    """How far one forward and backward `spmm` raises a fresh process's peak memory, on Linux."""
    command = [sys.executable, "-m", "benchmarks.sparse", str(entries)]
    # So that freed buffers go back to the system, and each new one shows. oneDNN would pool them.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "TF_ENABLE_ONEDNN_OPTS": "0"}
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def print_peak_megabytes(entries):
    def kilobytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    a, x = problem(entries)
    step = timed(with_gradients(ours(a)["spmm"]), a.values, x)
    step()
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = kilobytes("VmRSS")
    step()
    print((kilobytes("VmHWM") - before) / 1024)


def measure():
    a, x = problem(ENTRIES)
    small, _ = problem(ENTRIES // 10)
    kernels = native(a)
    for name, function in ours(a).items():
        for passes, wrap in (("forward", lambda f: f), ("forward and backward", with_gradients)):
            work = f"{name}, {passes}"
            # TensorFlow's own kernels do not compile under XLA, so they meet ours in a plain graph.
            steps = [timed(wrap(f), a.values, x, xla=False) for f in (function, *kernels[name])]
            mine, *others = race(*steps, rounds=5)
            if others:
                yield Row(work, "the fastest native kernel", mine, min(others), 1.25)
            # Apart, since the peer's large buffers slow down whatever runs next.
            (mine,) = race(timed(wrap(function), a.values, x), rounds=5)
            (hand,) = race(timed(wrap(by_hand(a)[name]), a.values, x), rounds=3)
            is_targeted = BACKEND == "torch" or (BACKEND, work) == ("jax", "spmm, forward")
            yield Row(work, "take and segment_sum", mine, hand, 0.2 if is_targeted else None)
        large, base = race(timed(function, a.values, x), timed(ours(small)[name], small.values, x))
        yield Row(f"{name}, 10 times the entries", "10 times the time", large, 10 * base, 1.5)

    def unprepared(indices, v, x):
        return sparse.spmm(sparse.SparseTensor(indices, v, a.shape), x)

    times = race(timed(unprepared, a.indices, a.values, x), timed(ours(a)["spmm"], a.values, x))
    yield Row("spmm from flat tensors, as in a layer", "a reused SparseTensor", *times)
    if sys.platform == "linux" and not ku.is_gpu_available():
        # Less than a megabyte is the allocator's noise.
        large, base = peak_megabytes(ENTRIES), max(peak_megabytes(ENTRIES // 10), 1)
        buffer = ENTRIES * COLUMNS * 4 / 2**20
        yield Row(
            "spmm memory, 10 times the entries", "10 times the memory", large, 10 * base, 1.5, "MB"
        )
        yield Row(
            "spmm memory, forward and backward", "entries by columns", large, buffer, None, "MB"
        )


if __name__ == "__main__":
    print_peak_megabytes(int(sys.argv[1]))
