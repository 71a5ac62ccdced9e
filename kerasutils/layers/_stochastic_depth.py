from typing import Any

import keras

from kerasutils._core.arguments import as_probability, as_seed, summarize
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.calling import (
    LayerBranch,
    call_in_phase,
    either,
    on_default_device,
    with_masks,
)
from kerasutils.layers._shared.wrapper import (
    Wrapper,
    check_layer_argument,
    check_single_input,
    common_spec,
    infer,
)


@keras.saving.register_keras_serializable(package="kerasutils")
class StochasticDepth(Wrapper):
    """A residual connection, `x + block(x)`, whose block is sometimes skipped in training.

    >>> layer = layers.StochasticDepth(keras.layers.Dense(4), rate=0.25)
    >>> layer(keras.Input((4,))).shape
    (None, 4)

    In training the block is skipped for the whole batch with probability `rate`, at no cost, and
    is otherwise scaled by `1 / (1 - rate)`. A skipped block updates no state and adds no loss;
    its weights get a zero gradient. From Huang et al. (2016), "Deep Networks with Stochastic
    Depth".

    Args:
        block: A layer or model whose output has the shape of its input.
        rate: The probability of skipping the block, from 0 to 1.
        seed: An int that makes the sequence of skips repeatable.

    Call arguments:
        inputs: A float tensor.
        training: A bool or a tensor.
        mask: A mask for `inputs`, passed on to the block and to the output.
    """

    _layer_arguments = ("block",)

    def __init__(
        self, block: keras.Layer, rate: float, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.block = check_layer_argument(block, "block")
        self.rate = as_probability(rate, "rate")
        self.seed = as_seed(seed)
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        inputs = on_default_device(with_masks(inputs, mask))

        def residual(training: bool | None, scale: float) -> Tensor:
            update = self._to_compute_dtype(call_in_phase(self.block, inputs, training))
            return keep_mask(inputs + (update if scale == 1 else update * scale), inputs)

        def run(training: bool | None) -> Tensor:
            if not training or self.rate == 0:
                return residual(training, 1)
            keep = self.rate < 1 and backend.runtime.draw_uniform(self.seed_generator) >= self.rate
            scaled = LayerBranch(self.block, lambda: residual(True, 1 / (1 - self.rate)))
            return either(keep, scaled, LayerBranch(None, lambda: inputs))

        return self._by_phase(run, training)

    def _output_spec(self, inputs: Any) -> Any:
        check_single_input(self, inputs)
        if not keras.backend.is_float_dtype(inputs.dtype):
            raise TypeError(
                f"`StochasticDepth` takes floats. Received: {summarize(inputs)}. Cast or embed "
                "the inputs first."
            )
        update = self._to_compute_dtype(infer(self.block, inputs))
        common_spec({"`block`": update, "the skip connection": self._to_compute_dtype(inputs)})
        return inputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "seed": self.seed}
