from typing import Any

import keras

from kerasutils._core.arguments import as_int, as_tensor, to_numpy
from kerasutils._trace.listening import NO_VISIT, visit
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.calling import on_default_device, with_masks
from kerasutils.layers._shared.router import Routed


@keras.saving.register_keras_serializable(package="kerasutils")
class StackedExperts(Routed):
    """The feed-forward block of Mixtral and Qwen's mixtures, with all experts in stacked weights.

    >>> experts = layers.StackedExperts(8, 32, top_k=2)
    >>> experts(keras.Input((None, 16))).shape, tuple(experts.up_kernel.shape)
    ((None, None, 16), (8, 16, 32))

    A token is a vector along the last axis. Expert `e` answers it with
    `(activation(x @ gate_kernel[e]) * (x @ up_kernel[e])) @ down_kernel[e]`, or if it is not gated,
    with `activation(x @ up_kernel[e]) @ down_kernel[e]`. The router is that of `MixtureOfExperts`,
    and a tie goes to the expert that comes first.

    An expert works only on its own tokens, and no token is dropped. A masked token goes to no
    expert, gets zeros, and counts in neither the balance nor the load.

    Args:
        num_experts: How many experts there are. The compiled program is the same for any number.
        hidden_units: The width inside each expert.
        top_k: How many experts each token goes to.
        activation: A name, a function or a layer. Those of `keras.activations` run fastest.
        gated: Whether each expert has a gate.
        balance_weight: The weight of a loss that spreads the tokens over the experts. Before this
            weight it is 1 for an even spread, and grows as a few experts take over.
        normalize: Whether a token's chosen probabilities are scaled to sum to 1, which Qwen calls
            `norm_top_k_prob`. By default they are, unless `top_k` is 1.
        track_load: Whether training updates `load`. Turn it off inside a routed branch.
        kernel_initializer: The initializer of the kernels. One that scales by the fan-in or the
            fan-out counts those of one expert.
        router_initializer: The initializer of `router`.

    Call arguments:
        inputs: A float tensor of shape `(batch, ..., features)`. The output has the same shape.
        training: A bool or a tensor.
        mask: A mask of the tokens, passed on to the output.

    Attributes:
        router: The weight of shape `(features, num_experts)`.
        gate_kernel: The weight of shape `(num_experts, features, hidden_units)`, or None.
        up_kernel: The weight of shape `(num_experts, features, hidden_units)`.
        down_kernel: The weight of shape `(num_experts, hidden_units, features)`.
        load: A variable with each expert's share of the tokens of the last training batch. The
            shares sum to 1. For any other inputs, use `choose`.
    """

    _layer_arguments = ()

    def __init__(
        self,
        num_experts: int,
        hidden_units: int,
        top_k: int = 2,
        *,
        activation: Any = "silu",
        gated: bool = True,
        balance_weight: float = 0.01,
        normalize: bool | None = None,
        track_load: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        router_initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        count = as_int(num_experts, "num_experts", minimum=1)
        normalize = None if normalize is None else bool(normalize)
        super().__init__(
            count, top_k, balance_weight, track_load, router_initializer, normalize, **kwargs
        )
        self.hidden_units = as_int(hidden_units, "hidden_units", minimum=1)
        self.activation = keras.activations.get(activation)
        self.gated, self.normalize = bool(gated), normalize
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        features, units = input_shape[-1], self.hidden_units
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation(keras.KerasTensor((None, units), self.compute_dtype))
        self.gate_kernel = self._add_kernel("gate_kernel", features, units) if self.gated else None
        self.up_kernel = self._add_kernel("up_kernel", features, units)
        self.down_kernel = self._add_kernel("down_kernel", units, features)

    def _add_kernel(self, name: str, rows: int, columns: int) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=(self.num_experts, rows, columns),
            initializer=_for_a_stack(self.kernel_initializer, self.num_experts),
            autocast=False,  # Only the experts that have tokens are cast.
        )

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        from kerasutils._experts.products import mix_experts  # Keeps the import light.

        inputs = on_default_device(with_masks(inputs, mask))
        self._check_inputs(inputs)
        choices = self._route(inputs, training)
        if (heard := visit("route")) is not NO_VISIT and not (
            backend.loops.is_tracing() or backend.control.is_traced(choices.counts)
        ):
            heard.chose(tuple(to_numpy(choices.counts).sum(0).tolist()))
        kernels = (self.gate_kernel, self.up_kernel, self.down_kernel)
        stacks = [as_tensor(kernel, kernel.name) for kernel in kernels if kernel is not None]
        return self._laid_out_as(inputs, mix_experts(*choices, stacks, self.activation))

    def _output_spec(self, inputs: Any) -> keras.KerasTensor:
        self._check_inputs(inputs)
        dtype = self.compute_dtype if self.autocast else inputs.dtype
        return keras.KerasTensor(inputs.shape, dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_experts": self.num_experts,
            "hidden_units": self.hidden_units,
            "activation": keras.activations.serialize(self.activation),
            "gated": self.gated,
            "normalize": self.normalize,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
        }


def _for_a_stack(initializer: Any, count: int) -> Any:
    """Give a copy, which draws anew unless it has a seed, and does not take the stack for a fan."""
    if not isinstance(initializer, keras.Initializer):
        return initializer
    config = initializer.get_config()
    if not isinstance(initializer, keras.initializers.VarianceScaling):
        return type(initializer).from_config(config)
    return keras.initializers.VarianceScaling(
        initializer.scale * count, initializer.mode, initializer.distribution, config.get("seed")
    )
