"""GPT-2 and its generation loop in plain Python, as the notebook on generators has them."""

import keras
from keras import layers, ops

import kerasutils as ku


class Block(keras.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm_1, self.norm_2 = (layers.LayerNormalization(epsilon=1e-5) for _ in range(2))
        self.qkv, self.join = layers.Dense(3 * width), layers.Dense(width)
        self.up, self.down = layers.Dense(4 * width), layers.Dense(width)

    def call(self, x, keys, values, start, visible):
        parts = ops.split(self.qkv(self.norm_1(x)), 3, -1)
        q, k, v = (ku.rearrange(part, "b n (h d) -> b h n d", h=self.heads) for part in parts)
        keys = ops.slice_update(keys, (0, 0, start, 0), k)
        values = ops.slice_update(values, (0, 0, start, 0), v)
        scores = ops.matmul(q, ops.swapaxes(keys, 2, 3)) * q.shape[-1] ** -0.5
        mixed = ops.matmul(ops.softmax(ops.where(visible, scores, -1e9)), values)
        x = x + self.join(ku.rearrange(mixed, "b h n d -> b n (h d)"))
        return x + self.down(ops.gelu(self.up(self.norm_2(x)), approximate=True)), keys, values


class Generator(keras.Model):
    """Takes a batch of prompts of one length, and gives `new_tokens` tokens for each."""

    def __init__(self, vocabulary, width, heads, depth, new_tokens, top_k=None, top_p=None):
        super().__init__()
        self.words, self.places = (layers.Embedding(n, width) for n in (vocabulary, 1024))
        self.blocks = [Block(width, heads) for _ in range(depth)]
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.heads, self.head_size = heads, width // heads
        self.new_tokens, self.top_k, self.top_p = new_tokens, top_k, top_p
        self.end = vocabulary - 1  # It ends a text, and fills the rest of that row.
        self.seeds = keras.random.SeedGenerator(0)

    def decode(self, tokens, cache, start):
        """Read `tokens`, which begin at `start`. Give the next one's logits, and the new cache."""
        positions = start + ops.arange(ops.shape(tokens)[1], dtype="int32")
        visible = ops.arange(ops.shape(cache[0][0])[2], dtype="int32") <= positions[:, None]
        x, new_cache = self.words(tokens) + self.places(positions), []
        for block, (keys, values) in zip(self.blocks, cache, strict=True):
            x, keys, values = block(x, keys, values, start=start, visible=visible)
            new_cache.append((keys, values))
        return ops.matmul(self.norm(x)[:, -1], ops.transpose(self.words.embeddings)), new_cache

    def choose(self, logits):
        if self.top_k is None and self.top_p is None:
            return ops.argmax(logits, -1)
        logits, tokens = ops.top_k(logits, self.top_k or logits.shape[-1])
        if self.top_p is not None:
            chances = ops.softmax(logits)
            logits = ops.where(ops.cumsum(chances, -1) - chances < self.top_p, logits, -1e9)
        ranks = keras.random.categorical(logits, 1, seed=self.seeds)
        return ops.take_along_axis(tokens, ranks, -1)[:, 0]

    @ku.autograph
    def call(self, prompt):
        batch, length = ku.shape_list(prompt)
        empty = ops.zeros((batch, self.heads, length + self.new_tokens, self.head_size))
        logits, cache = self.decode(prompt, [(empty, empty)] * len(self.blocks), 0)
        tokens, step = ops.full((batch, self.new_tokens), self.end, "int32"), 1
        tokens[:, 0] = token = self.choose(logits)
        while step < self.new_tokens and ops.any(token != self.end):
            logits, cache = self.decode(token[:, None], cache, length + step - 1)
            tokens[:, step] = token = ops.where(token == self.end, token, self.choose(logits))
            step += 1
        return tokens


def from_hugging_face(source, new_tokens, **sampling):
    """Make a `Generator` with the weights of a `transformers.GPT2LMHeadModel`."""
    config, parts = source.config, source.transformer
    sizes = config.vocab_size, config.n_embd, config.n_head, config.n_layer
    model = Generator(*sizes, new_tokens, **sampling)
    pairs = [(model.words, parts.wte), (model.places, parts.wpe), (model.norm, parts.ln_f)]
    for block, h in zip(model.blocks, parts.h, strict=True):
        pairs += [(block.norm_1, h.ln_1), (block.qkv, h.attn.c_attn), (block.join, h.attn.c_proj)]
        pairs += [(block.norm_2, h.ln_2), (block.up, h.mlp.c_fc), (block.down, h.mlp.c_proj)]
    for layer, module in pairs:
        layer.build((None, None, len(module.weight)))
        layer.set_weights([weight.detach().numpy() for weight in module.parameters()])
    return model
