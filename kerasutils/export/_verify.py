"""Comparing an exported artifact with the model that it came from."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import difference, flat_arrays, tolerance_for


class Mismatch(ValueError):
    """The artifact was written, but does not do what the model does."""


class LiveModel:
    """The model itself, which also tells which sizes are valid input."""

    def __init__(self, model: keras.Layer, batch: Batch) -> None:
        self._model, self._batch = model, batch
        if not model.built:
            model(keras.tree.map_structure(keras.ops.convert_to_tensor, batch.data), training=False)
        self(batch)  # A bad example fails here, with the model's own error.
        self.tolerance = tolerance_for(model)

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        with keras.StatelessScope():  # Exporting must not move the model's state.
            inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, batch.data)
            return flat_arrays(self._model(inputs, training=False))

    def works(self, batch: Batch) -> bool:
        try:
            self(batch)
        except Exception:  # Any error means that the model does not take this size.
            return False
        return True

    def tie_axes(self) -> Batch:
        return self._batch.tied(self.works)

    def larger(self, batch: Batch, axis: Axis) -> Batch:
        """Grow one axis, to a size with no factor in common with the old one if possible."""
        size = batch.size(axis)
        if self.works(grown := batch.resized(axis, 2 * size + 1)):
            return grown
        try:
            self(grown := batch.resized(axis, 2 * size))
        except Exception as error:
            raise ValueError(
                f"The model itself fails when {batch.describe(axis)} is {2 * size} and not {size}, "
                "so that axis cannot be dynamic. Make the model take any size there; or, in "
                "`dynamic_axes`, give the axis the name of those that it must match, or None to "
                f"fix it. The error was: {error}"
            ) from error
        return grown

    def traceable(self, batch: Batch) -> Batch:
        """Grow each dynamic axis of size 1, which an exporter would take for fixed."""
        for axis in batch.axes:
            grown = self.larger(batch, axis)
            batch = grown if batch.size(axis) == 1 else batch
        return batch


def verify(artifact: Callable[[Any], Any], live: LiveModel, batch: Batch) -> None:
    for where, probe in _probes(live, batch):
        expected = live(probe)
        try:
            actual = flat_arrays(artifact(probe.data))
        except Exception as error:
            # Keras may let a kernel outgrow its input and give nothing, where a runtime refuses.
            if _is_void(expected) and not _is_void(live(batch)):
                continue
            raise Mismatch(f"The exported model fails {where}: {error}") from error
        if found := difference(actual, expected, live.tolerance):
            raise Mismatch(
                f"The exported model differs from the live one {where}: {found}. The usual "
                "causes are a size that a layer reads as a Python number, where `dim_size` and "
                "`shape_list` would keep it dynamic; randomness in inference; and an op that the "
                "converter gets wrong."
            )


def _is_void(outputs: list[np.ndarray]) -> bool:
    return any((x != x).all() for x in outputs)  # Empty, or nothing but NaN.


def _probes(live: LiveModel, batch: Batch) -> Iterator[tuple[str, Batch]]:
    yield "on the example", batch
    for axis in batch.axes:
        probes = [live.larger(batch, axis)]
        if batch.size(axis) > 1 and batch.can_shrink(axis):
            probes += filter(live.works, [batch.resized(axis, 1)])
        for probe in probes:
            yield f"when {batch.describe(axis)} has size {probe.size(axis)}", probe
