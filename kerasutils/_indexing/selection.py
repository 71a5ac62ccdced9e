"""Which elements an index selects, with the new values laid out beside them.

NumPy's rules give the shape of a selection. Each slice and each None has an axis. The arrays, and
any integers beside them, are broadcast together. Their axes stand where the first of them stood,
or in front if something else stands between two of them.
"""

import math
from typing import Any

import numpy as np
from keras import ops

from kerasutils._core.arguments import summarize
from kerasutils._indexing.entries import (
    IndexingError,
    Picked,
    axes_taken,
    by_integers,
    by_slice,
    is_array,
    is_mask,
    scalar,
    whole,
)
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor


class Selection:
    """What some entries select of `x`.

    Attributes:
        positions: For each leading axis of the tensor, where each row of `values` belongs. The
            other axes are selected whole.
        sizes: The shape that all of `positions` broadcast to.
        rest: The sizes of the axes that are selected whole.
        values: The new values, which broadcast to `sizes + rest`.
        counts: Masks that broadcast likewise. An element is selected only if all are true there.
        faults: Bool tensors, true where the index has turned out not to fit.
        may_repeat: Whether a position may come more than once.
    """

    def __init__(self, x: Tensor, entries: list[Any], values: Tensor, is_plain: bool) -> None:
        self.faults: list[Tensor] = []
        self._own = backend.ops.shape(x)
        places = [place for place, entry in enumerate(entries) if is_array(entry)]
        is_split = bool(places) and places[-1] - places[0] >= len(places)
        entries = self._spelled_out(entries)

        # What each axis of the selection comes from: an axis of `x`, None, or "arrays".
        layout: list[Any] = []
        slices, arrays, mask, axis = dict[int, slice](), dict[int, Any](), None, 0
        for entry in entries:
            if not is_array(entry):
                layout.append(None if entry is None else axis)
                slices |= {} if entry is None else {axis: entry}
            elif not arrays and not mask:
                front = 0 if is_split else len(layout)
            if is_mask(entry):
                self._check_mask(entry, axis, is_second=mask is not None)
                if isinstance(entry, np.ndarray):
                    arrays |= dict(enumerate(entry.nonzero(), axis))
                else:
                    mask = axis, entry
            elif is_array(entry):
                arrays[axis] = entry
            axis += axes_taken(entry)
        depth = max([len(a.shape) for a in arrays.values()] + [mask is not None])
        front = front if places else 0
        layout[front:front] = ["arrays"] * depth
        self.values = _with_rank(values, layout)
        added = layout[: max(len(layout) - len(values.shape), 0)]  # The axes that `values` lacked.
        front, layout = front - layout[:front].count(None), [a for a in layout if a is not None]

        picked = {a: by_integers(index, self._own[a], a) for a, index in arrays.items()}
        self.faults += [each.is_wrong for each in picked.values() if each.is_wrong is not None]
        self.may_repeat = mask is None and _may_repeat([p.positions for p in picked.values()])
        if mask is not None:
            picked = self._beside_mask(picked, *mask, front, depth)
        ends = dict.fromkeys(picked, front + depth)  # Where the axes of each entry's positions end.

        # The last axes need no positions if they are selected whole.
        count = len(self._own)
        while count - 1 in slices and _is_whole(slices[count - 1]):
            count -= 1
        lengths = backend.ops.shape(self.values)
        for a in [a for a in slices if a < count]:
            place = layout.index(a)
            length = None if a in added else lengths[place]
            picked[a], ends[a] = self._by_slice(slices[a], a, length, is_plain), place + 1

        self.rest = self._own[count:]
        rank = len(layout) - len(self.rest)
        self.positions = [_padded(picked[a].positions, rank - ends[a]) for a in range(count)]
        self.counts = [
            _padded(each.counts, len(layout) - ends[a])
            for a, each in picked.items()
            if each.counts is not None
        ]
        self.sizes = _common_sizes(self.positions, rank)
        check_fits(lengths, self.sizes + self.rest, values)

    def _spelled_out(self, entries: list[Any]) -> list[Any]:
        others = [slice(None, None, 1)] * (len(self._own) - sum(map(axes_taken, entries)))
        place = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        return [*entries[:place], *others, *entries[place + 1 :]]

    def _by_slice(self, part: slice, axis: int, length: Any, is_plain: bool) -> Picked:
        if _is_whole(part):
            return Picked(whole(self._own[axis]))
        picked = by_slice(part, self._own[axis], length, is_plain)
        self.faults += [] if picked.is_wrong is None else [picked.is_wrong]
        return picked

    def _check_mask(self, mask: Any, axis: int, is_second: bool) -> None:
        if not len(mask.shape):
            raise IndexingError("A single bool must be the whole index. Use `keras.ops.where`.")
        if is_second and not isinstance(mask, np.ndarray):
            raise IndexingError("An index may hold only one mask whose value is not known yet.")
        check_mask(mask, self._own[axis:])

    def _beside_mask(
        self, picked: dict[int, Picked], axis: int, mask: Tensor, front: int, depth: int
    ) -> dict[int, Picked]:
        """List every position under a traced mask, and move all else to where it is true."""
        if depth > 1:
            raise IndexingError("Beside a mask that is not known yet, an array must be a vector.")
        sizes = self._own[axis : axis + len(mask.shape)]

        def flat(x: Any) -> Tensor:
            x = backend.ops.broadcast(as_positions(x), sizes)
            return x if len(sizes) == 1 else backend.ops.reshape(x, [math.prod(sizes)])

        flags = flat(ops.cast(mask, "int32"))

        def spread(x: Any, along: int) -> Any:
            if not len(x.shape) or (type(x.shape[along]) is int and x.shape[along] == 1):
                return x
            x = as_positions(x) if isinstance(x, np.ndarray) else x
            length = backend.ops.shape(x)[along]
            self.faults.append(ops.not_equal(ops.sum(flags, 0), scalar(length)))
            x = backend.ops.pad_axis(x, along, length + 1, 0)  # It may be empty.
            sources = ops.minimum(backend.ops.cumsum(flags) - flags, scalar(length))
            order = [along, *(a for a in range(len(x.shape)) if a != along)]
            rows = backend.ops.take(backend.ops.transpose(x, order), sources)
            return backend.ops.transpose(rows, list(map(order.index, range(len(order)))))

        self.values = spread(self.values, front)
        picked = {a: Picked(spread(each.positions, 0)) for a, each in picked.items()}
        for a, size in enumerate(sizes):
            positions = flat(_padded(whole(size), len(sizes) - 1 - a))
            picked[axis + a] = Picked(positions, None, None if a else flags > 0)
        return picked


def as_positions(x: Any) -> Tensor:
    return ops.convert_to_tensor(x.astype("int32")) if isinstance(x, np.ndarray) else x


def check_mask(mask: Any, sizes: list[Size]) -> None:
    if any(_differ(a, b) for a, b in zip(mask.shape, sizes, strict=False)):
        raise IndexingError(
            f"The mask is {summarize(mask)}, but the axes that it covers have the sizes "
            f"{tuple(sizes[: len(mask.shape)])}."
        )


def check_fits(lengths: list[Size], sizes: list[Size], values: Tensor) -> None:
    pairs = zip(reversed(lengths), reversed(sizes), strict=False)
    if any(_differ(length, size) and length != 1 for length, size in pairs):
        shown = tuple(size if type(size) is int else None for size in sizes)
        raise ValueError(f"Cannot broadcast {summarize(values)} to the selected shape, {shown}.")


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step == 1


def _differ(a: Size, b: Size) -> bool:
    return type(a) is int and type(b) is int and a != b


def _padded(x: Any, count: int) -> Any:
    return x[(..., *[None] * count)] if count and len(x.shape) else x


def _with_rank(values: Tensor, layout: list[Any]) -> Tensor:
    """Give `values` one axis for each of `layout` that is not None."""
    extra = len(values.shape) - len(layout)
    pairs = zip([None] * extra + layout, [1] * -extra + list(values.shape), strict=True)
    if any(source is None and _differ(size, 1) for source, size in pairs):
        raise ValueError(f"Cannot broadcast {summarize(values)} to a selection of fewer axes.")
    kept = [None] * extra + layout[max(-extra, 0) :]
    index = [None for source in layout[: max(-extra, 0)] if source is not None]
    if not index and None not in kept:
        return values
    return values[(*index, *(0 if source is None else slice(None) for source in kept))]


def _may_repeat(arrays: list[Any]) -> bool:
    if not any(len(a.shape) for a in arrays):
        return False
    if not all(isinstance(a, np.ndarray) for a in arrays):
        return True
    _common_sizes(arrays, max(a.ndim for a in arrays))
    places = np.ravel_multi_index(arrays, [a.max(initial=0) + 1 for a in arrays])
    return len(np.unique(places)) < places.size


def _common_sizes(arrays: list[Any], rank: int) -> list[Size]:
    common: list[Size] = [1] * rank
    for array in arrays:
        sizes = list(array.shape) if isinstance(array, np.ndarray) else backend.ops.shape(array)
        for place, size in enumerate(sizes, rank - len(sizes)):
            if type(size) is int and size == 1:
                continue
            if _differ(size, common[place]) and common[place] != 1:
                raise IndexingError("The arrays of the index cannot be broadcast together.")
            if type(size) is int or (type(common[place]) is int and common[place] == 1):
                common[place] = size
    return common
