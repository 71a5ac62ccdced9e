"""Having each device route its own rows, where one compiled program runs on several."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerasutils._routing.portable import Routing
from kerasutils._routing.rows import Rows
from kerasutils._trace.writes import Draw
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Effect, Outcome, Tensor

# Far from any gap between the seeds that people pick, so no device repeats another generator.
_SEED_GAP = 0x9E3779B1


def on_each_device(
    devices: int,
    route: Callable[[Tensor, Rows, dict[Effect, Tensor]], Any],
    index: Tensor,
    rows: Rows,
    effects: list[Effect],
) -> Outcome | None:
    """Give the joined outcome of `route(index, rows, the effects' first values)`."""
    nothing = Outcome([], {})
    starts = dict(zip(effects, nothing.carried(effects, nothing), strict=True))
    if devices == 1:
        return route(index, rows, starts)

    def here(index: Tensor, *values: Tensor) -> Flat:
        own_starts = {effect: x[0] for effect, x in zip(effects, values[len(rows) :], strict=True)}
        outcome = route(index, dict(zip(rows, values, strict=False)), own_starts)
        return [*(outcome.effects[effect][None] for effect in effects), *outcome.result]

    parted = [_for_each(devices, effect, start) for effect, start in starts.items()]
    found = backend.part(Routing).on_devices(devices, here, [index, *rows.values(), *parted], [])
    ends = {effect: _joined(effect, x) for effect, x in zip(effects, found, strict=False)}
    return Outcome(found[len(effects) :], ends)


def _for_each(devices: int, effect: Effect, start: Tensor) -> Tensor:
    if not isinstance(effect, Draw):
        return ops.stack([start] * devices)
    # A generator's state is a seed and a count of its draws. Each device gets a seed of its own.
    gaps = np.outer(np.arange(devices) * _SEED_GAP % 2**32, [1, 0])
    return start[None] + gaps.astype(start.dtype)


def _joined(effect: Effect, ends: Tensor) -> Tensor:
    if isinstance(effect, Draw):  # No device may make the same draws at the next call.
        return ops.stack([ends[0, 0], ops.max(ends[:, 1])])
    return functools.reduce(effect.combine, ops.unstack(ends))
