"""The one run-time conditional that all the public ones are made of.

Each branch is traced once. Its masks, variable writes and losses leave through the framework's
conditional as extra outputs, and take effect outside it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.keras_internals import (
    current_scope,
    get_mask,
    in_shape_inference,
    no_autocast,
    set_mask,
)
from kerasutils.backends.types import Conditional, Outcome, Tensor
from kerasutils.utils._arguments import path_text, summarize
from kerasutils.utils._branch_losses import report_loss, total_loss
from kerasutils.utils._branch_scope import BranchScope, exact_value, initialize_deferred_variables


class Branch(NamedTuple):
    label: str  # What an error calls it.
    run: Callable[[], Any]


def run_time_cond(pred: Tensor, true: Branch, false: Branch, name: str | None) -> Any:
    """Run the branch that `pred`, a rank-0 bool backend tensor, picks."""
    inferring_shapes = in_shape_inference()
    if not (inferring_shapes or backend.is_traced(pred)):
        return true.run() if pred else false.run()

    written: dict[int, keras.Variable] = {}
    layouts: list[Any] = []

    def trace(branch: Branch) -> Outcome:
        with BranchScope() as scope:
            result = branch.run()
            if keras.tree.is_nested(result):  # Outputs and masks are paired by position.
                layouts.append(keras.tree.map_structure(lambda _: 0, result))
                result = _in_order_of(layouts[0], result)
            leaves = keras.tree.flatten(result)
            outputs = [None if x is None else backend.branch_output(x) for x in leaves]
        extras: dict[Hashable, Tensor] = {
            ("mask", position): ops.cast(mask, "bool")
            for position, mask in enumerate(map(get_mask, leaves))
            if mask is not None
        }
        if not inferring_shapes:  # Whose writes are thrown away.
            written.update(scope.written)
            extras.update({("write", key): scope.state_mapping[key] for key in scope.written})
        if scope.losses:
            extras["loss", 0] = total_loss(scope)
        return Outcome(keras.tree.pack_sequence_as(result, outputs), extras)

    def fill(key: tuple[str, int], outcome: Outcome, other: Outcome) -> Tensor:
        kind, which = key
        if kind == "write":
            return exact_value(written[which])
        if kind == "loss":
            return ops.zeros((), keras.config.floatx())
        output, other_output = (keras.tree.flatten(o.result)[which] for o in (outcome, other))
        return _all_true_mask(output, other_output, other.extras[key])

    def check(true_result: Any, false_result: Any) -> None:
        check_same_outputs({true.label: true_result, false.label: false_result}, _are_alike)

    result, extras = backend.cond(
        Conditional(pred, lambda: trace(true), lambda: trace(false), fill, check, name)
    )
    if current_scope() is None or not inferring_shapes:
        initialize_deferred_variables()
    _apply_extras(extras, keras.tree.flatten(result), written)
    return result


def _in_order_of(layout: Any, result: Any) -> Any:
    """Lay `result` out as `layout`, if they differ only in the key order of an `OrderedDict`."""
    order, leaves = list(_by_path(layout)), _by_path(result)
    if order == list(leaves) or set(order) != set(leaves):
        return result
    return keras.tree.pack_sequence_as(layout, [leaves[path] for path in order])


def _by_path(structure: Any) -> dict[tuple, Any]:
    return {tuple(path): leaf for path, leaf in keras.tree.flatten_with_path(structure)}


def _apply_extras(
    extras: dict[Any, Tensor], outputs: list[Tensor], written: dict[int, keras.Variable]
) -> None:
    for (kind, which), value in extras.items():
        if kind == "write":
            variable = written[which]
            if current_scope() is None:  # Otherwise this is not yet the real write.
                value = backend.agree_across_replicas(variable, exact_value(variable), value)
            with no_autocast():
                variable.assign(value)
        elif kind == "mask":
            set_mask(outputs[which], value)
        else:
            report_loss(value)


def _all_true_mask(output: Tensor, other_output: Tensor, other_mask: Tensor) -> Tensor:
    """Make a mask that covers `output` as `other_mask` covers `other_output`."""
    output = ops.convert_to_tensor(output)
    own_sizes = ops.shape(output)
    sizes = list(other_mask.shape)
    for axis, (own, other) in enumerate(zip(own_sizes, other_output.shape, strict=False)):
        if axis < len(sizes) and (sizes[axis] is None or other is None or sizes[axis] == other):
            sizes[axis] = own
    return ops.ones(sizes, "bool")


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
    shape = tuple(int(size) if ops.is_tensor(size) else size for size in x.shape)  # `jit.trace`
    return f"{keras.backend.standardize_dtype(x.dtype)} of shape {shape}"
