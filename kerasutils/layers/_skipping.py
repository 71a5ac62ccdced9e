"""Layers that skip the one they own: at random, or until training has warmed up."""

from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_int, as_probability, as_seed, summarize
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._wrapper import (
    LayerBranch,
    Wrapper,
    call_in_phase,
    check_layer_argument,
    check_single_input,
    common_spec,
    either,
    infer,
    on_default_device,
    passes_mask_on,
    with_masks,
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


_MAX_STEP = 2**31 - 1


@keras.saving.register_keras_serializable(package="kerasutils")
class WarmupGate(Wrapper):
    """The identity for the first `steps` training steps, and `layer` from then on.

    >>> gate = layers.WarmupGate(keras.layers.Rescaling(10.0), steps=2)
    >>> x = np.ones((1, 1), "float32")
    >>> [float(gate(x, training=True)[0, 0]) for _ in range(3)]
    [1.0, 1.0, 10.0]

    Only calls with `training=True` advance the counter, `step`. Inference follows the counter,
    which is saved with the model.

    Args:
        layer: A layer or model whose outputs have the shapes of its inputs.
        steps: How many training steps to wait.

    Call arguments:
        inputs: A tensor or a nested structure of tensors.
        training: A bool or a tensor.
        mask: A mask for `inputs`, passed on to `layer`.
    """

    _layer_arguments = ("layer",)
    _decides_by_state = True  # So an export does not ask for inputs that take the other branch.

    def __init__(self, layer: keras.Layer, steps: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = check_layer_argument(layer, "layer")
        self.steps = as_int(steps, "steps", minimum=0)
        if self.steps > _MAX_STEP:
            raise ValueError(f"`steps` must be at most {_MAX_STEP:,}. Received: {steps}.")
        # "int" is int64 on TensorFlow, which keeps int32 variables off the GPU.
        self.step = self.add_weight(
            name="step", shape=(), dtype="int", initializer="zeros", trainable=False
        )

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        inputs = on_default_device(with_masks(inputs, mask))

        def run(training: bool | None) -> Any:
            is_open = ops.greater_equal(self.step, self.steps)
            if training:
                self.step.assign(ops.minimum(self.step, _MAX_STEP - 1) + 1)

            def through_layer() -> Any:
                return self._to_compute_dtype(call_in_phase(self.layer, inputs, training))

            closed = LayerBranch(None, lambda: self._to_compute_dtype(inputs))
            return either(is_open, LayerBranch(self.layer, through_layer), closed)

        return self._by_phase(run, training)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask if passes_mask_on(self.layer, inputs, previous_mask) else None

    def _output_spec(self, inputs: Any) -> Any:
        outputs = {"`layer`": infer(self.layer, inputs), "the closed gate": inputs}
        return common_spec({name: self._to_compute_dtype(x) for name, x in outputs.items()})

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "steps": self.steps}
