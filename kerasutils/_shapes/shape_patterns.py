"""Matching shapes with patterns such as "batch ... 64"."""

import functools
from typing import Any

from kerasutils.backends.types import Size

REST = "..."


@functools.lru_cache(maxsize=1024)
def _words(pattern: str) -> tuple[str | int, ...]:
    words = pattern.split()
    for word in words:
        if not (word == REST or word.isdecimal() or word.isidentifier()):
            raise ValueError(
                f"The pattern {pattern!r} holds {word!r}. Write names, sizes, `_` for any size and "
                "`...` for any axes, with spaces between them."
            )
    if words.count(REST) > 1:
        raise ValueError(f"The pattern {pattern!r} may hold `...` only once.")
    return tuple(int(word) if word.isdecimal() else word for word in words)


def matched(pattern: str, sizes: list[Size], label: str) -> list[tuple[Any, int]]:
    """Pair each name or size in `pattern` with its axis. `label` is what errors call the tensor."""
    words = _words(pattern)
    cut = words.index(REST) if REST in words else len(words)
    before, after = words[:cut], words[cut + 1 :]
    rank = len(before) + len(after)
    if len(sizes) < rank or (len(sizes) > rank and REST not in words):
        raise ValueError(
            f"{label} has {len(sizes)} axes, but its pattern {pattern!r} has "
            f"{'at least ' * (REST in words)}{rank}. Write `...` for any number of axes."
        )
    pairs = [*enumerate(before), *enumerate(after, len(sizes) - len(after))]
    return [(word, axis) for axis, word in pairs if word != "_"]
