"""Every use of Keras's private API. tests/compat/test_private_apis.py fails if one moves."""

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import keras

from kerasutils._compat.frames import frames, running_layers
from kerasutils._compat.patching import swapped_on
from kerasutils._compat.upstream import private_name, private_names_of

_TRIED = ">=3.12,<3.17"


def _private(name: str) -> Any:
    return private_name(f"keras.src.{name}", _TRIED)


# The active scopes have no public accessor.
_global_state = _private("backend.common:global_state")
_get_global = _private("backend.common.global_state:get_global_attribute")
_set_global = _private("backend.common.global_state:set_global_attribute")
current_scope = _private("backend.common.stateless_scope:get_stateless_scope")
_CallContext = _private("layers.layer:CallContext")

# Nor has the mask of a tensor: JAX arrays take no attributes, so Keras keeps a side table.
get_mask = _private("backend.common.masking:get_keras_mask")
set_mask = _private("backend.common.masking:set_keras_mask")

# Gives a layer and all the layers inside it. Only models list theirs in public.
flatten_layers = _private("layers.layer:Layer._flatten_layers")

# The one step of `Layer.__call__` that builds. `build` itself is wrapped anew for each layer.
BUILD = "_maybe_build"

# The module that `keras.random` and Keras's own layers both draw through.
backend_random = _private("backend:random")

_compute_output_spec = _private("backend:compute_output_spec")
_data_adapter_utils = _private("trainers.data_adapters:data_adapter_utils")


def backend_ops(name: str) -> Any:
    """Give the module, such as "nn", through which `keras.ops` and stock layers reach a backend."""
    with private_names_of("keras", _TRIED):
        from keras.src import backend

        return getattr(getattr(backend, "ops", backend), name)  # Before 3.16 they lie at the top.


def in_shape_inference() -> bool:
    # Keras's own accessor takes ten times as long, and every eager conditional on torch asks.
    # The tracker is looked up each time, since `clear_session` replaces it.
    return _global_state.GLOBAL_STATE_TRACKER.__dict__.get("symbolic_scope") is not None


@contextlib.contextmanager
def _global_swapped(name: str, value: Any) -> Iterator[None]:
    old = _get_global(name)
    _set_global(name, value)
    try:
        yield
    finally:
        _set_global(name, old)


def no_scope() -> contextlib.AbstractContextManager:
    """Step out of every `StatelessScope`, so that reads and writes reach the real variables."""
    return _global_swapped("stateless_scope", None)


def no_autocast() -> contextlib.AbstractContextManager:
    """Let variables keep their own dtype. Under mixed precision, Keras 3.12 rounds each write."""
    return _global_swapped("autocast_scope", None)


@contextlib.contextmanager
def call_context_restored(**values: Any) -> Iterator[None]:
    """Set some of the arguments that layers inherit, such as `training`, and restore them all.

    Keras keeps an explicit `training=` for the rest of the outermost call, so without this it
    would reach every later layer too.
    """
    context = _get_global("current_call_ctx")
    inherited = {} if context is None else vars(context)
    saved = dict(inherited)
    inherited.update(values)
    try:
        yield
    finally:
        inherited.clear()
        inherited.update(saved)


def scopes_now() -> Callable[[], contextlib.AbstractContextManager]:
    """Give a way to run code later as if it ran here, inside the same layers' calls and scopes."""
    names = ("stateless_scope", "autocast_scope", "torch_device")
    scopes, call = {name: _get_global(name) for name in names}, copy.copy(outermost_call())

    def resumed() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for name, value in {**scopes, "current_call_ctx": copy.copy(call)}.items():
            stack.enter_context(_global_swapped(name, value))
        return stack

    return resumed


def outermost_call() -> object:
    """Give an object that stands for the outermost call of a layer that is running, or None."""
    return _get_global("current_call_ctx")


_cleared_in: weakref.WeakKeyDictionary[keras.Layer, weakref.ref] = weakref.WeakKeyDictionary()


class LayerWithLosses(keras.Layer):
    """A layer that keeps the losses of all its calls in one `stateless_call`.

    Before Keras 3.16, each layer that the model calls there counts as the outermost, and so clears
    the losses of its own earlier calls.
    """

    def _clear_losses(self) -> None:
        if (scope := current_scope()) is not None:
            last, _cleared_in[self] = _cleared_in.get(self), weakref.ref(scope)
            entry = getattr(outermost_call(), "entry_layer", None)
            if last and last() is scope and any(x is entry for x in running_layers()[1:]):
                return
        super()._clear_losses()


def knows_loss(layer: keras.Layer, loss: Any) -> bool:
    """Whether `layer` would count `loss` among its own in a `StatelessScope`."""
    return id(loss) in layer._loss_ids


def forget_loss(layer: keras.Layer, loss: Any) -> None:
    layer._loss_ids.discard(id(loss))


@contextlib.contextmanager
def no_nodes_left(layer: keras.Layer) -> Iterator[None]:
    """Forget the symbolic calls of `layer`, which a saved model would count among its own."""
    count = len(layer._inbound_nodes)
    try:
        yield
    finally:
        del layer._inbound_nodes[count:]


def no_remat_inside(layer: keras.Layer) -> contextlib.AbstractContextManager:
    """Have the layers inside `layer` forget the `RematScope` that they were made in."""
    return swapped_on([x for x in flatten_layers(layer)[1:] if x._remat_mode], "_remat_mode", None)


@contextlib.contextmanager
def global_state_restored() -> Iterator[None]:
    """Start with no global seed generator, and put it, the dtype policy and layer names back."""
    with (
        _global_swapped("global_seed_generator", None),
        _global_swapped("dtype_policy", _get_global("dtype_policy")),
        _global_swapped("object_name_uids", copy.copy(_get_global("object_name_uids"))),
    ):
        yield


def stored_value(variable: keras.Variable) -> Any:
    """Return what `variable` holds, or None if it is not initialised yet.

    The public `value` is autocast, which would round a float32 weight under mixed precision.
    """
    return variable._value


def is_keras_op(function: Any) -> bool:
    """Whether `function` is one of `keras.ops`. Only its private module tells."""
    return (getattr(function, "__module__", None) or "").startswith("keras.src.ops.")


def is_seed_state(variable: keras.Variable) -> bool:
    """Whether a `SeedGenerator` owns `variable`. Only its name tells."""
    return variable.name == "seed_generator_state"


@functools.cache
def _base_attributes() -> set[str]:
    with global_state_restored(), no_scope():
        return {*vars(keras.Model()), "_build_shapes_dict", "_layers", "_functional"}


def own_attributes(layer: keras.Layer, with_private: bool = False) -> dict[str, Any]:
    """Give the attributes of `layer`, without those that Keras keeps up to date as it runs."""
    stock = next(kind for kind in type(layer).__mro__ if kind.__module__.startswith("keras."))
    is_private_own = with_private or stock in (keras.Layer, keras.Model)
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in _base_attributes() and (is_private_own or not name.startswith("_"))
        if not name.startswith("_self_")  # TensorFlow's tracking.
    }


class InferenceRun(NamedTuple):
    """One run of a layer in Keras's shape inference on torch, with a number for each None."""

    inference: Callable  # The same object in each run of one inference.
    number: int
    again: Callable[[int], Any]  # Runs the layer with another number.
    place: tuple  # Where in the layer's code we are, which is the same in each run.


def _run_again(symbolic_call: Callable, *arguments: Any) -> Any:
    return symbolic_call(*arguments)


@functools.cache
def _symbolic_call_code() -> CodeType:
    """Find the function inside `compute_output_spec` that makes one run."""
    with private_names_of("keras", _TRIED):
        for code in inspect.unwrap(_compute_output_spec).__code__.co_consts:
            if getattr(code, "co_varnames", ())[:4] == ("fn", "args", "kwargs", "fill_value"):
                return code
        raise AttributeError("`compute_output_spec` has no `symbolic_call`")


def inference_run() -> InferenceRun | None:
    """Give the outermost run that has an unknown size.

    Keras passes the layer plain numbers, and keeps their meaning in local variables. Without that,
    `dim_size(x, 1) > 4` would build only one branch, and the model would lack the other's weights.
    """
    frame: Any
    found = None
    place: list[tuple] = []
    for frame in frames(skip=1) if in_shape_inference() else ():
        if frame.f_code is _symbolic_call_code():
            names = frame.f_locals
            call = frame.f_back.f_locals["symbolic_call"]
            inputs = keras.tree.flatten((names["args"], names["kwargs"]))
            if any(isinstance(x, keras.KerasTensor) and None in x.shape for x in inputs):
                again = functools.partial(
                    _run_again, call, names["fn"], names["args"], names["kwargs"]
                )
                found = InferenceRun(call, names["fill_value"], again, tuple(place))
            if frame.f_back.f_code is _run_again.__code__:
                break
        place.append((frame.f_code, frame.f_lasti))
    return found


def forget_global_seed_generator() -> None:
    """Have the next unseeded draw make a new generator. Keras 3.12's `set_random_seed` does not."""
    _set_global("global_seed_generator", None)


def as_inner_calls() -> contextlib.AbstractContextManager:
    """Have no call count as the outermost, which would clear the losses of the model's last one."""
    return _global_swapped("current_call_ctx", _CallContext(entry_layer=None))


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Give the weights of `layer` without its sublayers', which every public list includes."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Give the layers that `layer` owns directly. Only models list theirs in public."""
    return list(layer._layers)


def keep_logits(new: Any, old: Any) -> Any:
    """Pass on the logits that a softmax leaves on its output, and that a cross-entropy prefers."""
    if hasattr(old, "_keras_logits"):
        new._keras_logits = old._keras_logits
    return new


def global_seed_variables() -> list[keras.Variable]:
    """Give the state of the generator that unseeded draws use, if one has been made."""
    generator = _get_global("global_seed_generator")
    return [] if generator is None else [generator.state]


def unstacked_batches_type() -> type | None:
    """Give the list type that marks batches as not stacked for `steps_per_execution` on JAX.

    Before Keras 3.16 there is none, since no batches are stacked.
    """
    return getattr(_data_adapter_utils, "PartialBatchList", None)


_ARITHMETIC = (
    *("Absolute", "Add", "FloorDivide", "GetItem", "Maximum", "Minimum", "Mod", "Multiply"),
    *("Negative", "Power", "Square", "Stack", "Subtract"),
)


class Step(NamedTuple):
    operation: keras.Operation
    kind: str | None  # The name of its class, if that is a cast or one of `_ARITHMETIC`.
    arguments: tuple[Any, ...]


@functools.cache
def _kinds() -> dict[type, str]:
    # The functions of `keras.ops` are public, but the classes that they record are not.
    with private_names_of("keras", _TRIED):
        from keras.src.ops import core, numpy

        kinds = {getattr(numpy, name): name for name in _ARITHMETIC}
        return kinds | {numpy.Abs: "Absolute", core.Cast: "Cast"}


def step_of(x: keras.KerasTensor) -> Step | None:
    """Give the call that made `x`, if there was one. Nothing public reads a functional graph."""
    if (history := getattr(x, "_keras_history", None)) is None:
        return None
    with private_names_of("keras", _TRIED):
        operation = history.operation
        arguments = operation._inbound_nodes[history.node_index].arguments
        return Step(operation, _kinds().get(type(operation)), arguments.args)


def has_own_mask(x: Any) -> bool:
    """Whether a tensor that takes attributes has a mask. `get_mask` costs as much as a small op."""
    return getattr(x, "_keras_mask", None) is not None


def without_cudnn(layer: keras.Layer) -> contextlib.AbstractContextManager:
    """Have the recurrent layers inside `layer` use their plain kernels, which compute the same."""
    users = [x for x in flatten_layers(layer) if getattr(x, "use_cudnn", False)]
    return swapped_on(users, "use_cudnn", False)


def is_trial_step() -> bool:
    """Whether an RNN is calling its cell only for the shapes of its outputs, before any step.

    It does so on real values, so only the functions on the stack tell such a call from a step.
    """
    for frame in frames():
        name = frame.f_code.co_name
        if name in ("_step", "call"):
            break
        if name == "_maybe_config_dropout_masks":
            return True
        if name == "rnn":
            return not frame.f_locals.get("unroll", True)
    return False
