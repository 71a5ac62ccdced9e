"""How often a route would make a GPU wait for the host, counted on any device."""

import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import randn

BRANCHES = 4
READS = {"__array__", "__bool__", "__index__", "__int__", "item", "nonzero", "numpy", "tolist"}


def experts():
    return [L.Dense(3) for _ in range(BRANCHES)]


def routed(layer):
    return lambda x: layer(x, index=ops.argmax(x, -1))


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "make",
    [
        lambda: routed(ku.layers.Route([None, *experts()])),
        lambda: ku.layers.MixtureOfExperts(experts(), balance_weight=0.1),
        lambda: ku.layers.StackedExperts(BRANCHES, 5),
    ],
    ids=["Route", "MixtureOfExperts", "StackedExperts"],
)
def test_torch_waits_once(torch, make):
    reads = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.extend({function.__name__} & READS)
            return function(*args, **(kwargs or {}))

    call, x = make(), ops.array(randn(2, 20, 3))
    call(x)  # Builds.
    with Counting():
        call(x)
    never_waits = ku.is_gpu_available() and isinstance(call, ku.layers.StackedExperts)
    assert len(reads) == (0 if never_waits else 1), reads


@pytest.mark.backends("jax")
def test_jax_waits_three_times_for_each_branch_in_each_pass(jax, monkeypatch):
    """XLA on a GPU brings the answer to each test of a `while` to the host."""
    tests, while_loop = [], jax.lax.while_loop

    def counting(test, body, first):
        def counted(state):
            jax.debug.callback(lambda _: tests.append(1), state[1])
            return test(state)

        return while_loop(counted, body, first)

    monkeypatch.setattr(jax.lax, "while_loop", counting)
    index = np.random.default_rng(0).integers(0, BRANCHES, 4096)
    step = jax.value_and_grad(lambda x: ku.smart_route(index, [ops.sin] * BRANCHES, x).sum())
    jax.block_until_ready(jax.jit(step)(randn(4096, 3)))
    jax.effects_barrier()
    assert len(tests) == 2 * 3 * BRANCHES
