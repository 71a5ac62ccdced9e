"""The framework's own loops, over flat lists of tensors."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.trace import Purpose, tracing
from kerasutils.backends.types import Description, Size, Tensor

Flat = list[Tensor]
# From the carried tensors and one slice of each scanned input, to the next carried tensors and
# then the outputs of that step.
Step = Callable[[Flat], Flat]


class NeedsLoops(ValueError):
    """A loop cannot be unrolled, and what is being traced has no loops of its own."""


class Program(Protocol):
    """A function traced once, which can be run again, and differentiated by running it again.

    Its inputs are its arguments, and then its captures.
    """

    @property
    def captures(self) -> Flat:
        """The tensors from outside that it reads."""

    def __call__(self, *inputs: Iterable[Tensor]) -> Flat:
        """Run it on the inputs, which may come in several lists."""

    @property
    def pull_back(self) -> "Program":
        """The vector-Jacobian product.

        It takes the inputs, then a gradient for each float output, and gives one for each float
        input.
        """

    def restricted_to(self, outputs: set[int]) -> tuple["Program", set[int]]:
        """Stop the gradient of all other outputs. Also give the inputs that it then reaches.

        Here and below, a position counts only the floats.
        """

    def push_forward(self, inputs: set[int]) -> tuple["Program", set[int]]:
        """Make the Jacobian-vector product, in which each float is followed by its tangent.

        It reads only the tangents of `inputs`. Also give the outputs that those reach.
        """

    def gradients(self, inputs: Flat, outputs: Flat, upstream: Flat) -> Flat:
        """Run `pull_back`, without computing again the leading `outputs`, which are known."""


class Loops:
    def is_tracing(self) -> bool:
        """Whether ops are being recorded now, so that a Python loop would be unrolled."""
        return False

    def has_loops(self) -> bool:
        """Whether `repeat` can be used on traced values."""
        return False

    def may_be_true(self, pred: Tensor) -> bool | None:
        """Whether a vectorized predicate holds for any example. None if it has no value yet."""
        return None

    def abstract_eval(self, function: Callable[[Flat], Any], examples: Flat) -> None:
        """Trace `function` on tensors like `examples`, only for what its Python finds out."""
        function(examples)

    def repeat(self, step: Step, carry: Flat, max_steps: Size | None = None) -> Flat:
        """Apply `step` for as long as `carry[0]` is true, which is at most `max_steps` times."""
        raise NotImplementedError

    def scan(self, step: Step, carry: Flat, xs: Flat, length: Size, ys: list[Description]) -> Flat:
        """Run along axis 0 of `xs`. Give the last carry, then the stacks of each step's `ys`."""
        return self._scan_by_index(step, carry, xs, length, length)

    def _scan_by_index(self, step: Step, carry: Flat, xs: Flat, length: Size, room: Size) -> Flat:
        """Take `length` steps, and write their outputs into stacks of `room` rows."""
        count, zero = len(carry), ops.convert_to_tensor(0, "int32")
        end = ops.cast(backend.ops.to_scalar(length), "int32")

        def advance(values: Flat) -> Flat:
            _, index, *carried = values
            results = step([*carried[:count], *(backend.ops.take(x, index) for x in xs)])
            pairs = zip(carried[count:], results[count:], strict=True)
            stacks = [backend.ops.put(stack, index, y) for stack, y in pairs]
            return [index + 1 < end, index + 1, *results[:count], *stacks]

        outputs = self.dry_run(step, [*carry, *map(zero_slice, xs)])[count:]
        return self.repeat(
            advance, [zero < end, zero, *carry, *(stack_for(y, room) for y in outputs)], length
        )[2:]

    def dry_run(self, step: Step, arguments: Flat) -> Flat:
        """Run `step` only for the shapes and dtypes of its results."""
        with tracing(purpose=Purpose.SHAPES):
            return step(arguments)

    def zeros_like_results(self, step: Step, arguments: Flat) -> Flat:
        """Make zeros that can stand for the results of `step`, in a branch or before a loop."""
        return [backend.ops.zeros(list(y.shape), y) for y in self.dry_run(step, arguments)]

    def records_gradients(self) -> bool:
        """Whether the ops that run now may be differentiated."""
        return False

    def is_differentiated(self, tensors: Flat) -> Tensor:
        """Give true, or false as a constant if it turns out that none of them has a gradient."""
        return ops.convert_to_tensor(True)

    def call_traced(self, function: Callable[[], Any]) -> Any:
        """Call `function` so that it is traced, even if nothing around it is."""
        return function()

    def stage(
        self, step: Step, examples: Flat, length: Size | None = None, checkpoints: int | None = None
    ) -> Program | None:
        """Trace the step of a loop, unless the framework's own loop and gradient are to run it.

        A scan has a `length`, and `checkpoints` are those that the user asked for.
        """
        return None

    def scans_natively(self, program: Program, length: Size) -> bool:
        """Whether `scan` and its own gradient are to run a staged step, if all steps are kept."""
        return False

    def for_gradient(self, program: Program, carried: int) -> Program:
        """In a loop's `backward`, give its step without the derivatives that nobody asks for.

        Those may not exist, as for a callback. The first `carried` floats go from step to step.
        """
        return program

    def new_store(self, like: Tensor, slots: Size) -> Tensor:
        """Make room for the values that one carried tensor takes."""
        return stack_for(like, slots)

    def store(self, store: Tensor, slot: Tensor, x: Tensor) -> Tensor:
        return backend.ops.put(store, slot, x)

    def load(self, store: Tensor, slot: Tensor, like: Tensor) -> Tensor:
        return backend.ops.take(store, slot)

    def with_gradient(
        self,
        forward: Callable[[Flat], tuple[Flat, Any]],
        backward: Callable[..., Flat],
        inputs: Flat,
        reports_use: bool = False,
    ) -> Flat:
        """Run `forward`, which gives its outputs and what to save, and differentiate by `backward`.

        `backward(inputs, saved, upstream)` takes a gradient for each float output, and gives one
        for each float input. Forward mode and higher orders come from differentiating `backward`,
        with `saved` as constants. Neither function may close over a traced tensor.

        With `reports_use`, `backward` also takes the positions in `upstream` that may not be zero,
        and gives None for an input that those do not reach.
        """
        raise NotImplementedError

    def vjp(self, function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
        """Give the float outputs, and from a gradient for each, one for each float input."""
        raise NotImplementedError


def zero_slice(x: Tensor) -> Tensor:
    """Make zeros like `x[0]`, which need not exist."""
    return backend.ops.zeros(backend.ops.shape(x)[1:], x)


def stack_for(x: Tensor, count: Size) -> Tensor:
    """Make zeros with room for `count` tensors like `x`."""
    return backend.ops.zeros([count, *backend.ops.shape(x)], x)


def is_float(x: Tensor) -> bool:
    """Whether `x` is of a dtype that has a gradient."""
    return "float" in str(x.dtype) or "complex" in str(x.dtype)


def floats(tensors: Iterable[Tensor]) -> Flat:
    return list(filter(is_float, tensors))


def with_tangents(tensors: Iterable[Tensor], tangents: Iterable[Tensor]) -> Flat:
    """Put the next of `tangents` after each float."""
    remaining = iter(tangents)
    return [y for x in tensors for y in ([x, next(remaining)] if is_float(x) else [x])]


def only(positions: set[int], gradients: Flat) -> Flat:
    return [x if i in positions else None for i, x in enumerate(gradients)]


def stopped(tensors: Flat, kept: set[int]) -> Flat:
    """Stop the gradient of each float, but for those at the positions `kept` among the floats."""
    positions = itertools.count()
    return [
        ops.stop_gradient(x) if is_float(x) and next(positions) not in kept else x for x in tensors
    ]
