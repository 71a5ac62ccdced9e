"""The checker's verdicts on 28 layers of keras-hub and keras-rs, as a list of cases.

Run `python -m kerasutils check benchmarks/published_layers.py`. keras-hub 0.32 needs Keras 3.15 or
older.
"""

import numpy as np
from keras_hub import layers as hub
from keras_hub.src.models.bloom.bloom_decoder import BloomDecoder
from keras_hub.src.models.gemma.gemma_decoder_block import GemmaDecoderBlock
from keras_hub.src.models.gpt_neo_x.gpt_neo_x_decoder import GPTNeoXDecoder
from keras_hub.src.models.llama.llama_decoder import LlamaTransformerDecoder
from keras_hub.src.models.llama.llama_layernorm import LlamaLayerNorm
from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock
from keras_hub.src.models.t5.t5_layer_norm import T5LayerNorm
from keras_hub.src.models.vit.vit_layers import ViTEncoderBlock, ViTPatchingAndEmbedding
from keras_rs import layers as rs

from kerasutils.testing import Arguments

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.normal(size=shape).astype("float32")


X, FLAT, IDS = _normal(4, 6, 8), _normal(4, 8), _rng.integers(1, 11, (4, 6), "int32")
LABELS = np.eye(4, 8, dtype="float32")
LENGTH = {"dynamic_axes": [1]}


def _known(**reasons):
    """The faults of a layer. Each shows without kerasutils too."""
    return {"expected_failures": reasons}


CASES = [
    (hub.AlibiBias, _normal(4, 2, 6, 6)),
    (lambda: hub.CachedMultiHeadAttention(2, 4), Arguments(X, _normal(4, 6, 8)), LENGTH),
    (lambda: hub.FNetEncoder(8, dropout=0.1), X, LENGTH),
    (lambda: hub.MaskedLMHead(11), Arguments(X, IDS[:, :2] % 6), LENGTH),
    (lambda: hub.PositionEmbedding(16), X, LENGTH),
    (lambda: hub.ReversibleEmbedding(11, 8), IDS, LENGTH),
    (
        lambda: hub.RMSNormalization(8),
        X,
        LENGTH | _known(config="it takes no kwargs", mixed_precision="it gives float32"),
    ),
    (hub.RotaryEmbedding, X, LENGTH),
    (hub.SinePositionEncoding, X, LENGTH),
    (lambda: hub.TokenAndPositionEmbedding(11, 16, 8, mask_zero=True), IDS, LENGTH),
    (lambda: hub.TransformerDecoder(8, 2, dropout=0.1), X, LENGTH),
    (lambda: hub.TransformerEncoder(8, 2, dropout=0.1), X, LENGTH),
    (lambda: BloomDecoder(2, 8), X, LENGTH),
    (lambda: GemmaDecoderBlock(8, 16, 4, 2, 1), X, LENGTH),
    (
        lambda: GPTNeoXDecoder(8, 2, rotary_percentage=0.5),
        X,
        LENGTH | _known(config="an entry too many"),
    ),
    (LlamaLayerNorm, X, LENGTH),
    (lambda: LlamaTransformerDecoder(8, 2, 1), X, LENGTH | _known(config="`get_config` raises")),
    (
        lambda: MixtralSparseMoeBlock(8, 8, 3),
        X,
        LENGTH | _known(mixed_precision={"tensorflow": "its loss mixes dtypes"}),
    ),
    (T5LayerNorm, X, LENGTH),
    (lambda: ViTEncoderBlock(2, 8, 8), X, LENGTH | _known(config="an entry too many")),
    (
        lambda: ViTPatchingAndEmbedding((8, 8), (4, 4), 8),
        _normal(4, 8, 8, 3),
        _known(config="two entries too many"),
    ),
    (
        lambda: rs.BruteForceRetrieval(np.sin(np.arange(80, dtype="float32")).reshape(10, 8), k=3),
        FLAT,
        _known(config="`return_scores` holds a method"),
    ),
    (rs.DotInteraction, [FLAT, _normal(4, 8), _normal(4, 8)]),
    (lambda: rs.EmbedReduce(11, 8), IDS, LENGTH),
    (lambda: rs.FeatureCross(4), Arguments(FLAT, _normal(4, 8))),
    (lambda: rs.HardNegativeMining(3), Arguments(FLAT, LABELS)),
    (
        rs.RemoveAccidentalHits,
        Arguments(FLAT, LABELS, np.int32([0, 1, 2, 3, 0, 5, 6, 7])),
        {"dynamic_axes": {"candidate_ids": {0: None}}}
        | _known(mixed_precision=dict.fromkeys(("jax", "tensorflow"), "it gives float32")),
    ),
    (rs.SamplingProbabilityCorrection, Arguments(FLAT, _rng.uniform(0.1, 1, (4, 8)))),
]
