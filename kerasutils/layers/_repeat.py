import functools
from typing import Any

import keras
from keras import ops

from kerasutils._compat.keras_internals import get_mask
from kerasutils._control.loop import read_checkpoints
from kerasutils._core.arguments import as_int, as_non_negative
from kerasutils._core.masks import with_trailing_axes
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.layers._wrapper import (
    Wrapper,
    call_in_phase,
    check_layer_argument,
    common_spec,
    infer,
    on_default_device,
    passes_mask_on,
    with_masks,
)
from kerasutils.utils import smart_scan, smart_while


@keras.saving.register_keras_serializable(package="kerasutils")
class Repeat(Wrapper):
    """Applies one layer again and again: the loop for functional models.

    >>> halve = layers.Repeat(keras.layers.Rescaling(0.5), tolerance=1.5)
    >>> float(halve(np.full((1, 1), 16.0))[0, 0])
    1.0

    It stops after the first step whose largest change is below `tolerance`, or after `max_steps`
    steps. The change is taken over the whole batch, but not where a mask hides the input. The
    layer updates its state and adds its losses once for each step taken.

    Args:
        layer: A layer or model whose outputs have the structure and shapes of its inputs.
        max_steps: The most steps to take, 1 or more. With None there is no limit, but a change
            that is NaN ends the loop.
        tolerance: A positive number, or None to take all `max_steps` steps.
        checkpoints: The most copies of the inputs that the gradient keeps, as for `smart_while`.

    Call arguments:
        inputs: A tensor or a nested structure of tensors.
        training: A bool or a tensor, passed on to `layer`.
        mask: A mask for `inputs`, passed on to `layer`.
    """

    _layer_arguments = ("layer",)

    def __init__(
        self,
        layer: keras.Layer,
        max_steps: int | None = None,
        tolerance: float | None = None,
        *,
        checkpoints: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.layer = check_layer_argument(layer, "layer")
        if max_steps is None and not tolerance:
            raise ValueError("`Repeat` needs `max_steps`, or a `tolerance` above 0, to ever stop.")
        self.max_steps = None if max_steps is None else as_int(max_steps, "max_steps", minimum=1)
        self.checkpoints = read_checkpoints(checkpoints)
        self.tolerance = None if tolerance is None else as_non_negative(tolerance, "tolerance")

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        inputs = self._to_compute_dtype(on_default_device(with_masks(inputs, mask)))

        def run(training: bool | None) -> Any:
            def apply(x: Any) -> Any:
                return self._to_compute_dtype(call_in_phase(self.layer, x, training))

            def step(state: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
                y = apply(state[0])
                return y, self._is_moving(state[0], y)

            options: dict[str, Any] = {"checkpoints": self.checkpoints}
            if self.tolerance is None:
                options["length"] = self.max_steps
                return smart_scan(lambda x, _: (apply(x), None), inputs, **options)[0]
            return smart_while(lambda x: x[1], step, (inputs, True), self.max_steps, **options)[0]

        return self._by_phase(run, training)

    def _is_moving(self, before: Any, after: Any) -> Tensor:
        moving = []
        for x, y in zip(keras.tree.flatten(before), keras.tree.flatten(after), strict=True):
            if x is None:
                continue
            change = ops.abs(ops.cast(y, "float32") - ops.cast(x, "float32"))
            is_moving = change >= self.tolerance
            if self.max_steps is not None:  # NaN has not settled, and never may.
                is_moving = ops.logical_or(is_moving, ops.isnan(change))
            if (mask := get_mask(x)) is not None:
                is_moving = ops.logical_and(is_moving, with_trailing_axes(mask, len(x.shape)))
            moving.append(backend.checks.any(is_moving))  # A routed branch may not take a sum.
        return functools.reduce(ops.logical_or, moving)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask if passes_mask_on(self.layer, inputs, previous_mask) else None

    def _output_spec(self, inputs: Any) -> Any:
        outputs = {"`layer`": infer(self.layer, inputs), "its input": inputs}
        return common_spec({name: self._to_compute_dtype(x) for name, x in outputs.items()})

    def get_config(self) -> dict[str, Any]:
        options = ("max_steps", "tolerance", "checkpoints")
        return super().get_config() | {name: getattr(self, name) for name in options}
