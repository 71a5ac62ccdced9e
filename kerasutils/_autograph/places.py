"""Where a block can leave a value: in a name, or in a list, dict or object of the call's own."""

import types
from typing import Any

from kerasutils._autograph import runs
from kerasutils._autograph.numbers import INT32, Number, as_number
from kerasutils._autograph.running import current
from kerasutils._autograph.runs import Run
from kerasutils._autograph.side_effects import Change, contents_of
from kerasutils._autograph.syntax.sites import RESULT
from kerasutils._autograph.values import UNBOUND, read


class Place:
    """Holds one value, or a few that conflict apart from each other."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target

    def __str__(self) -> str:
        return (
            "The return value"
            if self.name == RESULT
            else f"`{self.name}`"
            if self.name
            else "The value"
        )

    def settle(self) -> bool:
        """Take in what a block has just done, and say if `get` still gives what it gave before."""
        return True

    def get(self) -> list[Any]:
        raise NotImplementedError

    def set(self, values: list[Any]) -> None:
        raise NotImplementedError


class Name(Place):
    """A name. Unless it `is_checked` each time that it is read, it must not be left unusable."""

    def __init__(self, name: str, target: types.CellType, is_checked: bool = True) -> None:
        super().__init__(name, target)
        self.is_checked = is_checked

    def get(self) -> list[Any]:
        return contents_of(self.target) or [UNBOUND]

    def set(self, values: list[Any]) -> None:
        (value,) = values
        self.target.cell_contents = value if self.is_checked or value is UNBOUND else read(value)


class _Entries(Place):
    """A dict, or the attributes of an object."""

    def get(self) -> list[Any]:
        return [contents_of(self.target)]

    def set(self, values: list[Any]) -> None:
        x, entries = self.target, read(values[0])
        if isinstance(x, dict):
            x.clear()
            x.update(entries)
            return
        for key in contents_of(x).keys() - entries.keys():
            delattr(x, key)
        for key, value in entries.items():
            setattr(x, key, value)


class Items(Place):
    """A list. If its length changes, all from `split` on is kept as a count and the last items."""

    def __init__(self, change: Change) -> None:
        super().__init__(change.name, change.target)
        self.before: list[Any] = change.before
        self.split: int | None = None

    def settle(self) -> bool:
        pairs = enumerate(zip(self.before, self.target, strict=False))
        moved = [i for i, (a, b) in pairs if a is not b and Run in (type(a), type(b))]
        if not moved and len(self.before) == len(self.target):
            return True
        split = min(*moved[:1], len(self.before), len(self.target))
        if self.split is not None and self.split <= split:
            return True
        self.split = split
        return False

    def appended_since(self, old: list[Any]) -> list[Any]:
        """Give the items that a step has added to `old`, if a loop does no more than add some."""
        pairs = zip(old[self.split :], self.target[self.split :], strict=False)
        is_kept = len(old) > len(self.before) == self.split and all(a is b for a, b in pairs)
        return self.target[len(old) :] if is_kept else []

    def get(self) -> list[Any]:
        if self.split is None:
            return [list(self.target)]
        rest = self.target[self.split :]
        tail = [runs.from_end(rest, place + 1) for place in range(runs.TAIL)]
        return [self.target[: self.split], as_number(runs.length_of(rest)), *tail]

    def set(self, values: list[Any]) -> None:
        items = list(read(values[0]))
        if self.split is not None:
            count, *tail = values[1:]
            if type(count) is Number:
                count = Number(
                    count.tensor, None, (max(count.range[0], 0), min(count.range[1], INT32[1]))
                )
            is_known = type(count) is int and count <= len(tail)
            items += map(read, reversed(tail[:count])) if is_known else [Run(count, tail)]
            current().has_runs |= not is_known
        self.target[:] = items


def place_for(change: Change) -> Place:
    if isinstance(change.target, types.CellType):
        return Name(change.name, change.target, is_checked=False)
    return Items(change) if isinstance(change.target, list) else _Entries(*change[:2])
