from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_int
from kerasutils.layers._shared.calling import (
    LayerBranch,
    call_in_phase,
    either,
    on_default_device,
    passes_mask_on,
    with_masks,
)
from kerasutils.layers._shared.wrapper import Wrapper, check_layer_argument, common_spec, infer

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
