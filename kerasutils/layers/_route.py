import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._core.arguments import summarize
from kerasutils._routing.route import check_row_index
from kerasutils.backends.types import Tensor
from kerasutils.layers._wrapper import (
    Wrapper,
    call_in_phase,
    check_layer_list,
    infer_all,
    on_default_device,
    passes_mask_on,
    with_masks,
)
from kerasutils.utils import smart_route


@keras.saving.register_keras_serializable(package="kerasutils")
class Route(Wrapper):
    """Gives each example or token to one of several layers: routing for functional models.

    >>> inputs = keras.Input((1,))
    >>> route = layers.Route([None, keras.layers.Rescaling(10.0)])
    >>> model = keras.Model(inputs, route(inputs, index=inputs[:, 0] > 1))
    >>> model.predict(np.array([[1.0], [2.0]]), verbose=0).tolist()
    [[1.0], [20.0]]

    Each layer runs only on its own rows, `(rows, ...)`, and must treat them independently, as for
    `smart_route`. So it may hold `Dropout`, but no `BatchNormalization` that trains.

    Args:
        branches: Layers or models that give the same shapes and dtypes. None is the identity.

    Call arguments:
        inputs: A tensor or a nested structure of tensors.
        index: An integer or bool tensor whose shape is the leading axes of every input.
        training: A bool or a tensor, passed on to the layers.
        mask: A mask for `inputs`, passed on with the rows.
    """

    _layer_arguments = ("branches",)

    def __init__(self, branches: Sequence[keras.Layer | None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.branches = check_layer_list(branches, "branches", may_be_none=True)

    def __call__(self, inputs: Any, index: Any, **kwargs: Any) -> Any:
        index = np.array(index) if isinstance(index, list | tuple) else index
        check_row_index(index)
        return super().__call__(inputs, index=index, **kwargs)

    def build(self, inputs_shape: Any, index_shape: Any) -> None:  # type: ignore[override]
        self.compute_output_shape(inputs_shape, index_shape)

    def call(self, inputs: Any, index: Tensor, training: Any = None, mask: Any = None) -> Any:
        inputs, index = on_default_device((with_masks(inputs, mask), index))

        def run(training: bool | None) -> Any:
            branches = [
                None
                if layer is None
                else functools.partial(call_in_phase, layer, training=training)
                for layer in self.branches
            ]
            return smart_route(index, branches, inputs)

        return self._by_phase(run, training)

    def compute_output_spec(self, inputs: Any, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._routed_spec(self._call_specs(inputs, kwargs.get("mask")), tuple(index.shape))

    def compute_output_shape(self, inputs_shape: Any, index_shape: Any) -> Any:  # type: ignore[override]
        outputs = self._routed_spec(self._symbolic_inputs(inputs_shape), tuple(index_shape))
        return keras.tree.map_structure(lambda x: None if x is None else x.shape, outputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        keeps = all(passes_mask_on(layer, inputs, previous_mask) for layer in self.branches)
        return previous_mask if keeps else None

    def _routed_spec(self, inputs: Any, index_shape: tuple) -> Any:
        rank, leading = len(index_shape), list(index_shape)

        def as_rows(x: Any) -> Any:
            pairs = list(zip(x.shape, leading, strict=False))
            if len(pairs) < rank or any(None not in pair and pair[0] != pair[1] for pair in pairs):
                raise ValueError(
                    "The shape of `index` must be the leading axes of every input. Received: "
                    f"{index_shape} for `index`, and an input that is {summarize(x)}."
                )
            leading[:] = [b if a is None else a for a, b in pairs]
            rows = keras.KerasTensor((None, *x.shape[rank:]), x.dtype)
            if (mask := get_mask(x)) is not None:
                set_mask(rows, keras.KerasTensor((None, *mask.shape[rank:]), "bool"))
            return rows

        def in_place(y: Any) -> Any:
            return None if y is None else keras.KerasTensor((*leading, *y.shape[1:]), y.dtype)

        rows = keras.tree.map_structure(lambda x: None if x is None else as_rows(x), inputs)
        return keras.tree.map_structure(in_place, infer_all(self.branches, "branches", rows))
