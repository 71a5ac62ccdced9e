"""Calling a model in inference, with the variables that it writes passed in and handed back."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from kerasutils._trace.checks import guarded
from kerasutils.backends.keras_internals import current_scope
from kerasutils.backends.types import Tensor, Writer

State = dict[int, tuple[keras.Variable, Tensor]]  # Some variables by id, with their values.


class StateScope(keras.StatelessScope):
    """Gives some variables other values, and notes every write in place of making it."""

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__()
        self.state_mapping = {id(variable): value for variable, value in values}
        self.written: State = {}
        self._outer = current_scope()

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        # An exporter passes the weights in a scope of its own, which Keras's would hide.
        if value is None and self._outer is not None:
            return self._outer.get_current_value(variable)
        return value


def call_in_inference(model: keras.Layer, inputs: Any) -> Any:
    # Without `training`, augmentation layers would go by their default of True.
    return guarded(lambda: model(inputs, training=False))


class ServedCall:
    """The function that a writer traces."""

    def __init__(self, model: keras.Layer, writer: Writer) -> None:
        self._model, self._writer = model, writer

    def __call__(self, inputs: Any, state: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        if self._writer.keeps_state:
            return call_in_inference(self._model, inputs), []
        with StateScope():
            return call_in_inference(self._model, inputs), []
