"""Mixtures of experts, and the learned router that they share."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._compat.keras_internals import get_mask
from kerasutils._core.arguments import (
    as_dtype,
    as_int,
    as_non_negative,
    as_tensor,
    dtype_of,
    summarize,
    to_numpy,
)
from kerasutils._core.masks import keep_mask, spread, with_trailing_axes
from kerasutils._core.sizes import product
from kerasutils._experts.tiling import total_along
from kerasutils._routing.portable import Routing
from kerasutils._routing.route import route_leading_axes
from kerasutils._trace.effect import can_count_a_loss
from kerasutils._trace.listening import NO_VISIT, visit
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._wrapper import (
    Wrapper,
    call_in_phase,
    check_layer_list,
    check_single_input,
    infer_all,
    on_default_device,
    with_masks,
)
from kerasutils.utils import in_train_phase


class Choices(NamedTuple):
    tokens: Tensor  # (tokens, features), with zeros for the masked ones.
    weights: Tensor  # (tokens, top_k), in float32.
    numbers: Tensor  # (tokens, top_k). A masked token has the number after the last expert's.
    counts: Tensor  # (devices, experts): how many of each device's tokens chose each expert.


class Routed(Wrapper):
    """A layer that picks experts for each token. It holds the weights `router` and `load`."""

    def __init__(
        self,
        count: int,
        top_k: int,
        balance_weight: float,
        track_load: bool,
        router_initializer: Any,
        normalize: bool | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_experts, self.top_k = count, as_int(top_k, "top_k", minimum=1)
        if self.top_k > count:
            raise ValueError(
                f"`top_k` must be at most the number of experts, {count}. Received: {top_k}."
            )
        self.balance_weight = as_non_negative(balance_weight, "balance_weight")
        self.track_load = bool(track_load)
        self.router_initializer = keras.initializers.get(router_initializer)
        # A single weight that is scaled to 1 would leave the router nothing to learn from.
        self._normalizes = self.top_k > 1 if normalize is None else normalize

    def _check_inputs(self, inputs: Any) -> None:
        check_single_input(self, inputs)
        if len(inputs.shape) < 2 or inputs.shape[-1] is None or "float" not in dtype_of(inputs):
            raise ValueError(
                f"`{type(self).__name__}` takes floats of shape (batch, ..., features), with a "
                f"known number of features. Received: {summarize(inputs)}."
            )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        features, options = input_shape[-1], {"dtype": "float32", "autocast": False}
        self.router = self.add_weight(
            name="router",
            shape=(features, self.num_experts),
            initializer=self.router_initializer,
            **options,
        )
        self.load = self.add_weight(
            name="load",
            shape=(self.num_experts,),
            initializer="zeros",
            trainable=False,
            aggregation="mean",
            **options,
        )
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: features})

    def choose(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Give the weights and the numbers of each token's experts, as `(..., top_k)`."""
        inputs = ops.cast(as_tensor(inputs, "inputs"), self.compute_dtype)
        *leading, features = backend.ops.shape(inputs)
        tokens = backend.ops.reshape(inputs, [product(leading), features])
        _, *chosen = self._choose(tokens, as_tensor(self.router, "router"))
        weights, numbers = (backend.ops.reshape(x, [*leading, self.top_k]) for x in chosen)
        return weights, numbers

    def _choose(self, tokens: Tensor, router: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the probabilities of all experts, and the weights and numbers of the chosen."""
        logits = as_dtype(tokens, "float32") @ router
        # By logit, since each runtime rounds a softmax in its own way, which makes and breaks ties.
        numbers = backend.part(Routing).top_k(logits, self.top_k)
        probabilities = ops.softmax(logits) if self.num_experts > 1 else ops.exp(logits - logits)
        weights = backend.part(Routing).pick(probabilities, numbers)
        if self._normalizes:
            weights = weights / total_along(weights, 1)[:, None]
        return probabilities, weights, numbers

    def _route(self, inputs: Tensor, training: Any) -> Choices:
        """Choose for each token of `inputs`, add the balance loss and note the load."""
        kernels, routing = backend.ops, backend.part(Routing)
        *leading, features = kernels.shape(inputs)
        count = product(leading)
        own = [kernels.reshape(inputs, [count, features])]
        if (mask := get_mask(inputs)) is not None:
            own.append(kernels.reshape(spread(mask, leading), [count, 1]))

        def choose_here(tokens: Tensor, *others: Tensor) -> list[Tensor]:
            *is_real, router = others
            if is_real:  # NaN under the mask must not reach the router.
                tokens = backend.ops.select(is_real[0], tokens, kernels.zeros([], tokens))
            probabilities, weights, numbers = self._choose(tokens, router)
            if is_real:
                numbers = ops.where(is_real[0], numbers, self.num_experts)
                probabilities = ops.where(is_real[0], probabilities, 0)
            counts = routing.counts(numbers, self.num_experts)
            return [tokens, weights, numbers, counts[None], probabilities]

        router = as_tensor(self.router, "router")
        *found, probabilities = routing.on_devices(
            routing.devices_for(own[0]), choose_here, own, [router]
        )
        self._account(found[-1], probabilities, training)
        return Choices(*found)

    def _account(self, counts: Tensor, probabilities: Tensor, training: Any) -> None:
        is_inference = training is None or training is False
        # Inside another routed branch a loss is refused, and inference has no use for one.
        balances = self.balance_weight and (can_count_a_loss() or not is_inference)
        tracks = self.track_load and self.trainable and not is_inference
        if not (balances or tracks):
            return
        counts = as_dtype(total_along(counts, 0), "float32")
        total = ops.maximum(total_along(counts, 0), 1.0)
        load = counts / total
        if balances:
            # The mean probability of each expert, times its load, with the constants in one factor.
            products = total_along(total_along(probabilities, 0) * load, 0)
            self.add_loss(products * (self.balance_weight * self.num_experts * self.top_k) / total)
        if tracks:
            if training is not True:  # A tensor.
                load = in_train_phase(load, as_tensor(self.load, "load"), training)
            self.load.assign(load)

    def _laid_out_as(self, inputs: Tensor, answers: Tensor) -> Tensor:
        """Give an answer for each token the leading axes of `inputs`, and its mask."""
        sizes = [*backend.ops.shape(inputs)[:-1], *backend.ops.shape(answers)[1:]]
        return keep_mask(backend.ops.reshape(answers, sizes), inputs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "top_k": self.top_k,
            "balance_weight": self.balance_weight,
            "track_load": self.track_load,
            "router_initializer": keras.initializers.serialize(self.router_initializer),
        }


@keras.saving.register_keras_serializable(package="kerasutils")
class MixtureOfExperts(Routed):
    """Sends each token to the `top_k` experts that a learned router picks, and mixes their answers.

    >>> experts = [keras.layers.Dense(8, "gelu") for _ in range(4)]
    >>> layers.MixtureOfExperts(experts, top_k=2)(keras.Input((None, 16))).shape
    (None, None, 8)

    A token is a vector along the last axis. The router is a matrix followed by a softmax, in
    float32. With `top_k=1` the answer is scaled by the expert's probability, so that the router
    learns (Fedus et al., 2022). With more, the chosen probabilities are scaled to sum to 1. A tie
    goes to the expert that comes first.

    An expert runs only on its own tokens, `(tokens, features)`, and no token is dropped. It must
    treat them independently, as for `smart_route`. A masked token goes to no expert, gets zeros,
    and counts in neither the balance nor the load.

    Args:
        experts: Layers or models that give one tensor each, all of one shape.
        top_k: How many experts each token goes to.
        balance_weight: The weight of a loss that spreads the tokens over the experts. Before this
            weight it is 1 for an even spread, and grows as a few experts take over. 0.01 is usual.
        track_load: Whether training updates `load`. Turn it off inside another routed branch.
        router_initializer: The initializer of `router`.

    Call arguments:
        inputs: A float tensor of shape `(batch, ..., features)`.
        training: A bool or a tensor, passed on to the experts.
        mask: A mask of the tokens, passed on to the output.

    Attributes:
        router: The weight of shape `(features, experts)`.
        load: A variable with each expert's share of the tokens of the last training batch. The
            shares sum to 1. For any other inputs, use `choose`.
    """

    _layer_arguments = ("experts",)

    def __init__(
        self,
        experts: Sequence[keras.Layer],
        top_k: int = 2,
        *,
        balance_weight: float = 0.0,
        track_load: bool = True,
        router_initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        listed = check_layer_list(experts, "experts")
        super().__init__(
            len(listed), top_k, balance_weight, track_load, router_initializer, None, **kwargs
        )
        self.experts = listed

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        inputs = on_default_device(with_masks(inputs, mask))
        tokens, weights, numbers, _ = self._route(inputs, training)

        def run(training: bool | None) -> Tensor:
            experts: dict[str, Any] = {
                f"`experts[{i}]`": functools.partial(call_in_phase, expert, training=training)
                for i, expert in enumerate(self.experts)
            }
            return route_leading_axes(numbers, experts, ops.stack([tokens] * self.top_k, 1))

        answers = self._to_compute_dtype(self._by_phase(run, training))
        weights = with_trailing_axes(ops.cast(weights, answers.dtype), len(answers.shape))
        return self._laid_out_as(inputs, ops.sum(answers * weights, 1))

    def _output_spec(self, inputs: Any) -> Any:
        self._check_inputs(inputs)
        tokens = keras.KerasTensor((None, inputs.shape[-1]), self.compute_dtype)
        answers = infer_all(self.experts, "experts", tokens)
        if keras.tree.is_nested(answers) or "float" not in answers.dtype:
            found = keras.tree.map_structure(summarize, answers)
            raise ValueError(f"Each expert must give one float tensor. They give {found}.")
        return keras.KerasTensor((*inputs.shape[:-1], *answers.shape[1:]), self.compute_dtype)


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
