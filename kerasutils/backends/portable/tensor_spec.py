"""The tensor spec of every backend but TensorFlow, which has its own."""

import keras

from kerasutils.backends.types import Description


class TensorSpec(keras.InputSpec):
    """An `InputSpec` that compares by value and remembers whether its tensor was sparse."""

    def __init__(self, description: Description, name: str | None = None) -> None:
        super().__init__(dtype=description.dtype, shape=description.shape, name=name)
        self.sparse = description.sparse
        self.ragged = description.ragged

    def _fields(self) -> tuple:
        return (self.shape, self.dtype, self.name, self.sparse, self.ragged)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        layout = ", sparse=True" * self.sparse + ", ragged=True" * self.ragged
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype!r}, name={self.name!r}{layout})"
