"""The manual's recipe gives the outputs and gradients of keras-hub's own blocks."""

import importlib
import re

import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import ROOT, assert_close, gradients, randn

pytestmark = pytest.mark.slow


def make_block(family, name, **options):
    # keras-hub 0.32 cannot be imported beside Keras 3.16.
    pytest.importorskip("keras_hub", exc_type=ImportError)
    module = importlib.import_module(f"keras_hub.src.models.{family}.{family}_decoder")
    block = getattr(module, name)(hidden_dim=8, num_experts=6, **options)
    block.build((None, None, 8))
    return block


def from_keras_hub(block):
    page, names = (ROOT / "docs/experts.md").read_text(), {"ku": ku, "np": np}
    exec(re.search(r"def from_keras_hub.*?(?=```)", page, re.DOTALL)[0], names)
    return names["from_keras_hub"](block)


def slopes(layer, x, shared=lambda x: 0):
    def loss(x, *values):
        others = [weight.value for weight in layer.non_trainable_variables]
        y, _, losses = layer.stateless_call(
            list(values), others, x, training=True, return_losses=True
        )
        return ops.sum(ops.sin(y[0] if isinstance(y, tuple) else y + shared(x))) + 100 * sum(losses)

    return gradients(loss, x, *(weight.numpy() for weight in layer.trainable_variables))


QWEN = {"moe_intermediate_dim": 5, "top_k": 3}


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("mixtral", "MixtralSparseMoeBlock", {"intermediate_dim": 5, "router_aux_loss_coef": 0.01}),
        ("qwen3_moe", "Qwen3SparseMoeBlock", {**QWEN, "norm_top_k_prob": True}),
        (
            "qwen_moe",
            "QwenSparseMoeBlock",
            {**QWEN, "norm_top_k_prob": False, "shared_expert_intermediate_dim": 4},
        ),
    ],
)
def test_a_block_and_the_layer_agree(family, name, options):
    block, x = make_block(family, name, **options), ops.array(randn(2, 30, 8))
    layer = from_keras_hub(block)

    def shared(x):
        if family != "qwen_moe":
            return 0
        return block.shared_expert_dense(x) * ops.sigmoid(block.shared_expert_gate_dense(x))

    assert_close(layer(x) + shared(x), block(x)[0])
    found = slopes(layer, x, shared)
    if family != "mixtral":
        found[2:4] = [np.concatenate(found[2:4], -1)]
    assert_close(found, slopes(block, x)[: len(found)], 1e-4)
