"""Reading an einops pattern into a plan: split each axis, reduce, reorder, repeat and merge."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kerasutils._core.sizes import are_fixed, complete_split, is_rest, product, read_sizes
from kerasutils.backends.types import Size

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


Shape = Sequence[Size]


class Star(NamedTuple):
    """How many named axes come before and after the `*` of a pattern."""

    before: int
    after: int

    def inside(self, shape: Shape) -> tuple[Size, ...]:
        return tuple(shape[self.before : len(shape) - self.after])

    def around(self, shape: Shape, inside: Shape) -> list[Size]:
        return [*shape[: self.before], *inside, *shape[len(shape) - self.after :]]

    def flattened(self, shape: Shape) -> list[Size] | None:
        """Give `shape` with one axis for the `*`, or None if it has just one there already."""
        inside = list(self.inside(shape))
        return None if len(inside) == 1 else self.around(shape, [product(inside)])


@functools.lru_cache(maxsize=256)
def star_of(pattern: str) -> Star:
    names = pattern.split()
    if names.count("*") != 1:
        reason = 'it needs one `*` with spaces around it, as in "batch * width"'
    elif odd := [name for name in names if name != "*" and not is_axis_name(name)]:
        reason = f"`{odd[0]}` is no name for an axis. Use a word"
    elif twice := [name for name in names if names.count(name) > 1]:
        reason = f"the axis `{twice[0]}` is named twice"
    else:
        return Star(names.index("*"), len(names) - names.index("*") - 1)
    raise ValueError(f"Cannot pack or unpack by {pattern!r}: {reason}.")


def total_of(sizes: Shape) -> Size:
    return None if any(size is None for size in sizes) else sum(sizes)


def packed_shape(star: Star, shapes: Sequence[Shape]) -> list[Size]:
    """Give the shape of the pack, and check that the tensors agree if that can be told now."""
    if short := [shape for shape in shapes if len(shape) < sum(star)]:
        raise ValueError(
            f"The pattern names {sum(star)} axes, but a tensor has the shape {tuple(short[0])}."
        )
    named = []
    for sizes in zip(*(star.around(shape, ()) for shape in shapes), strict=True):
        if len(known := {size for size in sizes if are_fixed(size)}) > 1:
            raise ValueError(
                "The tensors must agree on every axis that the pattern names. Received the shapes "
                f"{', '.join(str(tuple(shape)) for shape in shapes)}."
            )
        named.append(known.pop() if known else sizes[0])
    return star.around(named, [total_of([product(list(star.inside(s))) for s in shapes])])


class Piece(NamedTuple):
    start: Size
    length: Size
    sizes: list[Size]  # What the packed axis becomes.


def pieces_of(star: Star, shape: Shape, shapes: Sequence[Shape]) -> list[Piece]:
    """Give where each of `shapes` lies in a pack. If it can be told, check that they fill it."""
    if len(shape) != sum(star) + 1:
        raise ValueError(
            f"The pattern has {sum(star) + 1} axes, but `x` has the shape {tuple(shape)}."
        )
    rests = [i for i, sizes in enumerate(shapes) for size in sizes if is_rest(size)]
    if len(rests) > 1:
        raise ValueError(f"`shapes` may hold at most one -1. Received: {shapes}.")
    lengths = [0 if i in rests else product(list(sizes)) for i, sizes in enumerate(shapes)]
    whole, taken = shape[star.before], total_of(lengths)
    if are_fixed(whole, taken) and (taken > whole if rests else taken != whole):
        raise ValueError(
            f"Cannot unpack axis {star.before}, of size {whole}, into {shapes}, which take {taken}."
        )
    sizes = list(map(list, shapes))
    for i in rests:
        lengths[i] = None if whole is None or taken is None else whole - taken
        sizes[i] = complete_split(lengths[i], star.before, sizes[i])
    return [Piece(total_of(lengths[:i]), lengths[i], sizes[i]) for i in range(len(shapes))]


@functools.lru_cache(maxsize=1024)
def fixed_packing(star: Star, shapes: tuple[Shape, ...]) -> tuple[list, list]:
    """Give what each tensor is reshaped to, if anything, and what the `*` stands for in it."""
    packed_shape(star, shapes)
    return list(map(star.flattened, shapes)), list(map(star.inside, shapes))


@functools.lru_cache(maxsize=1024)
def fixed_unpacking(star: Star, shape: Shape, shapes: tuple[Shape, ...]) -> tuple[list, list]:
    """Give the length of each piece, and what it is reshaped to, if anything."""
    pieces = pieces_of(star, shape, [read_sizes(sizes, "shapes") for sizes in shapes])
    shaped = [
        None if len(piece.sizes) == 1 else star.around(shape, piece.sizes) for piece in pieces
    ]
    return [piece.length for piece in pieces], shaped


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
