"""Running a call again in the backward pass, with the draws and writes of the forward one."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops

from kerasutils._compat.keras_internals import no_remat_inside, outermost_call
from kerasutils._core.arguments import dtype_of
from kerasutils._core.masks import keep_mask
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.effect import Effect, Region, Write, exact_value, write_to
from kerasutils._trace.recording import is_repeatable
from kerasutils.backends import backend
from kerasutils.backends.types import Outcome, Tensor

_MAX_RUNS = 1024  # Of one layer, whose backward passes are still to come.


@dataclasses.dataclass
class _Snapshot:
    """What the variables that one run wrote had held before it, and the `training` it inherited."""

    values: dict[Effect, Tensor]
    training: Any = None
    is_used: bool = False


_snapshots = weakref.WeakKeyDictionary[keras.Layer, dict[int, _Snapshot]]()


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
        with no_remat_inside(layer), is_repeatable.holding(True):
            outcome = recording.record(
                lambda: call(*own_args, **own_kwargs), values, region=Region(may_not_run=False)
            )
        found.append((Layout(outcome.result), list(outcome.effects)))
        return [*by_path(outcome.result).values(), *outcome.effects.values()]

    inputs = [*(arguments[i] for i in floats), *(exact_value(x.subject) for x in trained)]
    results, (layout, effects) = keras.remat(pure)(*inputs), found[0]
    # torch writes a variable in place, and the second run must start from what the first saw.
    start |= _values_before(effects)
    values = dict(zip(effects, results[len(layout.paths) :], strict=True))
    return layout.rearranged(recording.apply(Outcome(layout.pack(results), values)))


def call_under_checkpoint(layer: keras.Layer, call: functools.partial) -> Any:
    """Make a call that an enclosing checkpoint may repeat. A repeat starts as the first run did."""
    if is_repeatable.get() or (run := backend.runtime.checkpointed_run()) is None:
        return call()
    (number, is_repeat), snapshots = run, _snapshots.setdefault(layer, {})
    if is_repeat and number not in snapshots:
        raise ValueError(
            f"The layer `{layer.name}` is being run again for its gradient, but cannot find the "
            "state that it first ran with. Leave `preserve_rng_state` on in torch's `checkpoint`."
        )
    start = snapshots[number] if is_repeat else _Snapshot({})
    start.is_used = is_repeat
    if start.training is not None and call.keywords.get("training") is None:
        call = functools.partial(call, training=start.training)  # Keras has forgotten it by now.
    training = getattr(outermost_call(), "training", None)
    # The enclosing checkpoint saves the memory, so no layer in here needs one of its own.
    with no_remat_inside(layer), is_repeatable.holding(True):
        outcome = recording.record(call, start.values, region=Region(may_not_run=False))
    if is_repeat:
        kept = {effect: x for effect, x in outcome.effects.items() if not isinstance(effect, Write)}
        return recording.apply(outcome._replace(effects=kept))
    for age, old in enumerate(reversed(list(snapshots))):
        if snapshots[old].is_used or age >= _MAX_RUNS:
            del snapshots[old]
    snapshots[number] = _Snapshot(_values_before(outcome.effects), training)
    return recording.apply(outcome)


def _values_before(effects: Iterable[Effect]) -> dict[Effect, Tensor]:
    return {x: ops.copy(exact_value(x.subject)) for x in effects if isinstance(x, Write)}
