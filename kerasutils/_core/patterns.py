"""Reading an einops pattern into a plan: split each axis, reorder, and merge."""

import functools
import re
from typing import NamedTuple

Groups = tuple[tuple[str, ...], ...]  # For each axis, the names that it is made of. `1` has none.

_DOTS = "..."


class Plan(NamedTuple):
    inputs: Groups
    outputs: Groups

    @property
    def order(self) -> list[int]:
        names = sum(self.inputs, ())
        return [names.index(name) for group in self.outputs for name in group]

    def for_leading_axes(self, count: int) -> "Plan | None":
        """Give the plan for the first axes alone, if they are still the first ones afterwards."""
        names = set(sum(self.inputs[:count], ()))
        for end in range(min(1, len(self.outputs)), len(self.outputs) + 1):
            if set(sum(self.outputs[:end], ())) == names:
                return Plan(self.inputs[:count], self.outputs[:end])
        return None


@functools.lru_cache(maxsize=512)
def plan_for(pattern: str, rank: int, given: frozenset[str]) -> Plan:
    """`given` holds the names whose sizes the caller passes."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"Cannot rearrange by {pattern!r}: {reason}.")

    if pattern.count("->") != 1:
        raise refusal('it needs one arrow, as in "b (h w) c -> b h w c"')
    try:
        left, right = map(_parse, pattern.split("->"))
    except ValueError as error:
        raise refusal(str(error)) from None
    names, others = ([name for axis in side for name in _names(axis)] for side in (left, right))
    if twice := [name for side in (names, others) for name in side if side.count(name) > 1]:
        raise refusal(f"the axis `{twice[0]}` is named twice on one side")
    if odd := sorted(set(names) ^ set(others)):
        raise refusal(f"the axis `{odd[0]}` is on only one side")
    if unused := sorted(given - set(names)):
        raise refusal(f"a size is given for `{unused[0]}`, which it does not name")
    if _DOTS in names and _DOTS not in left:
        raise refusal("on the left, `...` cannot be inside parentheses")
    named = len(left) - (_DOTS in left)
    if rank < named or (rank > named and _DOTS not in left):
        raise refusal(f"it names {named} axes, and the tensor has {rank}")
    for axis in left:
        if len(missing := [name for name in _names(axis) if name not in given]) > 1:
            raise refusal(f"pass the size of all but one of `{'`, `'.join(missing)}`, by keyword")

    dots = [f"unnamed_{i}_" for i in range(rank - named)]

    def expanded(side: list) -> Groups:
        groups: list[tuple[str, ...]] = []
        for axis in side:
            if axis == _DOTS:
                groups += [(name,) for name in dots]
            else:
                groups.append(
                    tuple(n for name in axis for n in (dots if name == _DOTS else [name]))
                )
        return tuple(groups)

    return Plan(expanded(left), expanded(right))


def _names(axis: list[str] | str) -> list[str]:
    return [axis] if isinstance(axis, str) else axis


def _parse(side: str) -> list[list[str] | str]:
    """Give a list of names for each axis, and a bare `...` as it is."""
    axes: list[list[str] | str] = []
    group: list[str] | None = None
    for token in re.findall(r"\.\.\.|\w+|\S", side.replace("…", _DOTS)):
        if token == "(" and group is None:
            axes.append(group := [])
        elif token == ")" and group is not None:
            group = None
        elif token in "()":
            raise ValueError("its parentheses are nested or do not match")
        elif token not in ("1", _DOTS) and (
            not token.isidentifier() or "_" in token[0] + token[-1]
        ):
            raise ValueError(f"`{token}` is no name for an axis. Use a word, `1` or `...`")
        elif group is not None:
            group += [token] * (token != "1")
        else:
            axes.append(token if token == _DOTS else [token] * (token != "1"))
    if group is not None:
        raise ValueError("its parentheses do not match")
    return axes
