"""Saying why a converter failed."""

import re
import traceback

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
_WRAPPER_LINES = r"Exception encountered when|Arguments received by|The error above occurred|  • "


def conversion_failure(format: str, error: BaseException) -> ValueError:
    """Give the converter's own words, with advice only if they show what to do."""
    causes = [error]
    while (cause := _cause_of(causes[-1])) and cause not in causes:
        causes.append(cause)
    # Wrappers add their own boilerplate, so the first error to be raised goes first.
    reasons = dict.fromkeys(map(_reason, (causes[-1], error)))
    said = "\n".join(reasons)
    evidence = " ".join(f"{type(cause).__name__} {cause}" for cause in causes)
    advice = [text for sign, text in _ADVICE.items() if re.search(sign, evidence)]
    start = f"The model could not be converted to {format!r}."
    return ValueError(" ".join([start, *advice, f"The converter said:\n{said}"]))


def _cause_of(error: BaseException) -> BaseException | None:
    """torch runs whole layers inside an `except` block, whose error is no cause of theirs."""
    if error.__cause__ or (handled := error.__context__) is None or not handled.__traceback__:
        return error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    handler = handled.__traceback__.tb_frame
    # Keras rewords an error `from None`, and cuts its own frames out of the traceback.
    is_reworded = error.__suppress_context__ and handler not in frames
    return handled if is_reworded or handler in frames[-3:] else None


def _reason(error: BaseException) -> str:
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines()
    text = "\n".join(line for line in lines if line and not re.match(_WRAPPER_LINES, line))
    # Some converters put a whole graph first, and the reason last.
    text = text if len(text) < 2000 else f"{text[:1000]} ... {text[-1000:]}"
    return f"{type(error).__name__}: {text}"
