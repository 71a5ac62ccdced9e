"""Settings that `Layer.__init__` silently resets, because they were made before it ran."""

from collections.abc import Iterable
from typing import Any

import keras

from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Advice, Failure, Needs, is_stock
from kerasutils.testing._watch import calls_to

# What `Layer.__init__` gives each, unless it is told otherwise.
DEFAULTS = {
    "supports_masking": False,
    "supports_jit": True,
    "trainable": True,
    "autocast": True,
    "input_spec": None,
    "activity_regularizer": None,
}


def check_early_settings(case: Case, names: Iterable[str]) -> None:
    def early(arguments: dict[str, Any]) -> tuple[keras.Layer, list[str]]:
        layer = arguments["self"]
        return layer, [n for n in names if getattr(layer, n, DEFAULTS[n]) is not DEFAULTS[n]]

    with calls_to([keras.Layer.__init__], early) as calls:
        case.built_layer()
    for _, (layer, found) in calls:
        for name in found if not is_stock(layer) else ():
            if getattr(layer, name) is DEFAULTS[name]:
                raise Failure(
                    f"`{type(layer).__name__}` sets `{name}`, but it ends up as {DEFAULTS[name]}.",
                    Advice(
                        f"`self.{name}` is set before `super().__init__()`, which resets it.",
                        "call `super().__init__(**kwargs)` first.",
                    ),
                    Needs.NOTHING,
                )
