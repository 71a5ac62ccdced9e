import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import run_python


def train(*arguments):
    script = Path(__file__).with_name("train.py")
    run = run_python(script, *arguments, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.backends("tensorflow")
def test_mirrored_replicas_stay_alike_and_a_cross_replica_op_is_refused():
    report = train()
    first, second = report["replicas"]
    assert first == second
    assert (first["count"], first["step"]) == (4, 4)
    assert "cross-replica op" in report["refusal"]


@pytest.mark.backends("jax")
def test_data_parallel_gives_what_one_device_gives():
    report = train()
    first, second = report["replicas"]
    assert first == second
    assert (first["count"], first["step"]) == (4, 4)
    for group in ("trainable", "other"):
        np.testing.assert_allclose(first[group], report["single"][group], atol=1e-5)


@pytest.mark.backends("torch")
def test_ranks_that_branch_differently_keep_the_same_weights(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: train(rank, tmp_path / "store"), (0, 1))
    assert first["trainable"] == second["trainable"]
    assert [(rank["count"], rank["step"]) for rank in (first, second)] == [(0, 4), (4, 4)]
