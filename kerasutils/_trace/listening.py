"""Telling listeners which way control flow goes.

A conditional, a loop or a route calls `visit` as it begins, runs each branch or step inside
`Visit.part`, and reports what the data chose with `Visit.chose`.
"""

import collections
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import keras

from kerasutils._compat.frames import caller_place, running_layers
from kerasutils._compat.keras_internals import in_shape_inference, outermost_call
from kerasutils.backends.trace import Purpose, current_trace, tracing

Kind = Literal["cond", "loop", "route"]

# The line that made each of our own layers. The line of their control flow would be one of ours.
creation_sites: weakref.WeakKeyDictionary[keras.Layer, str] = weakref.WeakKeyDictionary()


# The listeners of all threads. `smart_cond` looks here first, which is quicker than the trace.
open_listeners: list["Listener"] = []


class Site(NamedTuple):
    """One construct in one place. It is the same in an eager run and in a trace of the model."""

    kind: Kind
    layers: tuple[keras.Layer, ...]  # Those that are running, outermost first.
    line: str  # The user's file and line.
    within: "tuple[Site, str] | None"  # The construct around this one, and which part of it.
    occurrence: int  # How often the same layers and line have come before, in that part.


class Listener:
    """Observes the control flow that runs inside `listening`. Override what is of interest."""

    def began(self, site: Site) -> None:
        """A construct has begun."""

    def entered(self, site: Site, label: str, is_traced: bool) -> None:
        """A branch or a step is about to be traced, or else to be run on real values."""

    def chose(self, site: Site, value: Any) -> None:
        """Real values have chosen a branch, a number of steps, or the rows of each branch."""

    def steer(self, site: Site, selector: Any, labels: Sequence[str]) -> Any:
        """Give the selector that the construct is to go by. See `Visit.steer`."""
        return selector


class Place:
    """The part of a construct that is running, or the top level, and what has begun in it."""

    def __init__(self, within: tuple[Site, str] | None = None) -> None:
        self._within, self._call = within, outermost_call()
        self._seen: collections.Counter[tuple] = collections.Counter()

    def next_site(self, kind: Kind) -> Site:
        # A converter may trace the model several times, and each time must give the same sites.
        if self._within is None and self._call is not outermost_call():
            self._call, self._seen = outermost_call(), collections.Counter()
        layers = running_layers()
        key = kind, layers, (layers and creation_sites.get(layers[-1])) or caller_place()
        self._seen[key] += 1
        return Site(*key, self._within, self._seen[key] - 1)


@contextlib.contextmanager
def listening(listener: Listener, purpose: Purpose = Purpose.CHECK) -> Iterator[None]:
    listeners = (*current_trace().listeners, listener)
    open_listeners.append(listener)
    try:
        with tracing(purpose=purpose, listeners=listeners, place=Place()):
            yield
    finally:
        open_listeners.remove(listener)


class Visit:
    """One run of a construct. With no site, nobody is listening."""

    def __init__(self, site: Site | None) -> None:
        self._site = site

    def part(self, label: str, is_traced: bool = False) -> contextlib.AbstractContextManager:
        """Run a branch or a step. Listeners are not told of one whose label is empty."""
        if self._site is None:
            return _NOTHING
        for listener in _listeners(is_traced) if label else ():
            listener.entered(self._site, label, is_traced)
        return tracing(place=Place((self._site, label)))

    def steer(self, selector: Any, labels: Sequence[str]) -> Any:
        """Let a listener overrule a predicate or an index, to force a part that no input takes.

        `selector` is a bool, an int or a tensor of those, and `labels[selector]` the label of the
        part that it picks, or "" for none. A loop passes only the answer to its first test.
        """
        if self._site is not None:
            for listener in _listeners(is_traced=True):
                selector = listener.steer(self._site, selector, labels)
        return selector

    def chose(self, value: Any) -> None:
        if self._site is not None:
            for listener in _listeners(is_traced=False):
                listener.chose(self._site, value)


_NOTHING = contextlib.nullcontext()
NO_VISIT = Visit(None)


def visit(kind: Kind) -> Visit:
    trace = current_trace()
    if not trace.listeners or not _listeners(is_traced=True):
        return NO_VISIT
    site = trace.place.next_site(kind)
    for listener in trace.listeners:
        listener.began(site)
    return Visit(site)


def _listeners(is_traced: bool) -> tuple[Listener, ...]:
    """No listener is told of a run for shapes, nor of the choices in code that may not run."""
    trace = current_trace()
    may_not_happen = not is_traced and trace.region is not None and trace.region.may_not_run
    is_for_shapes = trace.purpose is Purpose.SHAPES or in_shape_inference()
    return () if may_not_happen or is_for_shapes else trace.listeners
