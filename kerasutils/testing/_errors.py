"""An exception's own reason, and the place in the user's code that it came from."""

import linecache
import re
import traceback
from types import FrameType
from typing import NamedTuple

from kerasutils.backends.frames import is_library, module_of
from kerasutils.testing._report import plain

_BOILERPLATE = (
    r"\s*(Exception encountered when|File \"|Detected at node|Graph execution error|\^+$)"
)
_MAX_LENGTH = 1500
# Errors that JAX and TensorFlow make only to carry a stack or a status to the real one.
_CARRIERS = ("JaxStackTraceBeforeTransformation", "_NotOkStatusException")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}"


def chain_of(error: BaseException) -> list[BaseException]:
    """Give `error`, and then each error that a library only reworded or failed to reword."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        first_line = next(iter(_words(inner).splitlines()), "")
        is_repeated = first_line[-60:] in plain(str(chain[-1]))
        if not is_repeated and (_own_frames(chain[-1]) or not _own_frames(inner)):
            break
        chain.append(inner)
    return chain


def _words(error: BaseException) -> str:
    text = plain(str(error)).split("Arguments received by")[0]
    lines = (line for line in text.splitlines() if not re.match(_BOILERPLATE, line))
    return "\n".join(line.strip() for line in lines if line.strip())


def reason_of(error: BaseException) -> str:
    shown = (each for each in reversed(chain_of(error)) if type(each).__name__ not in _CARRIERS)
    inner = next(shown, error)
    words = " ".join(_words(inner).split())
    if len(words) > _MAX_LENGTH:  # Some put a whole graph first, and the reason last.
        words = f"{words[: _MAX_LENGTH // 2]} ... {words[-_MAX_LENGTH // 2 :]}"
    return f"{type(inner).__name__}: {words}"


def _own_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if not is_library(module_of(frame))]


def user_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Give the frames of the user's code that `error` passed, with their lines, deepest last."""
    return [entry for each in chain_of(error) for entry in _own_frames(each)]


def place_of(error: BaseException) -> Place | None:
    frames = user_frames(error)
    return Place(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
