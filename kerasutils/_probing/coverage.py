"""Noting which branches are traced and which are taken, so that an export can say what it tried."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kerasutils._trace.listening import Listener, Site, listening
from kerasutils.backends.trace import Purpose

_STEP_COUNTS = 3


class Way(NamedTuple):
    """One branch of one conditional or route, or the body of one loop."""

    site: Site
    label: str
    steps: int | None = None  # For a loop that has ended, how many steps it took.

    def __str__(self) -> str:
        layers, line, again = self.site.layers, self.site.line, self.site.occurrence
        owner = f" of the layer `{layers[-1].name}`" if layers else ""
        return (
            f"{self.label}{owner} ({line}{f', call {again + 1} from that line' if again else ''})"
        )


class Coverage(Listener):
    def __init__(self) -> None:
        self.traced: dict[Way, None] = {}  # A set, in order.
        self.taken: set[Way] = set()

    def entered(self, site: Site, label: str, is_traced: bool) -> None:
        if not is_traced:
            self.taken.add(Way(site, label))
        # No input can take a layer that decides by its own state down another branch.
        elif not (site.layers and getattr(site.layers[-1], "_decides_by_state", False)):
            self.traced[Way(site, label)] = None

    def chose(self, site: Site, value: Any) -> None:
        if site.kind == "loop":
            self.taken.add(Way(site, "", value))


@contextlib.contextmanager
def watching(purpose: Purpose = Purpose.CHECK) -> Iterator[Coverage]:
    with listening(coverage := Coverage(), purpose):
        yield coverage


def is_covered(traced: Iterable[Way], taken: set[Way]) -> bool:
    """Whether every branch was taken, and every loop ran for several different numbers of steps."""
    counts = Counter(way.site for way in taken if way.steps is not None)
    return all(
        way in taken and counts.get(way.site, _STEP_COUNTS) >= _STEP_COUNTS for way in traced
    )
