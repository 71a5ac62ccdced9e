"""Calling a model in inference, with the variables that it writes passed in and handed back."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from kerasutils._compat.keras_internals import current_scope
from kerasutils._probing.coverage import Coverage
from kerasutils._trace.checks import guarded
from kerasutils._trace.listening import listening
from kerasutils.backends.trace import Purpose
from kerasutils.backends.types import Tensor

State = dict[int, tuple[keras.Variable, Tensor]]  # Some variables by id, with their values.


class StateScope(keras.StatelessScope):
    """Gives some variables other values, and notes every write in place of making it."""

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__()
        self.state_mapping = {id(variable): value for variable, value in values}
        self.written: State = {}
        self.read: set[int] = set()
        self._outer = current_scope()

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self.read.add(id(variable))
        value = super().get_current_value(variable)
        # An exporter passes the weights in a scope of its own, which Keras's would hide.
        if value is None and self._outer is not None:
            return self._outer.get_current_value(variable)
        return value


def call_in_inference(model: keras.Layer, inputs: Any) -> Any:
    # Without `training`, augmentation layers would go by their default of True.
    return guarded(lambda: model(inputs, training=False))


class ServedCall:
    """The function that a writer traces. It notes how far the tracing got.

    Args:
        model: What to call.
        state: The variables to pass in and hand back, or None if the file keeps them inside.
    """

    def __init__(self, model: keras.Layer, state: Sequence[keras.Variable] | None) -> None:
        self._model, self._state = model, state
        self.coverage = Coverage()
        self.has_returned = False
        self.reads = 0  # How many variables it read, which tells how far a failed trace got.
        self.undeclared: list[keras.Variable] = []  # Those that it wrote, but are not in `state`.

    def __call__(self, inputs: Any, values: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        if self._state is None:
            outputs, self.has_returned = self._call(inputs), True
            return outputs, []
        scope = StateScope(zip(self._state, values, strict=True))
        try:
            with scope:
                outputs = self._call(inputs)
        finally:
            self.reads = len(scope.read)
        known = set(map(id, self._state))
        self.undeclared = [v for key, (v, _) in scope.written.items() if key not in known]
        if self.undeclared:  # There is no use in converting this trace.
            raise ValueError(
                f"`{self.undeclared[0].path}` is written, but is no part of the state."
            )
        self.has_returned = True
        return outputs, [scope.state_mapping[id(variable)] for variable in self._state]

    def _call(self, inputs: Any) -> Any:
        # Only here, since saving on TensorFlow also traces calls that the artifact never serves.
        with listening(self.coverage, Purpose.EXPORT):
            return call_in_inference(self._model, inputs)
