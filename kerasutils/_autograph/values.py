"""What a name holds after two paths through the code have met again."""

import numbers
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._control.state import kind_of, may_be_equal, read_tensor
from kerasutils._core.arguments import path_text, summarize
from kerasutils._core.dtypes import dtype_of
from kerasutils.backends import backend, owner_of
from kerasutils.backends.frames import caller_place
from kerasutils.backends.types import Tensor


class Undefined:
    """The value of a name that has none. Reading the name raises."""

    def __init__(self, name: str, reason: str = "") -> None:
        self.name, self.reason = name, reason


class NoReturn:
    """The return value of a function that has not returned yet."""


def read(value: Any) -> Any:
    if type(value) is not Undefined:
        return value
    if value.reason:
        raise ValueError(f"{value.reason} It is needed at {caller_place()}.")
    raise UnboundLocalError(f"cannot access local variable '{value.name}' before it is assigned")


class Slot:
    """Stands for a tensor that a conditional or a loop carries."""

    def __init__(self, shape: Any, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype

    def __str__(self) -> str:
        return f"{self.dtype} of shape {tuple(self.shape)}"


def is_dynamic(x: Any) -> bool:
    """Whether `x` is a tensor, a variable or a size that an export keeps open."""
    owner = owner_of(x)
    return owner.is_tensor(x) or owner.is_symbolic_size(x)


def is_scalar(x: Any) -> bool:
    return isinstance(x, numbers.Real) or (is_dynamic(x) and not len(getattr(x, "shape", ())))


def leaves_of(value: Any) -> dict[tuple, Any]:
    return {tuple(path): leaf for path, leaf in keras.tree.flatten_with_path(value)}


def _rebuilt(value: Any, leaves: dict[tuple, Any]) -> Any:
    return keras.tree.pack_sequence_as(value, list(leaves.values()))


def _slot(x: Any) -> Slot:
    x = read_tensor(x, "a value")
    return Slot(x.shape, dtype_of(x))


def outlined(value: Any, before: Any) -> Any:
    """Put a slot for each new tensor, since a traced value must not outlive its trace."""
    if value is before:
        return value
    old, new = leaves_of(before), leaves_of(value)
    made = {path: _slot(x) for path, x in new.items() if x is not old.get(path) and is_dynamic(x)}
    return _rebuilt(value, new | made)


class Merged(NamedTuple):
    """The value of a name on either of two paths, with a slot for each leaf that may differ."""

    outline: Any
    slots: dict[tuple, Slot]

    def lacks(self, value: Any) -> list[tuple]:
        """Find the slots that `value` can fill only with zeros of sizes that it does not know."""
        if type(value) is NoReturn or not self.slots:
            return list(self.slots)
        leaves = leaves_of(read(value))
        return [p for p, slot in self.slots.items() if _is_number(leaves[p]) and len(slot.shape)]

    def tensors(self, value: Any, blanks: dict[tuple, Tensor]) -> list[Tensor]:
        def tensor(x: Any, slot: Slot) -> Tensor:
            if not _is_number(x):
                return read_tensor(x, "a value")
            return ops.convert_to_tensor(bool(x) if slot.dtype == "bool" else x, slot.dtype)

        leaves = leaves_of(read(value)) if self.slots else {}
        return [blanks[p] if p in blanks else tensor(leaves[p], s) for p, s in self.slots.items()]

    def filled(self, tensors: Iterator[Tensor]) -> Any:
        if not self.slots:
            return self.outline
        return _rebuilt(
            self.outline, leaves_of(self.outline) | {p: next(tensors) for p in self.slots}
        )


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not is_dynamic(x)


def merge(name: str, a: Any, b: Any, where: str) -> Merged:
    """Merge two values, or give an `Undefined` that says why they cannot be one."""
    is_result = name.startswith("retval_")  # malt's name for the return value.
    subject = "The return value" if is_result else f"`{name}`" if name else "The value"

    def refusal(trouble: str) -> Merged:
        reason = f"{subject} {trouble} {where}, which is decided only at run time."
        fix = "Give it one structure, shape and dtype on every path."
        return Merged(Undefined(name, f"{reason} {fix}"), {})

    for x in (a, b):
        if a is b or (type(x) is Undefined and x.reason):
            return Merged(x, {})
    if Undefined in (type(a), type(b)):
        return refusal("is bound on only one path through")
    a, b = (b if type(a) is NoReturn else a), (a if type(b) is NoReturn else b)
    left, right = leaves_of(a), leaves_of(b)
    if left.keys() != right.keys():
        return refusal(f"is {_shown(a)} on one path and {_shown(b)} on another through")
    slots = {}
    for path, x in left.items():
        y = right[path]
        is_equal = x is y or (type(x) is type(y) and type(x) in (int, float, str) and x == y)
        if is_equal and type(x) is not Slot:
            continue
        if (slot := _common_slot(x, y, zero_has_any_shape=not is_result)) is None:
            part = f"holds at {path_text(path)}" if path else "is"
            return refusal(f"{part} {_shown(x)} on one path and {_shown(y)} on another through")
        slots[path] = slot
    return Merged(_rebuilt(a, left | slots) if slots else a, slots)


def _shown(value: Any) -> str:
    def show(x: Any) -> str:
        return str(x) if type(x) is Slot else str(_slot(x)) if is_dynamic(x) else summarize(x)

    return str(keras.tree.map_structure(show, value))


def _common_slot(x: Any, y: Any, zero_has_any_shape: bool) -> Slot | None:
    if not all(type(v) is Slot or _is_number(v) or is_dynamic(v) for v in (x, y)):
        return None
    x, y = sorted((x, y), key=_is_number)
    a, b = (v if type(v) is Slot else _slot(v) for v in (x, y))
    if _is_number(x):
        return max(a, b, key=lambda slot: kind_of(slot.dtype))
    if _is_number(y):  # A Python number takes the dtype of the tensor, if that can hold it.
        fits = not len(a.shape) or (zero_has_any_shape and y == 0)
        return a if fits and kind_of(b.dtype) <= kind_of(a.dtype) else None
    return a if a.dtype == b.dtype and may_be_equal(a.shape, b.shape) else None


def augmented(name: str, old: Any, operand: Any) -> Any:
    """Give `old` after `+=` or its like. A tensor is never changed in place, as torch would."""
    is_tensor = owner_of(old) is backend.values and not backend.values.is_variable(old)
    return getattr(operator, f"__{name}__" if is_tensor else f"__i{name}__")(old, operand)
