"""`lax.cond` for branches whose outputs are not known until both have been traced."""

import contextlib
from collections.abc import Callable, Hashable

import jax
import keras
from jax.extend.core import jaxpr_as_fun

from kerasutils.backends.types import Conditional, Outcome, Tensor


class _TracedBranch:
    """A branch run once, into a jaxpr that can be replayed without running its Python again."""

    def __init__(self, branch: Callable[[], Outcome]) -> None:
        def flat_branch() -> list[Tensor]:
            outcome = branch()
            leaves = keras.tree.flatten(outcome.result)
            # Only the layout is kept: a tracer must not outlive its trace.
            self._skeleton = keras.tree.map_structure(lambda x: x is not None, outcome.result)
            self.keys = list(outcome.extras)
            return [*(x for x in leaves if x is not None), *outcome.extras.values()]

        jaxpr, specs = jax.make_jaxpr(flat_branch, return_shape=True)()
        self._replay = jaxpr_as_fun(jaxpr)
        self.specs = self.unflatten(specs, self.keys)

    def replay(self) -> Outcome:
        return self.unflatten(self._replay(), self.keys)

    def unflatten(self, flat: list[Tensor], keys: list[Hashable]) -> Outcome:
        values = iter(flat)
        leaves = [next(values) if kept else None for kept in keras.tree.flatten(self._skeleton)]
        result = keras.tree.pack_sequence_as(self._skeleton, leaves)
        return Outcome(result, dict(zip(keys, values, strict=True)))


def cond(conditional: Conditional) -> Outcome:
    true, false = _TracedBranch(conditional.true_fn), _TracedBranch(conditional.false_fn)
    conditional.check(true.specs.result, false.specs.result)
    keys = list(dict.fromkeys(true.keys + false.keys))

    def complete(branch: _TracedBranch, other: _TracedBranch) -> list[Tensor]:
        outcome = branch.replay()
        extras = [
            outcome.extras[key]
            if key in outcome.extras
            else conditional.fill(key, outcome, other.specs)
            for key in keys
        ]
        return [*(x for x in keras.tree.flatten(outcome.result) if x is not None), *extras]

    with jax.named_scope(conditional.name) if conditional.name else contextlib.nullcontext():
        flat = jax.lax.cond(
            conditional.pred, lambda: complete(true, false), lambda: complete(false, true)
        )
    return true.unflatten(flat, keys)
