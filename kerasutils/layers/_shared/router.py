"""The learned router of a mixture of experts, with its balance loss and its record of the load."""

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
)
from kerasutils._core.masks import keep_mask, spread
from kerasutils._core.sizes import product
from kerasutils._experts.tiling import total_along
from kerasutils._routing.portable import Routing
from kerasutils._trace.effect import can_count_a_loss
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.wrapper import Wrapper, check_single_input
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
        *leading, features = backend.ops.of(inputs)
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
        sizes, routing = backend.ops, backend.part(Routing)
        *leading, features = sizes.of(inputs)
        count = product(leading)
        own = [sizes.reshape(inputs, [count, features])]
        if (mask := get_mask(inputs)) is not None:
            own.append(sizes.reshape(spread(mask, leading), [count, 1]))

        def choose_here(tokens: Tensor, *others: Tensor) -> list[Tensor]:
            *is_real, router = others
            if is_real:  # NaN under the mask must not reach the router.
                tokens = backend.ops.select(is_real[0], tokens, sizes.zeros([], tokens))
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
        sizes = [*backend.ops.of(inputs)[:-1], *backend.ops.of(answers)[1:]]
        return keep_mask(backend.ops.reshape(answers, sizes), inputs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "top_k": self.top_k,
            "balance_weight": self.balance_weight,
            "track_load": self.track_load,
            "router_initializer": keras.initializers.serialize(self.router_initializer),
        }
