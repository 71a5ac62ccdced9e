"""What a correct layer may do differently once it is compiled, or on another backend."""

from typing import NamedTuple

import numpy as np
from keras import ops

from kerasutils._control.route import route_leading_axes
from kerasutils._probing.comparing import difference
from kerasutils.backends.keras_internals import is_seed_state
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Skip
from kerasutils.testing._example import Example
from kerasutils.testing._watch import BLIND, calls_to, is_blind


class Freedom(NamedTuple):
    is_unsorted: bool  # It calls `top_k(sorted=False)`, whose order is each kernel's own.
    routes: bool  # It may draw in a routed branch, which gets its rows in other batches.

    @classmethod
    def of(cls, case: Case, example: Example) -> "Freedom":
        layer = case.built_layer(example)
        with calls_to([ops.top_k, route_leading_axes]) as calls:
            example.run(layer, training=True)
        names = [name for name, arguments in calls if not arguments.get("sorted")]
        may_route = route_leading_axes.__name__ in names
        return cls("top_k" in names, may_route and any(map(is_seed_state, layer.variables)))

    def difference(
        self, actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float
    ) -> str:
        found = difference(actual, expected, tolerance)
        if found and not difference(_sorted(actual), _sorted(expected), tolerance):
            if is_blind():
                raise Skip(
                    BLIND.format("whether the outputs' order comes from an unsorted `top_k`")
                )
            return "" if self.is_unsorted else found
        return found


def _sorted(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Sort all that belongs to one example."""
    return [
        np.sort(x.reshape(len(x) if x.ndim > 1 else 1, -1).astype("float64")) if x.size else x
        for x in arrays
    ]
