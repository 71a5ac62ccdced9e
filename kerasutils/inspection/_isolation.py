"""Running a model eagerly, in such a way that nothing of it changes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras

from kerasutils._compat.keras_internals import (
    as_inner_calls,
    current_scope,
    flatten_layers,
    forget_loss,
    stored_value,
)
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._trace.calls import call_listener
from kerasutils._trace.writes import initialize_deferred_variables
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.inspection.portable import Inspection


class Witness(Protocol):
    def read(self, variable: keras.Variable) -> None: ...

    def added_loss(self, loss: Tensor) -> None: ...


class _DiscardingScope(keras.StatelessScope):
    """Takes this thread's writes and losses. Nothing is copied, and nothing has to be put back."""

    def __init__(self, layers: list[keras.Layer], witness: Witness) -> None:
        super().__init__(collect_losses=True)
        self._outer, self._owners, self._witness = current_scope(), layers, witness

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self._witness.read(variable)
        value = super().get_current_value(variable)
        if value is None and self._outer is not None:
            value = self._outer.get_current_value(variable)
        if value is None and stored_value(variable) is None:
            initialize_deferred_variables()  # Else each read would draw a new initial value.
        # Keras hands a regularizer whatever the scope gives, so None will not do.
        return stored_value(variable) if value is None else value

    def add_loss(self, loss: Tensor) -> None:
        # A layer knows its losses by `id`, and a freed one of an earlier call may have had this.
        self.forget(loss)
        self._witness.added_loss(loss)
        super().add_loss(loss)

    def forget(self, loss: Tensor) -> None:
        for layer in self._owners:
            forget_loss(layer, loss)


@contextlib.contextmanager
def isolated(model: keras.Layer, witness: Witness) -> Iterator[None]:
    layers = flatten_layers(model)
    scope = _DiscardingScope(layers, witness)
    try:
        with backend.part(Inspection).own_state_restored(model), as_inner_calls(), scope:
            yield
    finally:
        for loss in scope.losses:
            scope.forget(loss)


def as_plain_python(model: keras.Layer) -> contextlib.AbstractContextManager:
    """Keep layers from tracing their own methods, which would hide the values inside."""
    return wrapped(
        [
            Wrapping(keras.Layer, "rematerialized_call", _if_heard(lambda _, call, *a, **k: call)),
            *(
                Wrapping(layer, name, _if_heard(method))
                for layer in flatten_layers(model)
                for name, method in backend.part(Inspection).python_methods(layer).items()
            ),
        ]
    )


def _if_heard(plain: Callable) -> Callable[[Callable], Callable]:
    def wrap(usual: Callable) -> Callable:
        def either(*args: Any, **kwargs: Any) -> Any:
            return (usual if call_listener() is None else plain)(*args, **kwargs)

        return either

    return wrap
