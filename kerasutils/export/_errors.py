"""Saying why a converter failed."""

import re

from kerasutils._probing.errors import chain_of, reason_of

_ADVICE = {
    r"TracerBoolConversion|as a Python `bool`|guard on data-dependent": (
        "A Python `if` or `while` needs the value of a tensor. Decorate its function with "
        "`autograph`, or use `smart_cond` or `smart_while`."
    ),
    r"InconclusiveDimension|ncompatible shapes|Cannot concatenate": (
        "If the model takes only some sizes, such as multiples of 32, declare them in `sizes`. To "
        "branch on a size, compare `dim_size` in `smart_cond`."
    ),
    r"specialized it to be a constant": (
        "A layer uses a dynamic size as a Python number. Read it with `shape_list` or `dim_size`, "
        "or fix that axis by naming it None in `dynamic_axes`."
    ),
}


def conversion_failure(format: str, error: BaseException) -> ValueError:
    """Give the converter's own words, with advice only if they show what to do."""
    evidence = " ".join(f"{type(cause).__name__} {cause}" for cause in chain_of(error))
    advice = [text for sign, text in _ADVICE.items() if re.search(sign, evidence)]
    start = f"The model could not be converted to {format!r}."
    return ValueError(" ".join([start, *advice, f"The converter said:\n{reason_of(error)}"]))
