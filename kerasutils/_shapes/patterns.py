"""Reading an einops pattern into a plan: split each axis, reduce, reorder, repeat and merge."""

import functools
import re
from typing import NamedTuple

# For each axis, the names that it is made of. `1` has none. Any other number is named by itself,
# with a prime for each earlier one like it: `2`, `2'`.
Groups = tuple[tuple[str, ...], ...]

_DOTS = "..."


class Plan(NamedTuple):
    """A name that is only among `inputs` is reduced, and one only among `outputs` is repeated."""

    inputs: Groups
    outputs: Groups

    @property
    def numbers(self) -> dict[str, int]:
        """The sizes that the pattern itself gives."""
        names = names_in(self.inputs + self.outputs)
        return {name: int(name.rstrip("'")) for name in names if name[0].isdecimal()}

    def for_leading_axes(self, count: int) -> "Plan | None":
        """Give the plan for the first axes alone, if they are still the first ones afterwards."""
        kept = set(names_in(self.inputs[:count])) & set(names_in(self.outputs))
        old = set(names_in(self.inputs))
        for end in range(min(1, len(self.outputs)), len(self.outputs) + 1):
            if set(names_in(self.outputs[:end])) & old == kept:
                return Plan(self.inputs[:count], self.outputs[:end])
        return None

    def pools_leading_axes(self, count: int) -> bool:
        """Whether some of the first axes are reduced, and at most the very first is left."""
        names, kept = set(names_in(self.inputs[:count])), set(names_in(self.outputs))
        batch = set(names_in(self.inputs[:1] if count > 1 else ()))
        return not names <= kept and names & kept <= batch


def names_in(groups: Groups) -> tuple[str, ...]:
    return sum(groups, ())


@functools.lru_cache(maxsize=512)
def plan_for(verb: str, pattern: str, rank: int, given: frozenset[str]) -> Plan:
    """`verb` is "rearrange", "reduce" or "repeat". The caller passes the sizes of `given`."""
    try:
        if pattern.count("->") != 1:
            raise ValueError('it needs one arrow, as in "b (h w) c -> b h w c"')
        left, right = map(_parse, pattern.split("->"))
        _check_names(verb, left, right, given)
        named = len(left) - (_DOTS in left)
        if rank < named or (rank > named and _DOTS not in left):
            raise ValueError(f"it names {named} axes, and the tensor has {rank}")
    except ValueError as error:
        raise ValueError(f"Cannot {verb} by {pattern!r}: {error}.") from None
    dots = [f"unnamed_{i}_" for i in range(rank - named)]
    return Plan(_expanded(left, dots), _expanded(right, dots))


def _check_names(verb: str, left: list, right: list, given: frozenset[str]) -> None:
    old, new = ([name for axis in side for name in _names(axis)] for side in (left, right))
    if twice := [name for side in (old, new) for name in side if side.count(name) > 1]:
        raise ValueError(f"the axis `{twice[0]}` is named twice on one side")
    numbers = {name for name in old + new if name[0].isdecimal()}
    gone = [name for name in old if name not in new or name in numbers]
    added = [name for name in new if name not in old or name in numbers]
    for odd, allowed, hint in ((gone, "reduce", "drops"), (added, "repeat", "adds")):
        if odd and verb != allowed:
            what = "a number other than 1" if odd[0] in numbers else "on only one side"
            raise ValueError(f"the axis `{odd[0]}` is {what}. Only `{allowed}` {hint} an axis")
    if _DOTS in added:
        raise ValueError("`...` is on the right, so it must be on the left too")
    if _DOTS in old and _DOTS not in left:
        raise ValueError("on the left, `...` cannot be inside parentheses")
    if unused := sorted(given - (set(old + new) - numbers)):
        raise ValueError(f"a size is given for `{unused[0]}`, which it does not name")
    known = given | numbers
    if missing := [name for name in added if name not in known]:
        raise ValueError(f"pass the size of the new axis `{missing[0]}`, by keyword")
    for axis in left:
        if len(missing := [name for name in _names(axis) if name not in known]) > 1:
            raise ValueError(
                f"pass the size of all but one of `{'`, `'.join(missing)}`, by keyword"
            )


def _names(axis: list[str] | str) -> list[str]:
    return [axis] if isinstance(axis, str) else axis


def _expanded(side: list, dots: list[str]) -> Groups:
    groups: list[tuple[str, ...]] = []
    for axis in side:
        if axis == _DOTS:
            groups += [(name,) for name in dots]
        else:
            groups.append(tuple(n for name in axis for n in (dots if name == _DOTS else [name])))
    return tuple(groups)


def _parse(side: str) -> list[list[str] | str]:
    """Give a list of names for each axis, and a bare `...` as it is."""
    axes: list[list[str] | str] = []
    group: list[str] | None = None
    tokens = re.findall(r"\.\.\.|\w+|\S", side.replace("…", _DOTS))
    for position, token in enumerate(tokens):
        if token == "(" and group is None:
            axes.append(group := [])
        elif token == ")" and group is not None:
            group = None
        elif token in "()":
            raise ValueError("its parentheses are nested or do not match")
        elif group is not None:
            group += _read_axis(token, tokens[:position])
        else:
            axes.append(token if token == _DOTS else _read_axis(token, tokens[:position]))
    if group is not None:
        raise ValueError("its parentheses do not match")
    return axes


def _read_axis(token: str, earlier: list[str]) -> list[str]:
    if token.isdecimal() and int(token):
        return [] if int(token) == 1 else [token + "'" * earlier.count(token)]
    if token != _DOTS and not is_axis_name(token):
        raise ValueError(
            f"`{token}` is no name for an axis. Use a word, a positive number or `...`"
        )
    return [token]


def is_axis_name(token: str) -> bool:
    return token.isidentifier() and "_" not in token[0] + token[-1]
