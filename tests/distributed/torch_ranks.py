"""Trains in two processes, in each of the named ways, and pickles what each one ends with."""

import datetime
import multiprocessing
import pickle
import sys
from pathlib import Path

import torch

from tests.distributed.stateful import STEPS, make_model, state
from tests.modes.models import BY_ROW, PARTS, X, data_parallel, model_parallel, trained


def with_torchs_own_wrapper(x):
    model = make_model()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (parallel(x, training=True) - x).square().mean().backward()
        optimizer.step()
    return state(model)


def train(way, own):
    if way == "wrapper":
        return with_torchs_own_wrapper(torch.from_numpy(own))
    distribution, names, x = {
        "by-row": (data_parallel, BY_ROW, own),
        "by-batch": (data_parallel, PARTS, own),
        "weights-split": (lambda: model_parallel((1, 2)), PARTS, X),
        "batch-split": (lambda: model_parallel((2, 1)), PARTS, own),
    }[way]
    with distribution().scope():
        return trained(names, x)


def run_rank(rank, folder, ways):
    store, patience = (folder / "store").as_uri(), datetime.timedelta(minutes=3)
    torch.distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    found = {way: train(way, X[4 * rank : 4 * rank + 4]) for way in ways}
    torch.distributed.destroy_process_group()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    # Forked, so that the frameworks are imported once.
    process = multiprocessing.get_context("fork").Process
    ranks = [
        process(target=run_rank, args=(rank, Path(sys.argv[1]), sys.argv[2:])) for rank in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
