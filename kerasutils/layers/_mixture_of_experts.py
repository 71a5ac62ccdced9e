import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import summarize
from kerasutils._core.masks import with_trailing_axes
from kerasutils._routing.route import route_leading_axes
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.calling import call_in_phase, on_default_device, with_masks
from kerasutils.layers._shared.router import Routed
from kerasutils.layers._shared.wrapper import check_layer_list, infer_all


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
