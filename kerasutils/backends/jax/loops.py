"""JAX's loops. It cannot differentiate one whose number of steps is known only at run time.

So such a loop gets a custom gradient, which must also serve forward mode and higher orders.
`jax.custom_vjp` has no forward mode, and a `jax.custom_jvp` rule that holds a `while_loop` has no
reverse mode. The rule here gives its tangents through a primitive that stands for the transpose of
`backward`. Reverse mode transposes it back, and so runs `backward`. Forward mode evaluates it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive, Var, get_opaque_trace_state, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from kerasutils.backends import backend
from kerasutils.backends.jax.checks import check_p, holds
from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import (
    Flat,
    Step,
    floats,
    is_float,
    stopped,
    with_tangents,
    zero_slice,
)
from kerasutils.backends.trace import Slot, current_target
from kerasutils.backends.types import Description, Size, Tensor

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()

_NO_TRANSPOSE = (
    "This loop's body holds a `while_loop` or `fori_loop` of JAX or Keras, which has no gradient. "
    "Forward mode needs one here too. Write it with `kerasutils.smart_while`."
)

# While a `backward` runs, how many derivatives of its function were taken before this one.
_earlier_derivatives = Slot(0)
_moving = Slot(set[int]())  # And the positions of the floats that need a gradient.


def specs_of(tensors: Flat) -> list[jax.core.ShapedArray]:
    # Not `ShapeDtypeStruct`, whose 64-bit dtypes JAX narrows under Keras's "explicit_x64".
    return [jax.typeof(x).update(weak_type=False) for x in tensors]


def _zeros(spec: Any) -> Tensor:
    return jax.lax.full(spec.shape, 0, spec.dtype)


def _strongly_typed(tensors: Flat) -> Flat:
    # JAX traces a loop again when a value that came from a Python number changes its kind.
    return [
        jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x for x in tensors
    ]


def _linearize(function: Step, inputs: Flat, moving: set[int] | None = None) -> tuple[Flat, Step]:
    """Give all the outputs, and the way from a gradient for each float one to those of the inputs.

    Only the floats at the positions `moving` get one, or by default all.
    """
    places = [i for i, x in enumerate(inputs) if is_float(x)]
    places = places if moving is None else [places[i] for i in sorted(moving)]

    def on_moving(values: Flat) -> tuple[Flat, Flat]:
        given = dict(zip(places, values, strict=True))
        outputs = function([given.get(i, x) for i, x in enumerate(inputs)])
        return floats(outputs), outputs

    _, backward, outputs = jax.vjp(on_moving, [inputs[i] for i in places], has_aux=True)
    return outputs, lambda upstream: backward(list(upstream))[0]


def _vjp(function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
    outputs, backward = _linearize(function, inputs)
    return floats(outputs), backward(upstream)


def _transpose(linear: Step, specs: Sequence[Any], values: Sequence[Tensor]) -> Flat:
    """Apply the transpose of a linear function, whose own inputs have these `specs`."""
    return _linearize(linear, list(map(_zeros, specs)))[1](list(values))


def _reached(jaxpr: Any, sources: list[Var], targets: list[Any]) -> set[int]:
    """Give the positions of the `targets` that are computed from any of `sources`."""
    live = set(map(id, sources))
    for equation in jaxpr.eqns:
        if not live.isdisjoint(map(id, equation.invars)):
            live.update(map(id, equation.outvars))
    return {i for i, var in enumerate(targets) if id(var) in live}


class _Program:
    def __init__(
        self, function: Step, inputs: Flat, captures: Sequence[Tensor] = (), jaxpr: Any = None
    ) -> None:
        """`inputs` are the specs of all that `function` takes. `jaxpr` is that of a step."""
        self._function, self._inputs, self.captures = function, inputs, list(captures)
        self.jaxpr, self._moving = jaxpr, set(range(len(floats(inputs))))

    def __call__(self, *inputs: Iterable[Tensor]) -> Flat:
        return self._function(list(itertools.chain(*inputs)))

    def _after(self, derivatives: int) -> "_Program":
        """Give the function as JAX leaves it then: the first one uses up each `custom_vjp` rule."""
        if not derivatives:
            return self
        return _Program(lambda x: _linearize(self._after(derivatives - 1), x)[0], self._inputs)

    def only_by(self, inputs: set[int], carried: int) -> "_Program":
        """Differentiate by these floats alone, and by the first `carried` ones that they reach."""
        program = _Program(self._function, self._inputs)
        jaxpr = jax.make_jaxpr(self._function)(self._inputs).jaxpr
        sources, targets = (
            [x for x in xs if is_float(x.aval)] for xs in (jaxpr.invars, jaxpr.outvars)
        )
        program._moving = set()
        while not inputs <= program._moving:
            program._moving |= inputs
            inputs = _reached(jaxpr, [sources[i] for i in program._moving], targets[:carried])
        return program

    def restricted_to(self, outputs: set[int]) -> tuple["_Program", set[int]]:
        function = self._after(_earlier_derivatives.get())
        program = _Program(lambda inputs: stopped(function(inputs), outputs), self._inputs)
        program._moving = self._moving
        jaxpr = program._derivative.jaxpr
        gradients = jaxpr.outvars[len(program._outputs) :]
        return program, _reached(jaxpr, jaxpr.invars[len(self._inputs) :], gradients)

    @functools.cached_property
    def _outputs(self) -> list[Any]:
        return floats(jax.make_jaxpr(self._function)(self._inputs).out_avals)

    @functools.cached_property
    def _derivative(self) -> Any:
        def both(inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
            outputs, backward = _linearize(self, inputs, self._moving)
            found = dict(zip(sorted(self._moving), backward(upstream), strict=True))
            pairs = enumerate(floats(inputs))
            return floats(outputs), [found[i] if i in found else _zeros(x) for i, x in pairs]

        try:
            return jax.make_jaxpr(both)(self._inputs, self._outputs)
        except ValueError as error:
            if "lax.while_loop" in str(error):
                raise ValueError(_NO_TRANSPOSE) from error
            raise

    @property
    def pull_back(self) -> "_Program":
        function, count = self._after(_earlier_derivatives.get()), len(self._inputs)
        specs = self._inputs + self._outputs
        return _Program(lambda x: function.gradients(x[:count], [], x[count:]), specs)

    def push_forward(self, inputs: set[int]) -> tuple["_Program", set[int]]:
        def function(values: Flat) -> Flat:
            remaining, primals, tangents = iter(values), list[Tensor](), list[Tensor]()
            for x in remaining:
                primals.append(x)
                tangents += [next(remaining)] if is_float(x) else []
            # Not `jax.jvp`, which refuses a body that uses `keras.ops.custom_gradient`.
            outputs, backward = _linearize(self, primals, inputs)
            found = _transpose(backward, self._outputs, [tangents[i] for i in sorted(inputs)])
            return with_tangents(outputs, found)

        specs = with_tangents(self._inputs, floats(self._inputs))
        traced = jax.make_jaxpr(function)(specs)
        jaxpr, run = traced.jaxpr, jaxpr_as_fun(traced)
        tangents = [
            [x for x in xs if is_float(x.aval)][1::2] for xs in (jaxpr.invars, jaxpr.outvars)
        ]
        return _Program(lambda values: run(*values), specs), _reached(jaxpr, *tangents)

    def gradients(self, inputs: Flat, outputs: Flat, upstream: Flat) -> Flat:
        jaxpr = self._derivative.jaxpr
        # The equations that make an output give way to its known value.
        made = {e.outvars[0] for e in jaxpr.eqns if len(e.outvars) == 1 and not e.effects}
        pairs = zip(jaxpr.outvars, floats(outputs), strict=False)
        known = {var: y for var, y in pairs if isinstance(var, Var) and var in made}
        jaxpr = jaxpr.replace(
            constvars=[*jaxpr.constvars, *known],
            eqns=[e for e in jaxpr.eqns if known.keys().isdisjoint(e.outvars)],
        )
        consts = [*self._derivative.consts, *known.values()]
        return jax.core.eval_jaxpr(jaxpr, consts, *inputs, *upstream)[len(upstream) :]


@jax.custom_jvp
def _is_differentiated(tensors: Flat) -> Tensor:
    """A traced function cannot know that yet. But a derivative replaces this by its rule."""
    return jnp.asarray(False)


_is_differentiated.defjvp(lambda *_: (true := jnp.asarray(True), zero_from_primal(true)))


def _with_gradient(
    forward: Callable, backward: Callable, inputs: Flat, reports_use: bool, earlier: int
) -> tuple[Flat, Any]:
    run = jax.custom_jvp(lambda inputs: _mapped_in_front(forward(inputs)))

    def rule(primals: tuple[Flat], tangents: tuple[Flat]) -> tuple[tuple, tuple]:
        (inputs,), (given,) = primals, tangents
        outputs, saved = _with_gradient(forward, backward, inputs, reports_use, earlier + 1)
        by_float = [t for x, t in zip(inputs, given, strict=True) if is_float(x)]
        moving = {i: t for i, t in enumerate(by_float) if not isinstance(t, SymbolicZero)}
        specs = tuple(specs_of(floats(outputs)))
        primals_of_tangents = floats(outputs), [floats(inputs)[i] for i in moving]
        residuals, tree = jax.tree.flatten((inputs, saved, primals_of_tangents))

        def gradients(residuals: Flat, upstream: Flat) -> Flat:
            used = [{i for i, y in enumerate(upstream) if y is not None}] if reports_use else []
            upstream = [_zeros(x) if y is None else y for y, x in zip(upstream, specs, strict=True)]
            # Under `jax.checkpoint`, a constant comes back as a Python number.
            residuals = [x if hasattr(x, "dtype") else jnp.asarray(x) for x in residuals]
            with _earlier_derivatives.holding(earlier), _moving.holding(set(moving)):
                found = backward(*jax.tree.unflatten(tree, residuals)[:2], upstream, *used)
            return [found[i] for i in moving]

        options = {"backward": gradients, "count": len(residuals), "specs": specs}
        found = iter(_tangents.bind(*residuals, *moving.values(), **options))
        zero = functools.partial(zero_from_primal, symbolic_zeros=True)
        by_output = [next(found) if is_float(y) else zero(y) for y in outputs]
        return (outputs, saved), (by_output, zero(saved))

    run.defjvp(rule, symbolic_zeros=True)
    return _kept_whole(run, inputs) if earlier else run(inputs)


def _mapped_in_front(outputs: Any) -> Any:
    """Have `vmap` put its axis first. A `custom_jvp` takes for granted that its rule does alike."""
    return outputs if current_target().is_export else _kept_whole(lambda x: x[0], [outputs])


def _kept_whole(function: Callable, inputs: Flat) -> Any:
    """Call `function` as one op. `lax.scan` would inline it, and drop the next rule."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    inputs = jax.tree.leaves(inputs)
    if traced.effects or holds(traced.jaxpr, check_p.name):  # Those must stay in sight.
        outputs = jaxpr_as_fun(traced)(*inputs)
    else:
        outputs = _whole.bind(*inputs, run=jaxpr_as_fun(traced), specs=tuple(traced.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


# Takes `count` residuals and then the inputs' tangents. Gives the outputs' tangents, of `specs`.
_tangents = Primitive("kerasutils_tangents")
_tangents.multiple_results = True
_tangents.def_abstract_eval(lambda *_, specs, **__: list(specs))


_whole = Primitive("kerasutils_whole")
_whole.multiple_results = True
_whole.def_abstract_eval(lambda *_, specs, **__: list(specs))


@_whole.def_impl
def _run_whole(*inputs: Tensor, run: Callable, specs: tuple) -> Flat:
    return run(*inputs)


def _batched_whole(axis: Any, inputs: Flat, axes: list, *, run: Callable, specs: tuple) -> tuple:
    """Map only the outputs that `run` would, as a `custom_jvp` around it has already assumed."""
    own: list[int | None] = []
    look = jax.custom_batching.custom_vmap(lambda *_: ())

    @look.def_vmap
    def note(_: int, are_mapped: list[bool], *values: Tensor) -> tuple:
        own.extend(0 if is_mapped else None for is_mapped in are_mapped[: len(specs)])
        return (), ()

    mapped = functools.partial(jax.vmap, in_axes=tuple(axes), axis_name=axis.name)
    jax.eval_shape(mapped(lambda *values: look(*run(*values), *values)), *inputs)
    return _kept_whole(lambda values: mapped(run, out_axes=own)(*values), list(inputs)), own


@_tangents.def_impl
def _evaluate(*operands: Tensor, backward: Callable, count: int, specs: tuple) -> Flat:
    def linear(upstream: Flat) -> Flat:
        found = zip(backward(list(operands[:count]), upstream), operands[count:], strict=True)
        return [_zeros(x) if gradient is None else gradient for gradient, x in found]

    return _transpose(linear, specs, operands[count:])


def _transposed(
    upstream: Flat, *operands: Tensor, backward: Callable, count: int, **_: Any
) -> Flat:
    upstream = [None if isinstance(y, ad.Zero) else y for y in upstream]
    return [*[None] * count, *backward(list(operands[:count]), upstream)]


def _differentiated(
    evaluate: Callable, primals: Flat, tangents: Flat, **options: Any
) -> tuple[Flat, Flat]:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]

    def on_moving(*values: Tensor) -> Flat:
        given = dict(zip(moving, values, strict=True))
        return evaluate(*(given.get(i, x) for i, x in enumerate(primals)), **options)

    ys, found = jax.jvp(on_moving, [primals[i] for i in moving], [tangents[i] for i in moving])
    pairs = zip(ys, found, strict=True)
    return ys, [t if is_float(y) else ad.Zero(jax.typeof(t)) for y, t in pairs]


def _batched(
    axis: Any, operands: Flat, axes: list, *, backward: Callable, count: int, specs: tuple
) -> tuple:
    pairs = list(zip(operands, axes, strict=True))
    found = _tangents.bind(
        *operands[:count],
        *(batching.bdim_at_front(x, own, axis.size) for x, own in pairs[count:]),
        # By the time of the gradient, a `pmean` in the body would find the axis gone.
        backward=jax.vmap(backward, (list(axes[:count]), 0), 0, axis.name, axis.size),
        count=count,
        specs=tuple(jax.core.ShapedArray((axis.size, *x.shape), x.dtype) for x in specs),
    )
    # The last residuals are the primals of the outputs and of the inputs. A `custom_jvp` must map
    # a tangent just as it does its primal, so where all the copies are equal, it gets the first.
    of_inputs = axes[(start := 2 * count - len(axes)) : count]
    are_alike = all(
        a is not None or b is None for a, b in zip(of_inputs, axes[count:], strict=True)
    )
    own = [None if x is None and are_alike else 0 for x in axes[start - len(specs) : start]]
    return [y[:1].sum(0) if x is None else y for y, x in zip(found, own, strict=True)], own


def _if_mapped(op: Any, rule: Callable, axis: Any, inputs: Flat, axes: list, **options: Any) -> Any:
    if all(own is None for own in axes):
        return (outputs := op.bind(*inputs, **options)), [None] * len(outputs)
    return rule(axis, inputs, axes, **options)


ad.primitive_transposes[_tangents] = _transposed
for _primitive, _run, _batch in (
    (_tangents, _evaluate, _batched),
    (_whole, _run_whole, _batched_whole),
):
    batching.fancy_primitive_batchers[_primitive] = functools.partial(
        _if_mapped, _primitive, _batch
    )
    mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
    ad.primitive_jvps[_primitive] = functools.partial(_differentiated, _run)


class Loops(loops.Loops):
    def is_tracing(self) -> bool:
        # While JAX traces, even an op on a constant gives a tracer.
        return self.records_gradients() and isinstance(jax.lax.neg(1.0), jax.core.Tracer)

    def has_loops(self) -> bool:
        return True

    def abstract_eval(self, function: Callable[[Flat], Any], examples: Flat) -> Any:
        # A new function each time, since JAX caches traces, and this one is for its Python.
        return jax.eval_shape(lambda arguments: function(arguments), specs_of(examples))

    def repeat(self, step: Step, carry: Flat, max_steps: Size | None = None) -> Flat:
        return jax.lax.while_loop(lambda values: values[0], step, _strongly_typed(carry))

    def scan(self, step: Step, carry: Flat, xs: Flat, length: Size, ys: list[Description]) -> Flat:
        if not current_target().is_onnx and backend.ops.min_size(length, 1) != 1:
            # JAX will not index an axis that may be empty, so each gets a row that no step uses.
            xs = [jax.lax.concatenate([x, zero_slice(x)[None]], 0) for x in xs]
            results = self._scan_by_index(step, carry, xs, length, length + 1)
            return results[: len(carry)] + [stack[:length] for stack in results[len(carry) :]]

        def split_step(carried: Flat, slices: Flat) -> tuple[Flat, Flat]:
            results = _strongly_typed(step(carried + slices[: len(xs)]))
            return results[: len(carry)], results[len(carry) :]

        # `lax.scan` takes a symbolic length only from an input.
        last, stacks = jax.lax.scan(
            split_step, _strongly_typed(carry), xs or [jax.lax.iota("int32", length)]
        )
        return last + stacks

    def dry_run(self, step: Step, arguments: Flat) -> Flat:
        return list(map(_zeros, self.abstract_eval(step, arguments)))

    def records_gradients(self) -> bool:
        return get_opaque_trace_state() != _UNTRACED

    def stage(
        self, step: Step, examples: Flat, length: Size | None = None, checkpoints: int | None = None
    ) -> loops.Program | None:
        if current_target().is_export:
            return None
        count, specs = len(examples), specs_of(examples)
        traced = jax.make_jaxpr(lambda arguments: _strongly_typed(step(arguments)))(specs)
        jaxpr = traced.jaxpr  # The program must not hold the captures, which are tracers.
        return _Program(
            lambda values: jax.core.eval_jaxpr(jaxpr, values[count:], *values[:count]),
            specs + specs_of(traced.consts),
            traced.consts,
            jaxpr,
        )

    def scans_natively(self, program: Any, length: Size) -> bool:
        # `lax.scan` drops the rule of a loop in its body, which a second derivative then misses.
        return type(length) is int and not holds(program.jaxpr, "while")

    def for_gradient(self, program: Any, carried: int) -> loops.Program:
        return program.only_by(_moving.get(), carried)

    def new_store(self, like: Tensor, slots: Size) -> Tensor:
        # Under `shard_map`, this varies over the devices as `like` does.
        return jax.lax.full_like(like, 0, shape=(slots, *like.shape))

    def with_gradient(
        self, forward: Callable, backward: Callable, inputs: Flat, reports_use: bool = False
    ) -> Flat:
        # A `custom_jvp` fails on a NumPy array that `vmap` has wrapped. A copy is JAX's own.
        copies = (jnp.array(x, copy=isinstance(x, jax.core.Tracer)) for x in inputs)
        inputs = _strongly_typed(list(copies))
        return _with_gradient(forward, backward, inputs, reports_use, earlier=0)[0]

    vjp, is_differentiated = staticmethod(_vjp), staticmethod(_is_differentiated)
