"""torch's own data parallelism and Keras's distributions, in two processes."""

import pickle
from importlib.metadata import version

import pytest

from tests.distributed.stateful import STEPS
from tests.helpers import BACKEND, KERAS, assert_close, run_python
from tests.modes.models import BY_ROW, on_one_device, trained

pytestmark = [
    pytest.mark.backends("torch"),
    pytest.mark.filterwarnings("ignore:Gradients do not exist"),  # Of a branch that never runs.
]
HAS_DISTRIBUTIONS = KERAS >= (3, 16)
needs_distributions = pytest.mark.skipif(not HAS_DISTRIBUTIONS, reason="needs Keras 3.16")
# torch 2.11's own `pad` gives a distributed tensor too few placements.
CAN_SPLIT = HAS_DISTRIBUTIONS and BACKEND == "torch" and not version("torch").startswith("2.11.")
needs_splitting = pytest.mark.skipif(not CAN_SPLIT, reason="needs Keras 3.16 and torch 2.13")
HALVES = [slice(4), slice(4, 8)]


def train_in_two_processes(folder, *ways):
    script = ("-m", "tests.distributed.torch_ranks", folder, *ways)
    run = run_python(*script, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    assert run.returncode == 0, run.stderr[-3000:]
    found = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]
    return {way: [rank[way] for rank in found] for way in ways}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each process ended with, for each way to train. They share one start of Python."""
    ways = ["wrapper", *["by-row", "by-batch"] * HAS_DISTRIBUTIONS, *["weights-split"] * CAN_SPLIT]
    return train_in_two_processes(tmp_path_factory.mktemp("ranks"), *ways)


def assert_equal_to_one_device(found, expected, shares):
    for rank, rows in zip(found, shares, strict=True):
        assert_close(rank, expected | {"predictions": expected["predictions"][rows]}, 1e-4)


def test_under_torchs_wrapper_the_weights_stay_alike_and_state_stays_with_its_process(ranks):
    first, second = ranks["wrapper"]
    assert_close(first["trainable"], second["trainable"], 0)
    assert [(rank["count"], rank["step"]) for rank in (first, second)] == [(0, STEPS), (STEPS,) * 2]


@needs_distributions
def test_under_data_parallel_work_by_rows_equals_one_device(ranks):
    assert_equal_to_one_device(ranks["by-row"], trained(BY_ROW), HALVES)


@needs_distributions
def test_under_data_parallel_processes_that_branch_differently_keep_the_same_weights(ranks):
    first, second = ranks["by-batch"]
    assert_close(first["trainable"], second["trainable"], 0)


@needs_splitting
def test_with_the_weights_split_every_part_equals_one_device(ranks):
    assert_equal_to_one_device(ranks["weights-split"], on_one_device(), [slice(8)] * 2)


@needs_splitting
@pytest.mark.slow
def test_with_the_batch_split_every_part_equals_one_device(tmp_path):
    found = train_in_two_processes(tmp_path, "batch-split")["batch-split"]
    assert_equal_to_one_device(found, on_one_device(), HALVES)
