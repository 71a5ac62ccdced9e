"""Noticing what Python does with the number of rows, which no traced program shows.

`if rows == 1` leaves the same program at nearly every count. So a branch is traced on a number of
rows that divides no other size, and each multiple of it that the branch reads is a `_Count`. That
can be passed on, scaled, and compared with itself or with zero. Any other use is refused.
"""

import contextlib
import itertools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kerasutils._compat.frames import frames, is_library, module_of
from kerasutils._compat.patching import Wrapping, swapped, wrapped
from kerasutils._trace.python_paths import JUMP, following
from kerasutils.backends.trace import Slot


class NotIndependent(BaseException):
    """Says what a branch does, in words that follow its name. No `except Exception` can hide it."""


def mixing(op_name: str) -> NotIndependent:
    return NotIndependent(
        "makes the result for one row depend on the others, or on how many there are, in the op "
        f"`{op_name}`"
    )


class Watch:
    """The numbers that one trace meets. With a `count`, each multiple of it stands for the rows."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count
        self._numbers: set[float] = set()
        self.longest_slice = 0

    def is_count(self, number: Any) -> bool:
        number = _plain(number)
        if not isinstance(number, int | float) or not 0 < abs(number) < 2**53 or number % 1:
            return False
        self._numbers.add(number)
        return self.count is not None and number % self.count == 0

    def count_apart(self, least: int) -> int:
        """Give an odd count that divides none of those numbers."""
        counts = itertools.count(max(least | 1, 3), 2)
        return next(n for n in counts if all(number % n for number in self._numbers))


current_watch = Slot[Watch | None](None)


def check_arithmetic(name: str, operands: Sequence[Any], result: Any, scales: bool) -> None:
    """Refuse an op on plain numbers, unless it does the same for every number of rows.

    `scales` says whether the op is a product or a quotient.
    """
    watch: Any = current_watch.get()
    others = [x for x in operands if not watch.is_count(x)]
    if len(others) == len(operands) or (scales and watch.is_count(result)):
        return
    if not all(isinstance(x, int | float) and x <= 0 for x in map(_plain, others)):
        raise mixing(name)


def check_python(trace: Callable[[int], Any]) -> None:
    """Refuse Python that tells one row from two. It may have made a plain number of the count."""
    paths = []
    for count in (1, 2):
        # A branch that fails on one row has no answer there to differ from.
        with current_watch.holding(Watch()), following() as path, contextlib.suppress(Exception):
            trace(count)
        paths.append(path)
    one, two = paths
    found = [
        choice
        for choice, (a, b) in one.differences(two).items()
        if choice.what == JUMP or a in ("True", "False") or (type(a) is float and b != 2 * a)
    ]
    for choice, sides in one.equalities.items():  # As in `rows == 7`, and not `rows == 0`.
        others = two.equalities.get(choice, sides)
        if sides != others and any(a and a == b for a, b in zip(sides, others, strict=True)):
            found.append(choice)
    if found:
        raise NotIndependent(f"tests the number of its rows in Python ({found[0].place})")


def note_slices(index: Any) -> Any:
    """Note the bounds in `x[index]`. A trace on fewer rows would not show them at work."""
    if (watch := current_watch.get()) is not None:
        for item in index if isinstance(index, tuple) else [index]:
            for bound in (item.start, item.stop) if isinstance(item, slice) else ():
                if type(bound := _plain(bound)) is int and abs(bound) < 2**31 - 1:
                    watch.longest_slice = max(watch.longest_slice, abs(bound))
    return index


def watched(sizes: Any) -> Any:
    """Give a size or a shape as the user's code is to see it. A library gets plain ints."""
    if (watch := current_watch.get()) is None:
        return sizes
    is_shape = isinstance(sizes, list | tuple) or bool(getattr(sizes, "rank", None))
    listed = list(sizes) if is_shape else [sizes]
    if not sum(map(watch.is_count, listed)) or not _is_for_user():
        return sizes
    counts = [_Count(n) if watch.is_count(n) else n for n in listed]
    return type(sizes)(counts) if is_shape else counts[0]


def check_len(length: Any) -> Any:
    if type(watched(length)) is _Count:  # Python makes a plain int of whatever `__len__` gives.
        raise NotIndependent(
            "counts its rows with the op `len`, after which no use of that number can be seen "
            "(`keras.ops.shape(x)[0]` can be passed on as a size)"
        )
    return length


@contextlib.contextmanager
def watching(tensor_type: type, *properties: str, indexers: Sequence[type] = ()) -> Iterator[None]:
    """Watch the sizes that some properties and `len` give, and the slices that `indexers` get."""

    def size(getter: Callable) -> property:
        return property(lambda x: watched(getter(x)))

    def length(method: Callable) -> Callable:
        return lambda x: check_len(method(x))

    def indexing(method: Callable) -> Callable:
        return lambda x, index: method(x, note_slices(index))

    methods = [Wrapping(indexer, "__getitem__", indexing) for indexer in indexers]
    with wrapped([Wrapping(tensor_type, "__len__", length), *methods]), contextlib.ExitStack() as s:
        for name in properties:
            s.enter_context(swapped(tensor_type, name, size(getattr(tensor_type, name).fget)))
        yield


# The functions that only hand sizes to their caller, or compare them for it.
_GO_BETWEENS = """
    __eq__ __len__ __ne__ __torch_function__ assert_shapes dim_size get_shape handle_torch_function
    is_compatible_with shape shape_list size _tensor_min_max
"""


def _is_for_user() -> bool:
    """Whether the user's own code is asking. What a library does with a size shows in its ops."""
    for frame in frames():
        module = module_of(frame)
        package = module.partition(".")[0]
        if not is_library(module):
            return package not in ("opt_einsum", "sympy")  # JAX and torch lean on these.
        is_plumbing = package == "numpy" or package in sys.stdlib_module_names
        is_plumbing |= module == __name__ or "autograph" in module
        if not (is_plumbing or frame.f_code.co_name in _GO_BETWEENS.split()):
            break
    return False


class _Count(int):
    """A multiple of the number of rows."""

    name = "int32"  # Keras's ops get a number's dtype from its type's `name`.

    def __hash__(self) -> int:
        if current_watch.get() and _is_for_user():  # A cache takes this as a sign to step aside.
            raise TypeError("The number of rows cannot be looked up in a set or a dict.")
        return int.__hash__(self)


def _plain(x: Any) -> Any:
    if isinstance(x, np.generic | np.ndarray) and not x.ndim:
        return x.item()
    return operator.index(x) if type(x) is _Count else x


def _checking(name: str) -> Callable:
    """Make the method of `_Count` for one of Python's operators."""
    method = getattr(int, f"__{name}__")

    def checked(count: _Count, *others: Any) -> Any:
        result, watch = method(count, *others), current_watch.get()
        if watch is None:
            return result
        if _is_for_user() and all(isinstance(x, numbers.Real) for x in others):
            if name in _NEVER_FOR_SIZES.split():
                raise mixing(name)
            plain = list(map(_plain, (count, *others)))
            if name != "mod" or plain[0] // watch.count % plain[1]:  # Or it is 0 at any count.
                check_arithmetic(name, plain, result, name in ("mul", "rmul", "floordiv"))
        return _Count(result) if name in _SIZE_OPS.split() and watch.is_count(result) else result

    return checked


_SIZE_OPS = "abs add floordiv mul neg radd rmul rsub sub"
_NEVER_FOR_SIZES = """
    and ceil divmod float floor int invert lshift or pow rand rdivmod rlshift ror round rpow rrshift
    rshift rtruediv rxor truediv trunc xor
"""
for _name in f"{_SIZE_OPS} {_NEVER_FOR_SIZES} eq ge gt le lt mod ne rfloordiv rmod".split():
    setattr(_Count, f"__{_name}__", _checking(_name))
