"""The gradient of a traced loop: it stores a few states, and runs the steps between them again.

Going forward, the number of steps is not known. So every state is stored until the slots are full,
then every second one, then every fourth. Going back, the free slots subdivide the last stretch in
the binomial proportions of Griewank and Walther's "Revolve". Up to 67 steps are never run again by
default, and a million about four times each.

A step is a pure function of what the loop carries, seeds and written variables included. So it
draws the same numbers when it is run again, and writes nothing.
"""

import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.portable.loops import (
    Flat,
    Program,
    floats,
    only,
    stack_for,
    stopped,
    with_tangents,
)
from kerasutils.backends.types import Size, Tensor

# By default the checkpoints fill this many bytes, but their number stays in this range.
_BUDGET, _FEWEST, _MOST = 2**25, 8, 100
_MOST_REPEATS = 32  # Beyond this, the plan takes longer than the best one would.


def default_checkpoints(state: Flat) -> Size:
    """Give the number of copies of `state` to keep. It is a tensor if one of the sizes is."""
    size = 1.0
    for x in state:
        # One of JAX's symbolic sizes has no value yet, even for the compiler.
        sizes = [n for n in backend.ops.shape(x) if type(n) is int or ops.is_tensor(n)]
        factors = [n if type(n) is int else ops.cast(n, "float32") for n in sizes]
        size = size + math.prod(factors) * float(getattr(x.dtype, "itemsize", None) or x.dtype.size)
    if isinstance(size, float):
        return max(_FEWEST, min(int(_BUDGET / size), _MOST))
    return ops.cast(ops.clip(_BUDGET / size, _FEWEST, _MOST), "int32")


def forward_slots(checkpoints: Size) -> Size:
    """Give the odd number of slots that the forward pass fills. The way back needs the rest."""
    return (checkpoints - 1) // 3 * 2 + 1


def next_checkpoint(steps: Size, slots: Size) -> Tensor:
    """Say how far to advance, in order to go back over `steps` steps with `slots` stored states.

    The state at the start fills one of the slots. If no step may run more than `r` times, they
    serve `binomial(slots + r, r)` steps. So the steps before the next checkpoint, which have run
    once by then, may number `binomial(slots + r - 1, r - 1)`.
    """
    room, length = ops.cast(slots, "float32"), ops.cast(steps, "float32")
    served = ops.cumprod(1 + room / ops.arange(1, _MOST_REPEATS, dtype="float32"))
    repeats = 1 + ops.sum(ops.cast(served < length, "float32"))
    before = ops.max(ops.where(served < length, served, 1))
    # Leave the later slots their share, so that they are not wasted on a short stretch.
    gap = ops.minimum(before, length - before * room / (room + repeats - 1))
    gap = ops.cast(ops.maximum(gap, length * repeats / (room + repeats)), "int32")
    return ops.where(slots > 1, ops.maximum(ops.minimum(gap, steps - 1), 1), steps - 1)


def run_while(
    program: Program, carry: Flat, max_steps: Size | None, checkpoints: int | None
) -> Flat:
    """Run `program` while `carry[0]` is true, which it is not after `max_steps` steps."""
    slots = max(checkpoints, 2) if checkpoints else default_checkpoints(carry)
    stores_all = type(max_steps) is int and type(slots) is int and max_steps <= slots
    loop = _Loop(program, len(carry), 0, None, max_steps if stores_all else slots, stores_all)
    return loop([*carry, *program.captures])


def run_scan(
    program: Program, carry: Flat, xs: Flat, length: Size, checkpoints: int | None
) -> Flat:
    """Run `program` along `xs`. Give the last carry, then the stacked outputs."""
    if checkpoints is None and backend.loops.scans_natively(program, length):
        return backend.loops.scan(lambda x: program(x, program.captures), carry, xs, length, [])
    rows = _at_least_one(length)
    xs = [x if rows is length else backend.ops.pad_axis(x, 0, rows, 0) for x in xs]
    stores_all = checkpoints is None or (type(length) is int and length <= checkpoints)
    slots = rows if stores_all else max(checkpoints or 0, 2)
    loop = _Loop(program, len(carry), len(xs), length, slots, stores_all)
    results = loop([*carry, *xs, *program.captures])
    return results[: len(carry)] + [stack[:length] for stack in results[len(carry) :]]


def _at_least_one(length: Size) -> Size:
    """XLA refuses to index an empty tensor, even in a loop that takes no step."""
    return ops.maximum(length, 1) if ops.is_tensor(length) else length


def _traced(method: Callable) -> Callable:
    return lambda *arguments: backend.loops.call_traced(functools.partial(method, *arguments))


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A function from the carry, `xs` and the captures, to the last carry and the stacked `ys`."""

    program: Program  # From the carry, slices of `xs` and the captures, to a carry and `ys`.
    carried: int  # The number of tensors in the carry.
    scanned: int  # The number of `xs`.
    length: Size | None  # With None, the loop goes on while the first carried tensor is true.
    slots: Size
    stores_all: bool  # Whether there are surely as many slots as steps.

    def __call__(self, inputs: Flat) -> Flat:
        return self._with_gradient(_Loop._forward, _Loop._backward, inputs)

    def _with_gradient(self, forward: Callable, backward: Callable, inputs: Flat) -> Flat:
        """Both take the loop first. Its sizes travel as inputs, since neither may capture one."""
        sizes = {name: x for name in ("length", "slots") if ops.is_tensor(x := getattr(self, name))}

        def bound(method: Callable, values: Flat, *others: Any) -> Any:
            loop = dataclasses.replace(self, **dict(zip(sizes, values, strict=False)))
            return method(loop, values[len(sizes) :], *others)

        methods = functools.partial(bound, forward), functools.partial(bound, backward)
        return backend.loops.with_gradient(*methods, [*sizes.values(), *inputs], True)

    def _split(self, inputs: Flat) -> tuple[Flat, Flat, Flat]:
        end = self.carried + self.scanned
        return inputs[: self.carried], inputs[self.carried : end], inputs[end:]

    @_traced
    def _forward(self, inputs: Flat) -> tuple[Flat, Flat]:
        """Give the outputs, and what `_reverse` needs."""
        (first, xs, captures), period = self._split(inputs), forward_slots(self.slots)

        def goes_on(index: Tensor, carry: Flat, *_: Any) -> Tensor:
            return carry[0] if self.length is None else index < self.length

        def step(index: Tensor, carry: Flat, ys: Flat, stride: Tensor, stored: Flat) -> tuple:
            slot, results = index, self.program(carry, _take(xs, index), captures)
            if not self.stores_all:
                # Since `period` is odd, the multiples of a stride take different slots, and once it
                # has doubled, new states replace just the odd multiples of the old one. All other
                # states go to a spare slot, which costs less than a conditional.
                stride = ops.where(index >= period * stride, 2 * stride, stride)
                slot = ops.where(index % stride > 0, period, index % period)
            ys = _put(ys, index, results[self.carried :])
            return index + 1, results[: self.carried], ys, stride, _store(stored, slot, carry)

        def outputs(values: Flat) -> Flat:
            return [] if self.length is None else self.program(values)[self.carried :]

        example = [*first, *_take(xs, zero := ops.zeros((), "int32")), *captures]
        like = backend.loops.zeros_like_results(outputs, example)
        if any(None in tuple(y.shape) for y in like):  # In a plain graph, only a run tells.
            like = backend.loops.dry_run(outputs, example)
        ys = [stack_for(y, _at_least_one(self.length)) for y in like]
        stored = [backend.loops.new_store(x, self.slots) for x in first]
        steps, last, ys, stride, stored = _while(goes_on, step, zero, first, ys, zero + 1, stored)
        return last + ys, [steps, stride, *last, *stored]

    @_traced
    def _reverse(self, programs: list[Program], inputs: Flat, saved: Flat, upstream: Flat) -> Flat:
        """Go back over a step with each of `programs`, and over all the rest with the last one.

        The checkpoints form a stack, whose top is at `level`.
        """
        (first, xs, captures), (steps, stride) = self._split(inputs), saved[:2]
        last, stored = saved[2 : 2 + self.carried], saved[2 + self.carried :]
        period, levels = forward_slots(self.slots), backend.ops.range(self.slots)
        # Where the gradients of the carry, and then those of `xs`, end.
        a = len(floats(last))
        b = a + len(floats(xs))

        def slot(level: Tensor) -> Tensor:
            return ops.where(level < period, level * stride % period, level)

        def load(stored: Flat, slot: Tensor) -> Flat:
            return [backend.loops.load(x, slot, y) for x, y in zip(stored, first, strict=True)]

        def step(index: Tensor, carry: Flat) -> tuple:
            return index + 1, self.program(carry, _take(xs, index), captures)[: self.carried]

        def restore(goal: Tensor, level: Tensor, indices: Tensor, stored: Flat) -> tuple:
            """Give the carry before the step `goal`, and the stack without it."""

            def advance(index: Tensor, carry: Flat, level: Tensor, *stack: Any) -> tuple:
                stack = (
                    backend.ops.put(stack[0], level, index),
                    _store(stack[1], slot(level), carry),
                )
                end = index + next_checkpoint(goal + 1 - index, self.slots - level)
                return *_while(lambda index, _: index < end, step, index, carry), level + 1, *stack

            top = backend.ops.take(indices, level), load(stored, slot(level))
            _, carry, level, indices, stored = _while(
                lambda index, *_: index < goal, advance, *top, level, indices, stored
            )
            return carry, level - 1, indices, stored

        def go_back(program: Program, end: Tensor, after: Flat, totals: Flat, *stack: Any) -> tuple:
            index = end - 1
            carry, *rest = restore(index, *stack) if stack else [load(stored, index)]
            weights = totals[:a] + _take(upstream[a:], index)
            found = program.gradients([*carry, *_take(xs, index), *captures], after, weights)
            by_capture = [x + y for x, y in zip(totals[b:], found[b:], strict=True)]
            totals = found[:a] + _put(totals[a:b], index, found[a:b]) + by_capture
            return index, carry, totals, *rest

        totals = upstream[:a] + list(map(ops.zeros_like, floats(xs + captures)))
        stack = () if self.stores_all else ((steps - 1) // stride, levels * stride, stored)
        state: tuple = steps, last, totals, *stack
        for program in programs:
            start = 0 if program is programs[-1] else ops.maximum(state[0] - 1, 0)
            back = functools.partial(go_back, program)
            state = _while(lambda end, *_, start=start: end > start, back, *state)
        return state[2]

    def _backward(self, inputs: Flat, saved: Flat, upstream: Flat, used: set[int]) -> Flat:
        """Do `_reverse`, as a function that has a gradient too.

        The gradient's product with some directions is `upstream`'s product with the tangents that
        those directions give. And the tangents come from a loop like this one, of twice the size.
        """
        a, b = len(inputs), len(inputs) + len(upstream)
        carry, xs, _ = self._split(inputs)
        doubled = [len(group) + len(floats(group)) for group in (carry, xs)]
        carried = set(range(len(floats(carry))))
        wanted = backend.loops.for_gradient(self.program, len(carried))
        programs, reached = _through_steps(wanted.restricted_to, used, carried)
        # A `while` often ends on a zero, such as an error that only a further step would read.
        programs = programs if self.length is None else programs[-1:]

        # The next derivative may be by other inputs, so it needs the step with all of them.
        in_this_context = contextvars.copy_context().run

        def forward(own: _Loop, values: Flat) -> tuple[Flat, Flat]:
            return own._reverse(programs, values[:a], values[b:], values[a:b]), []

        def backward(own: _Loop, values: Flat, _: Flat, directions: Flat, moving: set[int]) -> Flat:
            whole = in_this_context(_through_steps, self.program.restricted_to, used, carried)
            program = _through_steps(whole[0][-1].push_forward, moving, carried)[0][-1]
            loop = dataclasses.replace(own, program=program, carried=doubled[0], scanned=doubled[1])

            def tangents(inputs: Flat) -> Flat:
                return stopped(floats(loop(with_tangents(inputs, directions)))[1::2], used)

            by_upstream, by_input = backend.loops.vjp(tangents, values[:a], values[a:b])
            odd, pairs = {2 * i + 1 for i in used}, set(range(2 * len(carried)))
            _, paired = _through_steps(program.restricted_to, odd, pairs)
            by_input = only({i // 2 for i in paired if i % 2 == 0}, by_input)
            return [*by_input, *only(used, by_upstream), *[None] * len(floats(values[b:]))]

        values = [*inputs, *upstream, *saved]
        return only(reached, self._with_gradient(forward, backward, values))


def _through_steps(derive: Callable, start: set[int], carried: set[int]) -> tuple[list, set[int]]:
    """Follow a derivative from the floats at `start`, until a further step reaches no new ones.

    Give a program for each step, which leaves out the floats not yet reached, since zero times
    their slope may be NaN. Also give all the floats that are reached.
    """
    program, reached = derive(start)
    if reached & carried <= start:
        return [program], reached | (start & carried)
    later, reached = _through_steps(derive, start | (reached & carried), carried)
    return [program, *later], reached


def _while(test: Callable[..., Tensor], step: Callable[..., tuple], *state: Any) -> tuple:
    """Run the framework's own loop, on arguments that are tensors or lists of them."""

    def flat_step(values: Flat) -> Flat:
        new = step(*keras.tree.pack_sequence_as(state, values[1:]))
        return [test(*new), *keras.tree.flatten(new)]

    last = backend.loops.repeat(flat_step, [test(*state), *keras.tree.flatten(state)])
    return keras.tree.pack_sequence_as(state, last[1:])


def _store(stores: Flat, slot: Tensor, carry: Flat) -> Flat:
    return [backend.loops.store(store, slot, x) for store, x in zip(stores, carry, strict=True)]


def _take(stacks: Flat, index: Tensor) -> Flat:
    return [backend.ops.take(stack, index) for stack in stacks]


def _put(stacks: Flat, index: Tensor, values: Flat) -> Flat:
    return [backend.ops.put(stack, index, x) for stack, x in zip(stacks, values, strict=True)]
