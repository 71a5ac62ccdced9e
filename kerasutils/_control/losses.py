"""Where the losses that a run-time branch adds end up."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import keras
from keras import ops

from kerasutils._control.scope import RecordingScope
from kerasutils.backends.keras_internals import current_scope
from kerasutils.backends.types import Tensor


class _Collector(threading.local):
    layer: keras.Layer | None = None


_collector = _Collector()

# A layer recognises its losses by `id`. If a branch's loss were freed, a later loss could take its
# id and be counted by two layers, so each lives as long as the scope that counts them.
_kept_alive: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def losses_added_to(layer: keras.Layer) -> Iterator[None]:
    """Have `layer` report the losses of whichever run-time branches are taken in this context."""
    outer, _collector.layer = _collector.layer, layer
    try:
        yield
    finally:
        _collector.layer = outer


def can_count_a_loss() -> bool:
    """Whether `add_loss` would work here: outside traced control flow, or in one of our layers."""
    return _collector.layer is not None or not isinstance(current_scope(), RecordingScope)


def total_loss(scope: RecordingScope) -> Tensor:
    """Sum the losses that a branch added, to be carried out of it."""
    if _collector.layer is None:
        raise ValueError(
            "`add_loss` was called, directly or by an activity regularizer, in a run-time branch "
            "or a traced loop. Keras would count that loss once, however often the code runs. Make "
            "the code a layer and run it with `kerasutils.layers.Cond` or `Repeat`, or return the "
            "loss with its other results and call `add_loss` once, outside."
        )
    if scope.root is not None:
        _kept_alive.setdefault(scope.root, []).extend(scope.losses)
    first, *rest = (ops.sum(ops.cast(loss, keras.config.floatx())) for loss in scope.losses)
    return sum(rest, first)


def report_loss(loss: Tensor) -> None:
    assert _collector.layer is not None, "`total_loss` refuses a loss that no layer collects"
    _collector.layer.add_loss(loss)
