"""Noting which branches are traced and which are taken, so that an export can say what it tried."""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import keras

from kerasutils.backends.keras_internals import current_scope

_OUR_FOLDER = str(Path(__file__).parent.parent)
_STEP_COUNTS = 3


class Site(NamedTuple):
    """One branch of one conditional, or the body of one loop."""

    layer: keras.Layer | None  # The innermost one, so that two layers of one class differ.
    place: str  # The file and line.
    label: str
    steps: int | None = None  # For a loop that has ended, how many steps it took.

    def __str__(self) -> str:
        owner = "" if self.layer is None else f" of the layer `{self.layer.name}`"
        return f"{self.label}{owner} ({self.place})"


class Coverage(NamedTuple):
    traced: dict[Site, None]  # A set, in order.
    taken: set[Site]
    thread: int


# Empty unless an export is running. A plain list, since every `smart_cond` looks at it.
watchers: list[Coverage] = []
# Where each of our own layers was made, or None if no input can change its choice.
places: weakref.WeakKeyDictionary[keras.Layer, str | None] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def watching() -> Iterator[Coverage]:
    coverage = Coverage({}, set(), threading.get_ident())
    watchers.append(coverage)
    try:
        yield coverage
    finally:
        watchers[:] = [other for other in watchers if other is not coverage]


def note(site: Site | None, is_traced: bool) -> None:
    """Note that a branch is about to be traced, or to be run for real."""
    if site is None:
        return
    for coverage in list(watchers):
        if coverage.thread == threading.get_ident():
            if is_traced:
                coverage.traced[site] = None
            elif not getattr(current_scope(), "may_not_run", False):
                coverage.taken.add(site)


def note_steps(site: Site | None, steps: int) -> None:
    if site is not None:
        note(site._replace(steps=steps), is_traced=False)
        note(site if steps else None, is_traced=False)


def is_covered(traced: Iterable[Site], taken: set[Site]) -> bool:
    """Whether every branch was taken, and every loop ran for several different numbers of steps."""
    counts = Counter(site._replace(steps=None) for site in taken if site.steps is not None)
    return all(site in taken and counts.get(site, _STEP_COUNTS) >= _STEP_COUNTS for site in traced)


def caller_place() -> str:
    """Give the file and line of the nearest caller outside kerasutils."""
    frames = (f for f in _frames() if not f.f_code.co_filename.startswith(_OUR_FOLDER))
    return next(f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames)


def site_here(label: str) -> Site | None:
    owners: Iterator[Any] = (
        frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_name == "call"
    )
    layer = next((owner for owner in owners if isinstance(owner, keras.Layer)), None)
    place = "" if layer is None else places.get(layer, "")
    return None if place is None else Site(layer, place or caller_place(), label)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
