"""Whether, in inference, an example's answer is independent of the others in its batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._probing.advice import Advice
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import difference
from kerasutils._trace.listening import Listener, Site, listening
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import Failure, Needs, Skip, check, continuing_after_skip
from kerasutils.testing._checks.outputs import skip_unless_deterministic
from kerasutils.testing._checks.probes import Prober, noting_refusals
from kerasutils.testing._checks.sizes import works
from kerasutils.testing._example import Example

_MIXED = Advice(
    "an op works across axis 0: a softmax, a mean or a maximum with a wrong axis or none, a "
    "reshape in place of a transpose, or the batch's own statistics.",
    "name the axes of each reduction, move axes with `ops.transpose`, and use moving statistics in "
    "inference. To choose for the whole batch, use `kerasutils.smart_cond`. If axis 0 of an input "
    "is no batch, say so in `dynamic_axes`, as `{0: None}`.",
)
# A Python `if` on the whole batch, or a size read as a number, fails one of these too.
_SAME_AS = ("shapes", "dynamic_sizes", "compiled")
_MANY, _MAX_ELEMENTS = 16, 2**16


class _Probe(NamedTuple):
    """Another batch, whose first rows are examples of the original one."""

    what: str
    batch: Batch
    sources: list[int]  # Which example each of those rows is.


class _Choices(Listener):
    """Hears what each conditional and loop chooses. A route chooses for each row apart."""

    def __init__(self) -> None:
        self.made: list[tuple[str, Any]] = []

    def chose(self, site: Site, value: Any) -> None:
        if site.kind != "route":
            self.made.append((site.line, value))


def choices_in(call: Callable[[], Any]) -> list[tuple[str, Any]]:
    with listening(listener := _Choices()):
        call()
    return listener.made


@check(Needs.CALL | Needs.FINITE | Needs.DETERMINISTIC | Needs.WEIGHTS)
def rows(case: Case) -> None:
    for example in case.examples:
        with continuing_after_skip(case):
            _check_example(case, example)


def _check_example(case: Case, example: Example) -> None:
    layer = case.perturbed_layer(example)
    skip_unless_deterministic(example, layer)
    every = example.batch.axes
    axes = [axis for axis in every if "batch" in (axis.name or "").lower()]
    axes = axes or [axis for axis in every if axis.name == "size" and axis.members[0][1] == 0]
    verdicts: dict[Axis, Failure | None] = {}
    skips = [Skip(f"no {'output' if axes else 'input'} has a batch axis")]
    for axis in axes:  # There are several if the inputs differ in their first size.
        try:
            verdicts |= {axis: None} if _check_axis(case, example, layer, axis) else {}
        except Failure as failure:
            verdicts[axis] = failure
        except Skip as skip:
            skips.append(skip)
    # In Keras, the first argument of `call` holds the batch.
    first = [a for a in verdicts if any(example.is_first_argument(i) for i, _ in a.members)]
    if not (found := [verdicts[axis] for axis in first or verdicts]):
        raise skips[-1]
    if all(found) and found[0]:
        raise found[0]
    if any(found):
        raise Skip(
            "the inputs differ in their first size, and the answer mixes one of those axes; "
            "declare each input that has no batch axis in `dynamic_axes`, as `{0: None}`"
        )


def _check_axis(case: Case, example: Example, layer: keras.Layer, axis: Axis) -> bool:
    """Say whether any output has the axis, and so was checked."""
    batch = example.batch if example.batch.size(axis) > 1 else example.batch.resized(axis, 2)
    batch = _with_a_dark_row(batch, axis)
    size, prober = batch.size(axis), Prober(case, example, layer, training=False)
    tolerance = case.tolerance(layer, at_least=1e-3)
    # It keeps every example, and so most choices that are made for the whole batch. Only a large
    # one fills the capacity of an expert.
    many = _MANY * size + 1
    is_small = sum(x.size for x in batch.arrays) * _MANY <= _MAX_ELEMENTS
    count = many if is_small and works(example, layer, batch.resized(axis, many)) else size + 1
    longer = _Probe(
        f"in a batch of {count}", batch.resized(axis, count), [i % size for i in range(count)]
    )
    try:
        expected, on_longer = (example.run(layer, batch=x) for x in (batch, longer.batch))
    except Exception:
        raise Skip('the layer takes no other batch size; see "dynamic_sizes"') from None
    output_axes, merged = _batch_axes(case, expected, on_longer, size, count)
    if not (output_axes or merged):
        return False

    def choices(batch: Batch) -> list[tuple[str, Any]]:
        return choices_in(lambda: prober.run(layer, batch, "another batch"))

    def judge(found: str, what: str, *others: Batch) -> bool:
        """Raise if an answer differs, unless the layer chose another way for the whole batch."""
        if not found or any(choices(other) != choices(batch) for other in others):
            return not found
        members = dict(axis.members)
        integers = [
            x for i, x in enumerate(batch.arrays) if i not in members and x.dtype.kind in "iu"
        ]
        if any(x.ndim and x.size and x.max() < size for x in integers):
            raise Skip(f"another input may index {batch.describe(axis)}, as a graph's edges do")
        seen = f"In inference, an example gets another answer {what}: {found}."
        raise Failure(seen, _MIXED, same_as=_SAME_AS)

    def agrees(probe: _Probe, outputs: list[np.ndarray]) -> bool:
        actual, wanted = list(expected), list(expected)
        for position, own in output_axes.items():
            actual[position] = outputs[position].take(range(len(probe.sources)), own, mode="clip")
            wanted[position] = expected[position].take(probe.sources, own)
        return judge(difference(actual, wanted, tolerance), probe.what, probe.batch)

    def halves_agree() -> bool:
        """Nothing says where a merged output keeps each example, so its values are sorted."""
        halves = [_rows(batch, axis, rows) for rows in np.array_split(range(size), 2)]
        parts = [prober.run(layer, half, "half of the batch").outputs for half in halves]
        actual, wanted = list(expected), list(expected)
        for position in merged:
            actual[position] = np.sort(np.concatenate([part[position] for part in parts], None))
            wanted[position] = np.sort(expected[position], None)
        return judge(difference(actual, wanted, tolerance), "in half of the batch", *halves)

    if merged:
        with continuing_after_skip(case):
            if not halves_agree():
                raise Skip("a conditional or a loop chose another way for half of the batch")
            case.untested.append(
                f"output {merged[0]} merges the batch with another axis, so its values were "
                "compared but not their order"
            )
    if not output_axes:
        return True
    agreed = [agrees(longer, on_longer)]
    for probe in _same_size_probes(batch, axis):
        if not all(map(np.array_equal, probe.batch.arrays, batch.arrays)):
            with noting_refusals(case):
                values = prober.run(layer, probe.batch, f"an example {probe.what}")
                agreed.append(agrees(probe, values.outputs))
    if len(agreed) == 1:
        raise Skip("the examples are all alike, or the layer takes them in no other company")
    if not any(agreed):
        raise Skip("a conditional or a loop chose another way for each other batch")
    if not all(agreed):
        case.notes.append("a conditional or a loop chooses for the whole batch")
    return True


def _batch_axes(
    case: Case, outputs: list[np.ndarray], on_longer: list[np.ndarray], size: int, count: int
) -> tuple[dict[int, int], list[int]]:
    """Find the batch axis of each output, and the outputs that merge it. A summary has none."""
    found, merged = {}, []
    for position, (y, longer) in enumerate(zip(outputs, on_longer, strict=False)):
        sizes = list(zip(y.shape, longer.shape, strict=False))
        changes = [(old, new) for old, new in sizes if old != new]
        if changes == [(size, count)] and y.ndim == longer.ndim:
            found[position] = sizes.index(changes[0])
        elif y.size and y.size * count == longer.size * size:
            merged.append(position)
        elif y.shape != longer.shape:
            case.untested.append(f"output {position} does not have one row for each example")
    return found, merged


def _changed(batch: Batch, axis: Axis, change: Callable[[np.ndarray], np.ndarray]) -> Batch:
    """Change each input that has `axis`. `change` gets a copy, with that axis first."""
    arrays = list(batch.arrays)
    for i, own in axis.members:
        arrays[i] = np.moveaxis(change(np.moveaxis(arrays[i], own, 0).copy()), 0, own).copy()
    return batch._replace(arrays=arrays)


def _rows(batch: Batch, axis: Axis, rows: Any) -> Batch:
    return _changed(batch, axis, lambda x: x[rows])


def _with_a_dark_row(batch: Batch, axis: Axis) -> Batch:
    """Nearly every image holds 255, which would hide a maximum over all of them."""
    return _changed(
        batch, axis, lambda x: np.concatenate([x[:1] // 2, x[1:]]) if x.dtype == np.uint8 else x
    )


def _same_size_probes(batch: Batch, axis: Axis) -> Iterator[_Probe]:
    """These keep the shapes, for which JAX has compiled each op already."""
    size = batch.size(axis)
    for row in (0, size - 1):
        yield _Probe("among copies of itself", _rows(batch, axis, [row] * size), [row] * size)

    def moved(x: np.ndarray, scale: float, shift: float) -> np.ndarray:
        if is_float(x):
            x[1:] = scale * x[1:] + shift
        return x

    # These show what only an extreme value sets off, such as clipping by the norm of the batch.
    for what, scale, shift in ("larger", 4, 1), ("smaller", 0.25, -1):
        change = functools.partial(moved, scale=scale, shift=shift)
        yield _Probe(f"beside {what} ones", _changed(batch, axis, change), [0])
