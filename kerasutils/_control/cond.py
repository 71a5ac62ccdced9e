"""The one run-time conditional that all the public ones are made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasutils._control import coverage, effects
from kerasutils._control.scope import RecordingScope
from kerasutils._core.arguments import path_text, summarize
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.keras_internals import in_shape_inference
from kerasutils.backends.types import Conditional, Outcome, Tensor


@dataclasses.dataclass(init=False)  # So that `masks_restored` finds what `function` closes over.
class Branch:
    function: Callable[[], Any]

    def __init__(self, label: str, function: Callable[[], Any], is_users: bool = True) -> None:
        """`label` is what errors call it. One that is not the user's leads to more conditionals."""
        self.label, self.function = label, function
        self._site = coverage.site_here(label) if coverage.watchers and is_users else None

    def run(self, is_traced: bool = False) -> Any:
        coverage.note(self._site, is_traced)
        return self.function()


def run_time_cond(pred: Tensor, true: Branch, false: Branch, name: str | None) -> Any:
    """Run the branch that `pred`, a rank-0 bool backend tensor, picks."""
    if (framework := backend_for(pred)) is not backend:
        a, b = (functools.partial(_without_effects, branch) for branch in (true, false))
        return framework.control.cond(Conditional(pred, a, b, lambda *_: None, name)).result
    # Shape inference always traces both branches, so that the layers of both are built.
    if not in_shape_inference():
        pred = backend.control.fold(pred)
        if not backend.control.is_traced(pred):
            return with_variables_read(true.run() if pred else false.run())

    layouts: list[Any] = []

    def in_common_order(branch: Branch) -> Any:
        result = branch.run(is_traced=True)
        if not keras.tree.is_nested(result):
            return result
        # The two branches' outputs and masks are paired by position.
        layouts.append(keras.tree.map_structure(lambda _: 0, result))
        return _in_order_of(layouts[0], result)

    def traced(branch: Branch) -> Callable[[], Outcome]:
        return lambda: effects.record(lambda: in_common_order(branch))

    def check(true_result: Any, false_result: Any) -> None:
        results = {true.label or "one path": true_result, false.label or "the other": false_result}
        check_same_outputs(results, _are_alike)

    conditional = Conditional(pred, traced(true), traced(false), check, name)
    return effects.apply(backend.control.cond(conditional))


def _without_effects(branch: Branch) -> Outcome:
    """Trace a branch in `tf.data`, which cannot reach the variables of another backend."""
    with RecordingScope(holds_writes=True) as scope:
        result = branch.run(is_traced=True)
    for variable in scope.written.values():
        raise ValueError(
            f"{branch.label} writes to `{variable.path}`, which `tf.data` cannot do on this "
            "backend. Put the conditional in a layer, and map `kerasutils.for_tf_data(layer)`."
        )
    return Outcome(result, {})


# The types that `with_variables_read` has seen to be neither a variable nor a structure.
plain_types: set[type] = set()


def with_variables_read(result: Any) -> Any:
    """Replace each variable with its value now, as a traced branch would on returning it."""
    if type(result) in plain_types:
        return result
    if owner_of(result).is_variable(result):
        return ops.copy(result)
    if not keras.tree.is_nested(result):
        plain_types.add(type(result))
    elif any(owner_of(x).is_variable(x) for x in keras.tree.flatten(result)):
        return keras.tree.map_structure(with_variables_read, result)
    return result


def _in_order_of(layout: Any, result: Any) -> Any:
    """Lay `result` out as `layout`, if they differ only in the key order of an `OrderedDict`."""
    order, leaves = list(_by_path(layout)), _by_path(result)
    if order == list(leaves) or set(order) != set(leaves):
        return result
    return keras.tree.pack_sequence_as(layout, [leaves[path] for path in order])


def _by_path(structure: Any) -> dict[tuple, Any]:
    return {tuple(path): leaf for path, leaf in keras.tree.flatten_with_path(structure)}


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and tuple(a.shape) == tuple(b.shape)


def check_same_outputs(results: dict[str, Any], are_alike: Callable[[Any, Any], bool]) -> None:
    """Raise unless two branches' results, keyed by name, can stand for each other."""
    (a_name, a), (b_name, b) = results.items()
    fix = (
        "Branches that are chosen at run time must agree. Pad, reshape or cast one of them, or "
        "decide with a Python value."
    )
    try:
        keras.tree.assert_same_structure(a, b)
    except (TypeError, ValueError) as error:
        a_text, b_text = (keras.tree.map_structure(summarize, result) for result in (a, b))
        raise ValueError(
            f"The branches differ in structure: {a_name} gives {a_text} and {b_name} gives "
            f"{b_text}. {fix}"
        ) from error
    pairs = zip(
        keras.tree.flatten_with_path(a), keras.tree.flatten(_in_order_of(a, b)), strict=True
    )
    differences = [
        f"output{path_text(path)} is {_shape_and_dtype(x)} from {a_name} and "
        f"{_shape_and_dtype(y)} from {b_name}"
        for (path, x), y in pairs
        if (x is not y if x is None or y is None else not are_alike(x, y))
    ]
    if differences:
        raise ValueError(f"The branches differ: {'; '.join(differences)}. {fix}")


def _shape_and_dtype(x: Any) -> str:
    if x is None:
        return "None"
    # Under `torch.jit.trace`, each size is a tensor.
    shape = tuple(int(size) if ops.is_tensor(size) else size for size in x.shape)
    return f"{keras.backend.standardize_dtype(x.dtype)} of shape {shape}"
