"""The names that converted code finds in `ag_operators__`."""

import operator
from typing import Any

from kerasutils._autograph import (
    arithmetic,
    calls,
    comparisons,
    conditions,
    converting,
    crossing,
    failures,
    for_loops,
    items,
    iterables,
    loops,
    side_effects,
    stores,
    values,
)
from kerasutils._autograph.syntax import expressions


def users_names(names: dict[str, Any]) -> dict[str, Any]:
    """Give what `locals()` would."""
    ours = [n for n in names if n.startswith("ag_") and n.endswith("__")]
    return {
        n: values.read(x) for n, x in names.items() if n not in ours and x is not values.UNBOUND
    }


_IN_PLACE = [f"i{name.rstrip('_')}" for name in expressions.OPERATORS.values()]
_BY_MODULE = {
    operator: [
        *expressions.OPERATORS.values(),
        *expressions.COMPARISONS.values(),
        *_IN_PLACE,
        "getitem",
    ],
    arithmetic: ["operands"],
    calls: ["call", "call_unless_layer"],
    comparisons: ["chained", "compared", "contains", "same"],
    conditions: [
        *("as_bool", "assertion_fails", "both", "choose", "choose_value", "negated", "nothing"),
        *("one_of", "shown", "unless"),
    ],
    converting: ["nested"],
    crossing: ["iterated", "settled"],
    failures: ["Trying", "handling", "managed", "raised"],
    for_loops: ["for_loop"],
    items: ["indexed", "transposed", "viewed"],
    stores: ["augmented", "bind", "store", "store_augmented"],
    iterables: ["iterable"],
    loops: ["Bound", "deciding", "while_loop"],
    side_effects: ["check_objects"],
    values: ["UNBOUND", "UNUSED", "read"],
}
OPERATORS: dict[str, Any] = {
    **{name: getattr(module, name) for module, names in _BY_MODULE.items() for name in names},
    # The user's code may have other things under these names.
    **{kind.__name__: kind for kind in (AssertionError, BaseException, slice, users_names)},
}
