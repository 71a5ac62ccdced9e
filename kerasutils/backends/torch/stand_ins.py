"""Telling which sizes are unknown while Keras infers shapes on torch.

Keras runs the layer with 83, and then 89, in place of each None, and a size says nothing of where
it came from. So the layer is run once more, with another number, and each size that it asks about
is noted. A size is unknown if it is not the same there.
"""

import collections
import contextlib
import weakref
from typing import Any

from kerasutils._compat.keras_internals import call_context_restored, inference_run
from kerasutils.backends.types import Size, StandIn

_TRIAL_NUMBER = 120  # Far enough from Keras's numbers to survive pooling, and divisible by much.


class _Trial:
    def __init__(self) -> None:
        self.seen: dict[tuple, list[list[int]]] = collections.defaultdict(list)
        self.visits: collections.Counter[tuple] = collections.Counter()


_trials: weakref.WeakKeyDictionary[Any, _Trial] = weakref.WeakKeyDictionary()


def in_trial() -> bool:
    return (run := inference_run()) is not None and run.number == _TRIAL_NUMBER


def mark_unknown(sizes: list[int]) -> list[Size]:
    """Give a `StandIn` for each size that is unknown."""
    if (run := inference_run()) is None:
        return sizes
    if run.number == _TRIAL_NUMBER:
        _trials[run.inference].seen[run.place].append(list(sizes))
        return sizes
    if run.inference not in _trials:
        _trials[run.inference] = _Trial()
        # A layer that fails at this size is still judged by what it had asked until then.
        with contextlib.suppress(Exception), call_context_restored():
            run.again(_TRIAL_NUMBER)
    trial = _trials[run.inference]
    visit, seen = trial.visits[run.number, run.place], trial.seen[run.place]
    trial.visits[run.number, run.place] += 1
    if visit < len(seen) and len(seen[visit]) == len(sizes):
        return [
            n if n == other else StandIn(n) for n, other in zip(sizes, seen[visit], strict=True)
        ]
    # The trial took another path, so a size counts as known if it turned up anywhere there.
    anywhere = {n for visits in trial.seen.values() for each in visits for n in each}
    anywhere.discard(run.number)
    return [n if n in anywhere else StandIn(n) for n in sizes]
