"""The one run-time conditional that all the public ones are made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.unused import with_every_gradient
from kerasutils._core.arguments import path_text, summarize
from kerasutils._core.structures import Layout
from kerasutils._trace import recording
from kerasutils._trace.checks import Failure
from kerasutils._trace.effect import Region
from kerasutils._trace.listening import UNHEARD, Visit
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.types import Conditional, Outcome, Tensor


@dataclasses.dataclass
class Branch:
    label: str  # What errors and listeners call it.
    function: Callable[[], Any]
    visit: Visit = UNHEARD  # Left out for a branch that is ours, and not the user's.
    choice: Any = None  # What listeners hear was chosen, when it runs on real values.

    def run(self, is_traced: bool = False) -> Any:
        if not is_traced:
            self.visit.chose(self.choice)
        with self.visit.part(self.label, is_traced):
            return self.function()


def run_time_cond(pred: Tensor, true: Branch, false: Branch, name: str | None) -> Any:
    """Run the branch that `pred`, a rank-0 bool backend tensor, picks."""
    if (framework := backend_for(pred)) is not backend:
        a, b = (functools.partial(_in_tf_data, branch) for branch in (true, false))
        return framework.control.cond(Conditional(pred, a, b, lambda *_: None, name)).result
    # Shape inference always traces both branches, so that the layers of both are built.
    if not in_shape_inference():
        pred = backend.control.fold(pred)
        if not backend.control.is_traced(pred):
            return with_every_gradient(with_variables_read(true.run() if pred else false.run()))

    layouts: list[Layout] = []

    def in_common_order(branch: Branch) -> Any:
        result = branch.run(is_traced=True)
        layouts.append(Layout(result))
        # The two branches' outputs and masks are paired by position.
        is_in_order = layouts[-1].paths == layouts[0].paths
        return result if is_in_order else layouts[0].rearranged(result)

    def traced(branch: Branch) -> Callable[[], Outcome]:
        return lambda: recording.record(lambda: in_common_order(branch))

    def check(true_result: Any, false_result: Any) -> None:
        results = {true.label or "one path": true_result, false.label or "the other": false_result}
        check_same_outputs(results, _are_alike)

    conditional = Conditional(pred, traced(true), traced(false), check, name)
    result = recording.apply(backend.control.cond(conditional))
    return layouts[0].rearranged(result)


def _in_tf_data(branch: Branch) -> Outcome:
    """Trace a branch in `tf.data`, which cannot reach the variables of another backend."""
    with recording.RecordingScope(region := Region(), holds_writes=True):
        result = branch.run(is_traced=True)
    for effect in region.held:
        if isinstance(effect, Failure):  # Its predicate was known, or it would have been asserted.
            raise ValueError(effect.subject)
        raise ValueError(
            f"{branch.label} {effect}, which `tf.data` cannot do on this backend. Put the "
            "conditional in a layer, and map `kerasutils.for_tf_data(layer)`."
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
        keras.tree.flatten_with_path(a), keras.tree.flatten(Layout(a).rearranged(b)), strict=True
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
