"""Joining tensors of different ranks along one axis, and taking them apart again."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import keras

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_list, as_tensor, as_tensor_beside, dtype_of, summarize
from kerasutils._core.operations import is_keras_tensor, register
from kerasutils._core.sizes import are_fixed, is_rest, known_sizes, read_sizes, sizes_of
from kerasutils._shapes.arranging import follow
from kerasutils._shapes.expressions import SizedOperation, usable_sizes
from kerasutils._shapes.patterns import (
    Plan,
    Star,
    fixed_packing,
    fixed_unpacking,
    packed_shape,
    pieces_of,
    star_of,
    total_of,
)
from kerasutils.backends import backend, backend_for
from kerasutils.backends.types import Size, Tensor

__all__ = ["pack", "unpack"]


@plain_python
def pack(tensors: Sequence[Tensor], pattern: str) -> tuple[Tensor, list[tuple[Size, ...]]]:
    """Merge the axes that `*` stands for in each tensor, and join them, as `einops.pack` does.

    >>> packed, shapes = ku.pack([keras.Input((8,)), keras.Input((3, 5, 8))], "batch * width")
    >>> packed.shape, shapes
    ((None, 16, 8), [(), (3, 5)])

    Masks are packed too, and a tensor with none counts as all real. If no mask reaches the `*`, a
    position is real only where it is in every tensor.

    Args:
        tensors: A list of arrays, tensors, variables or `KerasTensor`s.
        pattern: The names of the axes that all tensors share, and one `*` for any others.

    Returns:
        The packed tensor, and for each tensor the sizes that `*` stood for, which `unpack` takes.
    """
    star = _read_pattern(pattern)
    if type(tensors) is not list or not tensors:
        tensors = as_list(tensors, "tensors", may_be_empty=False)
    # The commonest eager call, with fixed sizes, one dtype and no mask, reuses its steps.
    shapes = tuple(map(backend.ops.plain_shape, tensors))
    if None not in shapes and len({x.dtype for x in tensors}) == 1:
        flat_shapes, insides = fixed_packing(star, shapes)
        reshape, pairs = backend.ops.reshape, zip(tensors, flat_shapes, strict=True)
        flat = [x if sizes is None else reshape(x, sizes) for x, sizes in pairs]
        return backend.ops.concatenate(flat, star.before), list(insides)
    tensors = [as_tensor_beside(x, "tensors", tensors) for x in tensors]
    return _packed(tensors, star), [star.inside(usable_sizes(x)) for x in tensors]


@plain_python
def unpack(x: Tensor, shapes: Sequence[Sequence[Size]], pattern: str) -> list[Tensor]:
    """Cut the axis that `*` stands for into tensors of these shapes, as `einops.unpack` does.

    >>> [y.shape for y in ku.unpack(keras.Input((16, 8)), [(), (3, -1)], "batch * width")]
    [(None, 8), (None, 3, 5, 8)]

    Each piece gets its part of the mask, unless only the batch axis would be left of that.

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        shapes: For each piece, the sizes that `*` becomes. One size in all may be -1.
        pattern: The names of the axes of `x`, with `*` for the one that is cut.
    """
    star = _read_pattern(pattern)
    shape = backend.ops.plain_shape(x)
    if shape is not None and (key := _plain_shapes(shapes)):
        lengths, part_shapes = fixed_unpacking(star, shape, key)
        parts = zip(backend.ops.split(x, lengths, star.before), part_shapes, strict=True)
        return [y if sizes is None else backend.ops.reshape(y, sizes) for y, sizes in parts]
    shapes = [read_sizes(sizes, "shapes") for sizes in as_list(shapes, "shapes", False)]
    return _unpacked(as_tensor_beside(x, "x", (n for each in shapes for n in each)), shapes, star)


def _read_pattern(pattern: Any) -> Star:
    if not isinstance(pattern, str):
        raise TypeError(f"`pattern` must be a string. Received: {summarize(pattern)}.")
    return star_of(pattern)


def _plain_shapes(shapes: Any) -> tuple[tuple[int, ...], ...] | None:
    """Give shapes that hold only ints in a form that can be a key, and else None."""
    if type(shapes) is not list or not all(isinstance(each, (tuple, list)) for each in shapes):
        return None
    key = tuple(map(tuple, shapes))
    return key if {*map(type, sum(key, ()))} <= {int} else None


def _common_dtype(tensors: list[Tensor]) -> str:
    dtypes = set(map(dtype_of, tensors))
    return dtypes.pop() if len(dtypes) == 1 else keras.backend.result_type(*dtypes)


def _packed(tensors: list[Tensor], star: Star) -> Tensor:
    if is_keras_tensor(*tensors):
        packed = Pack.record(x=tensors, before=star.before, after=star.after)
    else:
        shapes, dtype = list(map(sizes_of, tensors)), _common_dtype(tensors)
        packed_shape(star, shapes)
        framework, flat = backend_for(tensors[0]), []
        for x, shape in zip(tensors, shapes, strict=True):
            if (sizes := star.flattened(shape)) is not None:
                x = framework.ops.reshape(x, sizes)
            flat.append(x if dtype_of(x) == dtype else framework.ops.cast(x, dtype))
        packed = framework.ops.concatenate(flat, star.before)
    if masked := [x for x in tensors if get_mask(x) is not None]:
        set_mask(packed, _packed_mask(tensors, masked, star))
    return packed


def _packed_mask(tensors: list[Tensor], masked: list[Tensor], star: Star) -> Tensor:
    if (rank := max(len(get_mask(x).shape) for x in masked)) <= star.before:
        return functools.reduce(operator.and_, (_mask_of(x, rank) for x in masked))
    uncovered = min(star.after, *(len(x.shape) - len(get_mask(x).shape) for x in masked))
    masks = [_mask_of(x, len(x.shape) - uncovered) for x in tensors]
    return _packed(masks, Star(star.before, star.after - uncovered))


def _mask_of(x: Tensor, rank: int) -> Tensor:
    """Give the mask of `x`, or one that hides nothing, over its first `rank` axes."""
    if (mask := get_mask(x)) is None:
        mask = as_tensor_beside(True, "mask", [x])
    if (covered := len(mask.shape)) == rank:
        return mask
    groups, sizes = tuple((f"axis{i}",) for i in range(rank)), usable_sizes(x)
    new = {groups[axis][0]: sizes[axis] for axis in range(covered, rank)}
    return follow(mask, Plan(groups[:covered], groups), new)


def _unpacked(x: Tensor, shapes: list[list[Size]], star: Star) -> list[Tensor]:
    sizes = [size for each in shapes for size in each]
    if is_keras_tensor(x, *sizes):
        parts = Unpack.record(x=x, shapes=shapes, before=star.before, after=star.after)
    else:
        kernels, shape, axis, whole = backend_for(x).ops, sizes_of(x), star.before, x
        pieces = pieces_of(star, shape, shapes)
        if not (are_fixed(shape[axis], *sizes) or any(map(is_rest, sizes))):
            # This fails at run time unless the pieces fill the axis.
            whole = kernels.split_axis(x, axis, [total_of([piece.length for piece in pieces])])
        parts = []
        for start, length, inside in pieces:
            part = kernels.crop_axis(whole, axis, length, start)
            parts.append(part if len(inside) == 1 else kernels.split_axis(part, axis, inside))
    if (mask := get_mask(x)) is None:
        return parts
    after = len(mask.shape) - star.before - 1
    masks = [mask] * len(parts) if after < 0 else _unpacked(mask, shapes, Star(star.before, after))
    for part, own, inside in zip(parts, masks, shapes, strict=True):
        if inside or after != 0 or star.before > 1:
            set_mask(part, own)
    return parts


@register
class Pack(SizedOperation):
    def run(self, **options: Any) -> Tensor:
        tensors = [as_tensor(x, "tensors") for x in options["x"]]
        return _packed(tensors, Star(options["before"], options["after"]))

    def infer(self, **options: Any) -> keras.KerasTensor:
        star, tensors = Star(options["before"], options["after"]), options["x"]
        shape = packed_shape(star, [x.shape for x in tensors])
        return keras.KerasTensor(shape, _common_dtype(tensors))


@register
class Unpack(SizedOperation):
    def run(self, **options: Any) -> list[Tensor]:
        shapes = [read_sizes(sizes, "shapes") for sizes in options["shapes"]]
        x = as_tensor(options["x"], "x")
        return _unpacked(x, shapes, Star(options["before"], options["after"]))

    def infer(self, **options: Any) -> list[keras.KerasTensor]:
        x, star = options["x"], Star(options["before"], options["after"])
        pieces = pieces_of(star, x.shape, list(map(known_sizes, options["shapes"])))
        return [keras.KerasTensor(star.around(x.shape, p.sizes), x.dtype) for p in pieces]
