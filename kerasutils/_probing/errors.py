"""An exception's own reason, and the place in the user's code that it came from."""

import dis
import re
import traceback
from types import FrameType

import keras

from kerasutils._compat.frames import Place, is_library, module_of

_BOILERPLATE = (
    r"\s*(Exception encountered when|File \"|Detected at node|Graph execution error|\^+$"
    r"|The error above occurred|-+$|For simplicity, JAX has removed)"
)
_MAX_LENGTH = 1500
# Errors that JAX and TensorFlow make only to carry a stack or a status to the real one.
_CARRIERS = ("JaxStackTraceBeforeTransformation", "_NotOkStatusException")


def plain(text: str) -> str:
    """Drop the escape codes that Keras puts in its errors, and any other control character."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x09\x0b-\x1f\x7f-\x9f]", "", text)


def chain_of(error: BaseException) -> list[BaseException]:
    """Give `error`, and then each error that a library only reworded or failed to reword."""
    chain = [error]
    while (inner := _cause_of(chain[-1])) and inner not in chain:
        chain.append(inner)
    return chain


def _cause_of(error: BaseException) -> BaseException | None:
    if (inner := error.__cause__ or error.__context__) is None:
        return None
    first_line = next(iter(_words(inner).splitlines()), "")
    if first_line and first_line[-60:] in plain(str(error)):
        return inner
    if type(inner) is type(error) and not _words(error):
        return inner  # Keras has passed the words to a class whose first argument is another thing.
    if _own_frames(error) and not _is_raised_by_a_library(error):
        return None  # The user's own words.
    if error.__cause__ or not inner.__traceback__:
        return error.__cause__
    # torch runs whole layers inside an `except` block, whose error is no cause of theirs.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_the_handler = inner.__traceback__.tb_frame in frames[-3:]
    return inner if is_from_the_handler or (_own_frames(inner) and not _own_frames(error)) else None


def _is_raised_by_a_library(error: BaseException) -> bool:
    """Whether a framework raised it. Ours, like the user's, say what their cause means."""
    module = module_of(list(traceback.walk_tb(error.__traceback__))[-1][0])
    return is_library(module) and module.partition(".")[0] not in ("keras", "kerasutils")


def notes_of(error: BaseException) -> list[str]:
    notes = (note for each in chain_of(error) for note in getattr(each, "__notes__", ()))
    return list(filter(None, map(_words, dict.fromkeys(notes))))


def _words(error: BaseException | str) -> str:
    text = plain(str(error)).split("Arguments received by")[0]
    lines = (line for line in text.splitlines() if not re.match(_BOILERPLATE, line))
    return "\n".join(line.strip() for line in lines if line.strip())


def reason_of(error: BaseException) -> str:
    """Give the type and the words of the first error to be raised, on one line."""
    shown = (each for each in reversed(chain_of(error)) if type(each).__name__ not in _CARRIERS)
    inner = next(shown, error)
    return f"{type(inner).__name__}: {shortened(' '.join(_words(inner).split()), _MAX_LENGTH)}"


def shortened(text: str, length: int = 300) -> str:
    """Keep both ends of a long text. Some errors put a whole graph first, and the reason last."""
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 :]}"


def _own_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if not is_library(module_of(frame))]


def user_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Give the frames of the user's code that `error` passed, with their lines, deepest last."""
    return [entry for each in chain_of(error) for entry in _own_frames(each)]


def is_raised_by_user(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert` in the user's code, and not from an op."""
    steps = chain_of(error)[-1].__traceback__
    while steps and steps.tb_next:
        steps = steps.tb_next
    if steps is None or is_library(module_of(steps.tb_frame)):
        return False
    return dis.opname[steps.tb_frame.f_code.co_code[steps.tb_lasti]] == "RAISE_VARARGS"


def place_of(error: BaseException) -> Place | None:
    frames = user_frames(error)
    return Place(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None


def layer_of(error: BaseException) -> keras.Layer | None:
    """Give the innermost layer whose code `error` passed."""
    frames = (frame for e in chain_of(error) for frame, _ in traceback.walk_tb(e.__traceback__))
    owners = [frame.f_locals.get("self") for frame in frames]
    return next((owner for owner in reversed(owners) if isinstance(owner, keras.Layer)), None)
