"""The names that converted code finds in `ag_operators__`."""

import operator
from typing import Any

from kerasutils._autograph.rewrite import expressions
from kerasutils._autograph.runtime import (
    boundary,
    calls,
    conditions,
    context,
    functions,
    indexing,
    iterables,
    loops,
    numbers,
    side_effects,
    values,
)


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
    numbers: ["operands"],
    calls: ["call", "call_unless_layer"],
    conditions: [
        *(
            "as_bool",
            "assertion_fails",
            "logical_and",
            "choose",
            "choose_value",
            "logical_not",
            "nothing",
        ),
        *("logical_or", "shown", "unless", "chained", "compared", "contains", "same"),
    ],
    functions: ["nested"],
    boundary: ["iterated", "settled"],
    context: ["Trying", "handling", "managed", "raised"],
    indexing: ["indexed", "transposed", "viewed", "augmented", "bind", "store", "store_augmented"],
    iterables: ["iterable"],
    loops: ["StepLimit", "deciding", "while_loop", "for_loop"],
    side_effects: ["check_objects"],
    values: ["UNBOUND", "UNUSED", "read"],
}
OPERATORS: dict[str, Any] = {
    **{name: getattr(module, name) for module, names in _BY_MODULE.items() for name in names},
    # The user's code may have other things under these names.
    **{kind.__name__: kind for kind in (AssertionError, BaseException, slice, users_names)},
}
