"""Walking the attributes of a layer and of all the layers inside it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from kerasutils.backends.keras_internals import flatten_layers


class Attribute(NamedTuple):
    owner: keras.Layer
    position: int  # Of the owner among all the layers. The outermost is at 0.
    name: str
    value: Any
    is_keras_own: bool  # Whether every layer has it, as part of Keras's bookkeeping.

    @property
    def label(self) -> str:
        """A name that two layers of the same build give to the same attribute."""
        if not self.position:
            return self.name
        return f"{type(self.owner).__name__} (layer {self.position}).{self.name}"


def attributes_of(layer: keras.Layer) -> Iterator[Attribute]:
    bookkeeping = vars(keras.Layer())
    for position, inner in enumerate(flatten_layers(layer)):
        for name, value in vars(inner).items():
            yield Attribute(inner, position, name, value, name in bookkeeping)
