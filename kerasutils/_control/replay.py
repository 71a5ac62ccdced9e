"""A loop whose gradient goes back over the steps that were taken, and runs each of them again.

Only the carried tensors of each step are saved. So the cost follows the steps taken, not their
limit; a step that was not taken cannot put NaN in the gradient; and since the state of every seed
generator is carried, each step draws the same numbers the second time.
"""

from collections.abc import Callable

from keras import ops

from kerasutils._trace.checks import check
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Program, floats, stack_for, zero_slice
from kerasutils.backends.types import Size, Tensor

_TOO_MANY_STEPS = (
    "A loop took more than `max_steps` steps, so it has no gradient: only that many states were "
    "stored. Raise `max_steps`."
)


def replayed_while(program: Program, carry: Flat, room: int | None, is_cut: bool) -> Flat:
    """Run `program` while `carry[0]` is true. `is_cut` says that it is false after `room` steps."""
    if room is not None:
        return _replayed(program, carry, [], room, lambda index, carried: carried[0], is_cut)

    def forward(inputs: Flat) -> tuple[Flat, None]:
        captures = inputs[len(carry) :]
        return backend.loops.repeat(lambda c: program(c, captures), inputs[: len(carry)]), None

    def backward(inputs: Flat, saved: None, upstream: Flat) -> Flat:
        raise ValueError(
            "A compiled `while` has a gradient only if `max_steps` is an int, since the state of "
            "each step must be stored. Pass `max_steps` to `smart_while` or `autograph`, or put "
            "the result through `keras.ops.stop_gradient`."
        )

    return backend.loops.with_gradient(forward, backward, [*carry, *program.captures])


def replayed_scan(program: Program, carry: Flat, xs: Flat, length: Size) -> Flat:
    """Run `program` along `xs`. Give the last carry, then the stacked outputs."""
    # XLA refuses to index an empty tensor, even in a loop that takes no step.
    room = ops.maximum(length, 1) if ops.is_tensor(length) else length
    xs = [x if room is length else backend.ops.pad_axis(x, 0, room, 0) for x in xs]
    results = _replayed(program, carry, xs, room, lambda index, carried: index < length)
    return results[: len(carry)] + [stack[:length] for stack in results[len(carry) :]]


def _replayed(
    program: Program,
    carry: Flat,
    xs: Flat,
    max_steps: Size,
    goes_on: Callable[[Tensor, Flat], Tensor],
    is_cut: bool = True,
) -> Flat:
    loops, count, taken = backend.loops, len(carry), len(carry) + len(xs)

    def put_all(stacks: Flat, index: Tensor, values: Flat) -> Flat:
        return [backend.ops.put(stack, index, x) for stack, x in zip(stacks, values, strict=True)]

    def take_all(stacks: Flat, index: Tensor) -> Flat:
        return [backend.ops.take(stack, index) for stack in stacks]

    def forward(inputs: Flat) -> tuple[Flat, Flat]:
        first, xs, captures = inputs[:count], inputs[count:taken], inputs[taken:]

        def advance(values: Flat) -> Flat:
            index, carried, stacks = values[1], values[2 : 2 + count], values[2 + count :]
            results = program(carried + take_all(xs, index), captures)
            stacks = put_all(stacks, index, carried + results[count:])
            return [goes_on(index + 1, results), index + 1, *results[:count], *stacks]

        # This run gives only the shapes of the outputs. The compiler drops its ops.
        outputs = program([*first, *map(zero_slice, xs)], captures)[count:]
        zero, stacks = ops.zeros((), "int32"), [stack_for(x, max_steps) for x in first + outputs]
        _, steps, *rest = loops.repeat(advance, [goes_on(zero, first), zero, *first, *stacks])
        return rest[:count] + rest[2 * count :], [steps, *rest[count : 2 * count]]

    def backward(inputs: Flat, saved: Flat, upstream: Flat) -> Flat:
        (steps, *history), xs, captures = saved, inputs[count:taken], inputs[taken:]
        # Where the gradients of the carry, and then those of `xs`, end.
        a, b = len(floats(inputs[:count])), len(floats(inputs[:taken]))

        def go_back(values: Flat) -> Flat:
            index, totals = values[1] - 1, values[2:]
            weights = totals[:a] + take_all(upstream[a:], index)
            found = program.pull_back(take_all(history + xs, index), captures, weights)
            by_capture = [x + y for x, y in zip(totals[b:], found[b:], strict=True)]
            return [
                index > 0,
                index,
                *found[:a],
                *put_all(totals[a:b], index, found[a:b]),
                *by_capture,
            ]

        zeros = list(map(ops.zeros_like, floats(inputs[count:])))
        gradients = loops.repeat(go_back, [steps > 0, steps, *upstream[:a], *zeros])[2:]
        return gradients if is_cut else check(gradients, steps > max_steps, _TOO_MANY_STEPS)

    return loops.with_gradient(forward, backward, [*carry, *xs, *program.captures])
