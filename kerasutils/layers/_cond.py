from typing import Any

import keras
import numpy as np

from kerasutils._control.cond import check_selector
from kerasutils._core.operations import is_keras_tensor
from kerasutils.backends import backend, owner_of
from kerasutils.layers._variable_reader import VariableReader
from kerasutils.layers._wrapper import (
    LayerBranch,
    Wrapper,
    call_in_phase,
    check_layer_argument,
    common_spec,
    either,
    fresh_specs,
    infer,
    on_default_device,
    passes_mask_on,
    with_masks,
)
from kerasutils.utils import smart_cond


@keras.saving.register_keras_serializable(package="kerasutils")
class Cond(Wrapper):
    """Runs one of two layers: the conditional for functional models.

    >>> inputs = keras.Input((4,))
    >>> is_loud = keras.ops.max(inputs) > 1
    >>> outputs = layers.Cond(keras.layers.Rescaling(0.5))(inputs, pred=is_loud)
    >>> model = keras.Model(inputs, outputs)
    >>> model.predict(np.full((1, 4), 8.0), verbose=0)
    array([[4., 4., 4., 4.]], dtype=float32)

    Both layers are built and saved. Only the chosen one runs, updates its state and adds its
    losses; the other's weights get a zero gradient. `pred` decides for the whole batch.

    Args:
        true_layer: The layer or model to run when `pred` is true. None is the identity.
        false_layer: The layer or model to run otherwise. None is the identity.

    Call arguments:
        inputs: A tensor or a nested structure of tensors, given to the chosen layer.
        pred: A Python bool, or a one-element bool or integer tensor or `keras.Variable`. With
            those, both layers must give the same shapes and dtypes.
        training: A bool or a tensor, passed on to the chosen layer.
        mask: A mask for `inputs`, passed on to the chosen layer.
    """

    _layer_arguments = ("true_layer", "false_layer")

    def __init__(
        self, true_layer: keras.Layer | None, false_layer: keras.Layer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        for name, layer in zip(self._layer_arguments, (true_layer, false_layer), strict=True):
            setattr(self, name, None if layer is None else check_layer_argument(layer, name))
        self._branches_agree = True

    def __call__(self, inputs: Any, pred: Any, **kwargs: Any) -> Any:
        if isinstance(pred, keras.Variable) and not backend.runtime.xla_can_read(pred):
            self.supports_jit = False
        return super().__call__(inputs, pred=_recordable(pred, inputs), **kwargs)

    def build(self, input_shape: Any) -> None:
        specs = self._branch_specs(self._symbolic_inputs(input_shape))
        try:
            common_spec(specs)
        except ValueError:  # No fault yet: with a Python predicate they need not agree.
            self._branches_agree = False

    def call(self, inputs: Any, pred: Any, training: Any = None, mask: Any = None) -> Any:
        if not self._branches_agree and owner_of(pred).is_tensor(pred):
            # Raise now if they differ: an eager call would work, but the compiled model would not.
            self._output_spec(self._call_specs(inputs, mask))
        inputs = on_default_device(with_masks(inputs, mask))

        def run(training: bool | None) -> Any:
            def through(layer: keras.Layer | None) -> LayerBranch:
                return LayerBranch(
                    layer,
                    lambda: inputs if layer is None else call_in_phase(layer, inputs, training),
                )

            return either(pred, through(self.true_layer), through(self.false_layer))

        return self._by_phase(run, training)

    def compute_output_spec(self, inputs: Any, pred: Any, *args: Any, **kwargs: Any) -> Any:
        if owner_of(pred).is_tensor(pred):
            check_selector(pred, "pred")
            return super().compute_output_spec(inputs, **kwargs)
        true, false = self._branch_specs(self._call_specs(inputs, kwargs.get("mask"))).values()
        return fresh_specs(smart_cond(pred, lambda: true, lambda: false))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        # A mask that a branch makes is attached as the branch runs, so only a kept one is declared.
        layers = (self.true_layer, self.false_layer)
        keeps = all(passes_mask_on(layer, inputs, previous_mask) for layer in layers)
        return previous_mask if keeps else None

    def _output_spec(self, inputs: Any) -> Any:
        return common_spec(self._branch_specs(inputs))

    def _branch_specs(self, inputs: Any) -> dict[str, Any]:
        layers = {f"`{name}`": getattr(self, name) for name in self._layer_arguments}
        return {name: infer(layer, inputs) for name, layer in layers.items()}


def _recordable(pred: Any, inputs: Any) -> Any:
    """Give a predicate in a form that a functional model can keep and save."""
    if isinstance(pred, np.bool_ | np.integer):
        return bool(pred)
    if isinstance(pred, keras.Variable):
        check_selector(pred, "pred")
        if symbolic := list(filter(is_keras_tensor, keras.tree.flatten(inputs))):
            return VariableReader(pred)(symbolic[0])
    return pred
