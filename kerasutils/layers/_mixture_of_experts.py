import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._control.route import route_leading_axes
from kerasutils._core.arguments import as_int, as_non_negative, as_tensor, summarize
from kerasutils._core.masks import keep_mask, spread, with_trailing_axes
from kerasutils._core.sizes import product
from kerasutils._trace.losses import can_count_a_loss
from kerasutils.backends import backend
from kerasutils.backends.keras_internals import get_mask
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.calling import call_in_phase, on_default_device
from kerasutils.layers._shared.inference import infer_all
from kerasutils.layers._shared.masks import with_masks
from kerasutils.layers._shared.wrapper import Wrapper, check_layer_list, check_single_input
from kerasutils.utils import shape_list


@keras.saving.register_keras_serializable(package="kerasutils")
class MixtureOfExperts(Wrapper):
    """Sends each token to the `top_k` experts that a learned router picks, and mixes their answers.

    >>> experts = [keras.layers.Dense(8, "gelu") for _ in range(4)]
    >>> layers.MixtureOfExperts(experts, top_k=2)(keras.Input((None, 16))).shape
    (None, None, 8)

    A token is a vector along the last axis. The router is a matrix followed by a softmax, in
    float32. With `top_k=1` the answer is scaled by the expert's probability, so that the router
    learns (Fedus et al., 2022). With more, the chosen probabilities are scaled to sum to 1.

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
        super().__init__(**kwargs)
        self.experts = check_layer_list(experts, "experts")
        self.top_k = as_int(top_k, "top_k", minimum=1)
        if self.top_k > len(self.experts):
            raise ValueError(
                f"`top_k` must be at most the number of experts, {len(self.experts)}. Received: "
                f"{top_k}."
            )
        self.balance_weight = as_non_negative(balance_weight, "balance_weight")
        self.track_load = bool(track_load)
        self.router_initializer = keras.initializers.get(router_initializer)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        count, options = len(self.experts), {"dtype": "float32", "autocast": False}
        self.router = self.add_weight(
            name="router",
            shape=(input_shape[-1], count),
            initializer=self.router_initializer,
            **options,
        )
        self.load = self.add_weight(
            name="load",
            shape=(count,),
            initializer="zeros",
            trainable=False,
            aggregation="mean",
            **options,
        )
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def choose(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Give the weights and the numbers of each token's experts, as `(..., top_k)`."""
        tokens = ops.cast(as_tensor(inputs, "inputs"), self.compute_dtype)
        return self._choose(self._probabilities(tokens))

    def _probabilities(self, tokens: Tensor) -> Tensor:
        logits = ops.matmul(ops.cast(tokens, "float32"), self.router)
        return ops.softmax(logits) if len(self.experts) > 1 else ops.exp(logits - logits)

    def _choose(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        numbers = ops.cast(ops.top_k(ops.stop_gradient(probabilities), self.top_k)[1], "int32")
        weights = ops.sum(self._one_hot(numbers) * probabilities[..., None, :], -1)
        return weights / ops.sum(weights, -1, keepdims=True) if self.top_k > 1 else weights, numbers

    def _one_hot(self, numbers: Tensor) -> Tensor:
        every = ops.arange(len(self.experts), dtype="int32")
        return ops.cast(ops.equal(numbers[..., None], every), "float32")

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        inputs = on_default_device(with_masks(inputs, mask))
        *leading, features = shape_list(inputs)
        tokens = backend.sizes.reshape(inputs, [product(leading), features])
        if (is_real := get_mask(inputs)) is not None:
            is_real = backend.sizes.reshape(spread(is_real, leading), [product(leading), 1])
            tokens = ops.where(is_real, tokens, 0)  # NaN under the mask must not reach the router.
        probabilities = self._probabilities(tokens)
        weights, numbers = self._choose(probabilities)
        if is_real is not None:
            numbers = ops.where(is_real, numbers, len(self.experts))
            probabilities = ops.where(is_real, probabilities, 0)
        counts = ops.sum(self._one_hot(numbers), (0, 1))
        total = ops.maximum(ops.sum(counts), 1)
        # Inside another routed branch a loss is refused, and inference has no use for one.
        is_inference = training is None or training is False
        if self.balance_weight and (can_count_a_loss() or not is_inference):
            mean_probabilities = ops.sum(probabilities, 0) * self.top_k / total
            imbalance = len(self.experts) * ops.sum(counts / total * mean_probabilities)
            self.add_loss(self.balance_weight * imbalance)

        def run(training: bool | None) -> Tensor:
            if training and self.trainable and self.track_load:
                self.load.assign(counts / total)
            experts: dict[str, Any] = {
                f"`experts[{i}]`": functools.partial(call_in_phase, expert, training=training)
                for i, expert in enumerate(self.experts)
            }
            return route_leading_axes(numbers, experts, ops.stack([tokens] * self.top_k, 1))

        answers = self._to_compute_dtype(self._by_phase(run, training))
        weights = with_trailing_axes(ops.cast(weights, answers.dtype), len(answers.shape))
        mixed = ops.sum(answers * weights, 1)
        return keep_mask(backend.sizes.reshape(mixed, [*leading, *shape_list(mixed)[1:]]), inputs)

    def _output_spec(self, inputs: Any) -> Any:
        check_single_input(self, inputs)
        if len(inputs.shape) < 2 or inputs.shape[-1] is None or "float" not in inputs.dtype:
            raise ValueError(
                "`MixtureOfExperts` takes floats of shape (batch, ..., features), with a known "
                f"number of features. Received: {summarize(inputs)}."
            )
        tokens = keras.KerasTensor((None, inputs.shape[-1]), self.compute_dtype)
        answers = infer_all(self.experts, "experts", tokens)
        if keras.tree.is_nested(answers) or "float" not in answers.dtype:
            found = keras.tree.map_structure(summarize, answers)
            raise ValueError(f"Each expert must give one float tensor. They give {found}.")
        return keras.KerasTensor((*inputs.shape[:-1], *answers.shape[1:]), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "top_k": self.top_k,
            "balance_weight": self.balance_weight,
            "track_load": self.track_load,
            "router_initializer": keras.initializers.serialize(self.router_initializer),
        }
