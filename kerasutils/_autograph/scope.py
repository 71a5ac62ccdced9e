"""Running the blocks of one statement for a trace, and then taking back all that they did."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from kerasutils._autograph import failures, merging, values
from kerasutils._autograph.places import Items, Name, Place, place_for
from kerasutils._autograph.running import Refusal, current
from kerasutils._autograph.side_effects import Change, Watch, undo
from kerasutils._autograph.syntax.sites import RESULT, Site
from kerasutils._autograph.values import UNUSED
from kerasutils._compat.frames import caller_place
from kerasutils._core.heap import cells_of

Values = list[Any]  # Those of all the places, in a row.


class _Forbidden(Exception):
    """A block has changed an object that cannot be carried."""


@dataclasses.dataclass  # So that the search for tensors with masks finds its blocks.
class Scope:
    """The places that some blocks change. At first these are the names of their site.

    A run may find more, such as a list that it appends to. `is_settled` is then false, and all
    values from before are of no use.
    """

    blocks: list[Callable]
    site: Site
    extra: Iterable[Name] = ()

    def __post_init__(self) -> None:
        cells = {name: cell for block in self.blocks for name, cell in cells_of(block).items()}
        own = [Name(name, cells[name]) for name in self.site.names if name in cells]
        self.names = {place.name: place for place in (*self.extra, *own)}
        self.places: list[Place] = list(self.names.values())
        self.line = caller_place()
        self._watch = Watch(self.blocks, (place.target for place in self.places), self.line)
        self.is_settled = True
        self.raised: BaseException | None = None  # By the last run, if it did not get to its end.
        current().is_traced = True

    def get(self) -> Values:
        """Give the values now, with `UNUSED` for each name that nothing will read."""
        site, needed = self.site, set[str]()
        has_jumped = site.flag and (
            self.names[site.flag].get()[0] if site.flag in self.names else None
        )
        needed |= site.live if has_jumped is not True else set()
        needed |= site.live_after_jumps if site.flag and has_jumped is not False else set()
        unused = [
            self.names[name] for name in site.names if name in self.names and name not in needed
        ]
        parts = [[UNUSED] if place in unused else place.get() for place in self.places]
        self._owners = [place for place, part in zip(self.places, parts, strict=True) for _ in part]
        return [value for part in parts for value in part]

    def set(self, new: Values) -> None:
        for place in self.places:
            pairs = zip(self._owners, new, strict=True)
            place.set([value for owner, value in pairs if owner is place])

    def outlined(self, found: Values) -> Values:
        return [values.outlined(x, self._watch.seen) for x in found]

    def merged(self, left: Values, right: Values, kind: str) -> Values:
        """Merge two rows of outlines. A conflict becomes a value that raises when it is read."""
        changed, merged = {id(place.target) for place in self.places}, []
        for place, a, b in zip(self._owners, left, right, strict=True):
            rules = merging.Merging(changed, kind == "loop", place.name != RESULT)
            try:
                merged.append(rules.merged(a, b))
            except merging.Conflict as conflict:
                merged.append(merging.refused(str(place), conflict, f"the {kind} at {self.line}"))
        return merged

    def growing(self) -> list[Items]:
        return [x for x in self.places if isinstance(x, Items) and x.split is not None]

    def run(self, block: Callable[[], Any], start: Values | None = None) -> Values:
        """Run `block`, from `start` or else the present values, and give what it leaves."""
        try:
            return self._run(block, start)
        except _Forbidden as forbidden:
            refusal = forbidden.args[0]
        self._watch.is_strict = True  # Once more, to find the line.
        try:
            self._run(block, start)
        except Refusal:
            raise
        except Exception:
            pass
        raise refusal

    def _run(self, block: Callable[[], Any], start: Values | None) -> Values:
        call, saved = current(), [(name, name.get()) for name in self.names.values()]
        outer, call.watch, self.raised = call.watch, self._watch, None
        try:
            if start is not None:
                self.set(start)
            try:
                block()
            except BaseException as error:
                if error is not call.raised:
                    raise
                call.raised, self.raised = None, error
                failures.fail_with(error, True)
            for change in self._watch.changes():
                self._take_in(change)
            found = self.get()
            return [UNUSED] * len(found) if self.raised else found
        except Exception as error:
            failures.mark_escaped(error)
            raise
        finally:
            call.watch = outer
            for change in self._watch.changes():
                undo(change)
            for name, old in saved:
                name.set(old)

    def _take_in(self, change: Change) -> None:
        if not self._watch.can_carry(change):
            raise _Forbidden(self._watch.refusal_of(change))
        place = next((x for x in self.places if x.target is change.target), None)
        if place is None:
            self.places.append(place := place_for(change))
            self.is_settled = False
        self.is_settled &= place.settle()
