"""Running a call again in the backward pass, with the draws and writes of the forward one."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasutils._core.dtypes import dtype_of
from kerasutils._core.masks import keep_mask
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.effect import Effect, Region
from kerasutils._trace.writes import Write, exact_value, write_to
from kerasutils.backends.keras_internals import no_remat_inside
from kerasutils.backends.types import Outcome, Tensor


def rematerialized(
    layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Do what `keras.remat(call)` does, which on its own repeats or leaks every effect."""
    arguments = keras.tree.flatten((args, kwargs))
    floats = [i for i, x in enumerate(arguments) if ops.is_tensor(x) and "float" in dtype_of(x)]
    trained = list(map(write_to, layer.trainable_variables))
    start: dict[Effect, Tensor] = {
        write_to(v): exact_value(v) for v in layer.non_trainable_variables
    }
    found: list[tuple[Layout, list[Effect]]] = []

    def pure(*tensors: Tensor) -> list[Tensor]:
        given = {i: keep_mask(x, arguments[i]) for i, x in zip(floats, tensors, strict=False)}
        own_args, own_kwargs = keras.tree.pack_sequence_as(
            (args, kwargs), [given.get(i, x) for i, x in enumerate(arguments)]
        )
        values = start | dict(zip(trained, tensors[len(floats) :], strict=True))
        with no_remat_inside(layer):  # This covers the layers inside it already.
            outcome = recording.record(
                lambda: call(*own_args, **own_kwargs), values, region=Region(may_not_run=False)
            )
        found.append((Layout(outcome.result), list(outcome.effects)))
        return [*by_path(outcome.result).values(), *outcome.effects.values()]

    inputs = [*(arguments[i] for i in floats), *(exact_value(x.subject) for x in trained)]
    results, (layout, effects) = keras.remat(pure)(*inputs), found[0]
    # torch writes a variable in place, and the second run must start from what the first saw.
    start |= {x: ops.copy(exact_value(x.subject)) for x in effects if isinstance(x, Write)}
    values = dict(zip(effects, results[len(layout.paths) :], strict=True))
    return layout.rearranged(recording.apply(Outcome(layout.pack(results), values)))
