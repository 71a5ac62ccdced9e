"""The names that converted code finds in `ag_operators__`."""

import operator
from typing import Any

from kerasutils._autograph.rewrite import expressions
from kerasutils._autograph.runtime import (
    aliases,
    boundary,
    calls,
    conditions,
    context,
    functions,
    indexing,
    iterables,
    loops,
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
    aliases: ["changing", "changing_item", "check_copy", "shared"],
    boundary: ["iterated", "static_subject"],
    calls: ["call", "call_for_effect", "call_unless_layer", "item", "quantify"],
    conditions: [
        *("as_bool", "assertion_fails", "binary", "chained", "choose", "choose_among"),
        *("choose_value", "compared", "contains", "logical_and", "logical_not", "logical_or"),
        *("negative", "nothing", "same", "shown", "static_filter", "unless"),
    ],
    context: ["Trying", "handling", "managed", "raised"],
    functions: ["nested"],
    indexing: ["indexed", "transposed", "viewed", "augmented", "bind", "store", "store_augmented"],
    iterables: ["comprehended", "iterable"],
    loops: ["StepLimit", "deciding", "while_loop", "for_loop"],
    side_effects: ["check_objects"],
    values: ["UNBOUND", "UNUSED", "read"],
}
OPERATORS: dict[str, Any] = {
    **{name: getattr(module, name) for module, names in _BY_MODULE.items() for name in names},
    # The user's code may have other things under these names.
    **{kind.__name__: kind for kind in (AssertionError, BaseException, slice, users_names)},
}
