"""Where the tensors of a pack lie, worked out from sizes alone."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from kerasutils._core.sizes import are_fixed, complete_split, is_rest, product, read_sizes
from kerasutils._shapes.patterns import is_axis_name
from kerasutils.backends.types import Size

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
