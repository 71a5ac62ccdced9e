"""What the layers that own other layers have in common: building, saving and calling them."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import keras
from keras import ops

from kerasutils._compat.frames import user_place
from kerasutils._compat.keras_internals import (
    LayerWithLosses,
    call_context_restored,
    get_mask,
    no_nodes_left,
    set_mask,
)
from kerasutils._compat.upstream import ignoring_warnings
from kerasutils._control.cond import check_same_outputs, read_predicate, with_gradients
from kerasutils._control.state import may_be_equal
from kerasutils._core.arguments import as_list, summarize
from kerasutils._core.masks import keep_mask
from kerasutils._trace import rematerializing
from kerasutils._trace.listening import creation_sites
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.utils import get_tensor_spec, in_train_phase, is_symbolic_tensor, smart_cond


class Wrapper(LayerWithLosses):
    """A layer that builds, saves and infers shapes through the layers that it owns.

    Subclasses implement `_output_spec`, which calls every owned layer on `KerasTensor`s.
    """

    # The constructor arguments that hold layers, each kept in the attribute of the same name.
    _layer_arguments: ClassVar[tuple[str, ...]]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        creation_sites[self] = user_place()
        self._input_dtypes: tuple[str, ...] = ()
        self._mask_ranks: tuple[int | None, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            # `build` is told only shapes, but a wrapped layer may need integers, or a mask.
            leaves = keras.tree.flatten(args[0] if args else kwargs.get("inputs"))
            masks = keras.tree.flatten(kwargs.get("mask"))
            if len(masks) != len(leaves) or all(mask is None for mask in masks):
                masks = list(map(get_mask, leaves))
            found = [(owner_of(x).describe(x), m) for x, m in zip(leaves, masks, strict=True)]
            self._input_dtypes = tuple(x.dtype for x, _ in found if x is not None)
            self._mask_ranks = tuple(getattr(m, "ndim", None) for x, m in found if x is not None)
        return rematerializing.call_under_checkpoint(
            self, functools.partial(super().__call__, *args, **kwargs)
        )

    def rematerialized_call(self, layer_call: Callable, *args: Any, **kwargs: Any) -> Callable:
        # Keras gives the call back as it is unless the `RematScope` covers this layer.
        kwargs.pop("training", None)
        if super().rematerialized_call(layer_call, *args, **kwargs) is layer_call:
            return layer_call
        return functools.partial(rematerializing.rematerialized, self, layer_call)

    def build(self, input_shape: Any) -> None:
        self._output_spec(self._symbolic_inputs(input_shape))

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return fresh_specs(self._output_spec(self._call_specs(inputs, kwargs.get("mask"))))

    def compute_output_shape(self, input_shape: Any) -> Any:
        outputs = self._output_spec(self._symbolic_inputs(input_shape))
        return keras.tree.map_structure(lambda x: None if x is None else x.shape, outputs)

    def _output_spec(self, inputs: Any) -> Any:
        raise NotImplementedError

    def _call_specs(self, inputs: Any, mask: Any) -> Any:
        return fresh_specs(with_masks(inputs, mask), keep_masks=True)

    def _symbolic_inputs(self, input_shape: Any) -> Any:
        dtypes, mask_ranks = iter(self._input_dtypes), iter(self._mask_ranks)

        def symbolic(shape: Sequence[int | None] | None) -> keras.KerasTensor | None:
            if shape is None:
                return None
            dtype = next(dtypes, self.compute_dtype)
            if self.autocast and keras.backend.is_float_dtype(dtype):
                dtype = self.compute_dtype
            spec = keras.KerasTensor(shape, dtype)
            if (rank := next(mask_ranks, None)) is not None:
                set_mask(spec, keras.KerasTensor(shape[:rank], "bool"))
            return spec

        return keras.tree.map_shape_structure(symbolic, input_shape)

    def _by_phase(self, run: Callable[[bool | None], Any], training: Any) -> Any:
        """Call `run` with a Python `training`, which stock layers need."""
        with call_context_restored():
            if training is None or isinstance(training, bool):
                return run(training)
            return in_train_phase(lambda: run(True), lambda: run(False), training)

    def _to_compute_dtype(self, outputs: Any) -> Any:
        def cast(x: Tensor) -> Tensor:
            dtype = keras.backend.standardize_dtype(x.dtype)
            if dtype == self.compute_dtype or not keras.backend.is_float_dtype(dtype):
                return x
            return keep_mask(ops.cast(x, self.compute_dtype), x)

        return keras.tree.map_structure(lambda x: None if x is None else cast(x), outputs)

    def get_config(self) -> dict[str, Any]:
        layers = {name: getattr(self, name) for name in self._layer_arguments}
        return {**super().get_config(), **keras.saving.serialize_keras_object(layers)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Wrapper":
        layers = {name: config[name] for name in cls._layer_arguments}
        return cls(**{**config, **keras.saving.deserialize_keras_object(layers)})

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        inputs = {"input_dtypes": list(self._input_dtypes), "mask_ranks": list(self._mask_ranks)}
        return config and {**config, **inputs}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._input_dtypes = tuple(config.get("input_dtypes", ()))
        self._mask_ranks = tuple(config.get("mask_ranks", ()))
        super().build_from_config(config)


def check_layer_argument(layer: Any, name: str) -> keras.Layer:
    if not isinstance(layer, keras.Layer):
        raise TypeError(
            f"`{name}` must be a Keras layer or model. Received: {summarize(layer)}. Wrap a "
            "function in `keras.layers.Lambda`, and a list of layers in `keras.Sequential`."
        )
    return layer


def check_layer_list(layers: Any, name: str, may_be_none: bool = False) -> list[keras.Layer | None]:
    return [
        None if layer is None and may_be_none else check_layer_argument(layer, f"{name}[{i}]")
        for i, layer in enumerate(as_list(layers, name, may_be_empty=False))
    ]


def check_single_input(layer: keras.Layer, inputs: Any) -> None:
    if keras.tree.is_nested(inputs):
        raise TypeError(
            f"`{type(layer).__name__}` takes one tensor. Received: a {type(inputs).__name__} of "
            f"{len(keras.tree.flatten(inputs))}. Concatenate them first."
        )


def infer(layer: keras.Layer | None, inputs: Any) -> Any:
    """Build `layer`, or None for the identity, on `KerasTensor`s, and give its outputs."""
    if layer is None:
        return inputs
    # The layer must not inherit a tensor `training`, which stock layers cannot branch on.
    with no_nodes_left(layer), call_context_restored(training=None):
        return layer(inputs)


def infer_all(layers: Sequence[keras.Layer | None], name: str, inputs: Any) -> Any:
    """Build layers that must agree in their outputs, and give those."""
    outputs = infer(layers[0], inputs)
    for i, layer in enumerate(layers[1:], start=1):
        outputs = common_spec({f"`{name}[0]`": outputs, f"`{name}[{i}]`": infer(layer, inputs)})
    return outputs


def common_spec(results: dict[str, Any]) -> Any:
    """Give the `KerasTensor`s that fit two branches' results, keyed by name, or raise."""
    check_same_outputs(results, _are_compatible)

    def merge(a: keras.KerasTensor, b: keras.KerasTensor) -> keras.KerasTensor | None:
        if a is None:
            return None
        shape = [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]
        return keras.KerasTensor(shape, a.dtype, sparse=a.sparse)

    return keras.tree.map_structure(merge, *results.values())


def _are_compatible(a: keras.KerasTensor, b: keras.KerasTensor) -> bool:
    a, b = get_tensor_spec([a, b])
    return a.dtype == b.dtype and may_be_equal(a.shape, b.shape)


def fresh_specs(tensors: Any, keep_masks: bool = False) -> Any:
    """Copy `KerasTensor`s without their history, which belongs to another graph."""

    def copy(x: Any) -> Any:
        description = owner_of(x).describe(x)
        if description is None:
            return x
        spec = keras.KerasTensor(*description)
        if keep_masks:
            set_mask(spec, fresh_specs(get_mask(x)))
        return spec

    return keras.tree.map_structure(copy, tensors)


def call_in_phase(layer: keras.Layer, inputs: Any, training: bool | None) -> Any:
    # An explicit `training=None` would override a layer's own default, such as `RandomFlip`'s True.
    return layer(inputs) if training is None else layer(inputs, training=training)


def on_default_device(structure: Any) -> Any:
    """Move tensors, with their masks, to where Keras's ops would. Python's operators do not."""

    def move(x: Any) -> Any:
        moved = backend.runtime.to_default_device(x)
        if moved is not x:
            set_mask(moved, on_default_device(get_mask(x)))
        return moved

    return keras.tree.map_structure(move, structure)


def with_masks(inputs: Any, mask: Any) -> Any:
    """Attach a `mask=` argument to the inputs, where every wrapped layer looks for it."""
    masks = keras.tree.flatten(mask)
    if all(m is None for m in masks):
        return inputs
    leaves = keras.tree.flatten(inputs)
    if len(masks) != len(leaves):
        raise ValueError(
            f"`mask` must have one entry for each input: there are {len(leaves)} inputs and "
            f"{len(masks)} masks. Write None for an input that has none."
        )
    for position, (x, m) in enumerate(zip(leaves, masks, strict=True)):
        if m is not None and get_mask(x) is not m:
            leaves[position] = ops.copy(x)  # The caller's tensor must not gain a mask.
            set_mask(leaves[position], m)
    return keras.tree.pack_sequence_as(inputs, leaves)


def takes_mask(layer: keras.Layer) -> bool:
    # A model's `call` always has a `mask` argument, so ask the layers inside it.
    if isinstance(layer, keras.Sequential | keras.Function):
        inner = (x for x in layer.layers if not isinstance(x, keras.layers.InputLayer))
        return all(map(takes_mask, inner))
    return layer.supports_masking or _has_mask_argument(layer)


def _has_mask_argument(layer: keras.Layer) -> bool:
    return "mask" in inspect.signature(layer.call).parameters


def call_with_mask(layer: keras.Layer, x: Tensor, mask: Tensor | None, training: Any) -> Any:
    """Attach `mask` to `x` itself and call `layer`. The caller must mask the output."""
    if mask is None:
        return call_in_phase(layer, x, training)
    set_mask(x, mask)
    if layer.supports_masking or not _has_mask_argument(layer):
        return call_in_phase(layer, x, training)
    # Keras warns of a layer that uses a mask but does not pass it on, which is no loss here.
    with ignoring_warnings(f"Layer '{re.escape(layer.name)}' .* with a mask attached"):
        return call_in_phase(layer, x, training)


def passes_mask_on(layer: keras.Layer | None, inputs: Any, mask: Any) -> bool:
    """Whether `layer`, or None for the identity, gives its outputs the very mask of its inputs."""
    if layer is None:
        return True
    if all(m is None for m in keras.tree.flatten(mask)):
        return False
    return layer.supports_masking and layer.compute_mask(inputs, mask) is mask


class LayerBranch(NamedTuple):
    """A branch that knows which layer's weights it uses."""

    layer: keras.Layer | None
    run: Callable[[], Any]


def either(pred: Any, true: LayerBranch, false: LayerBranch) -> Any:
    """Like `smart_cond`, but the weights of the branch that is skipped get a zero gradient."""
    pred = read_predicate(pred, "pred")
    # Optimizers treat no gradient and a zero one differently: Adam goes on moving the weight.
    is_traced = is_symbolic_tensor(pred) and backend.control.is_traced(pred)
    needs_zeros = not is_traced and backend.control.omits_unused_gradients()
    return smart_cond(
        pred,
        lambda: with_gradients(true.run(), _skipped_weights(false, true), needs_zeros),
        lambda: with_gradients(false.run(), _skipped_weights(true, false), needs_zeros),
    )


def _skipped_weights(skipped: LayerBranch, taken: LayerBranch) -> list[keras.Variable]:
    unused, used = (getattr(branch.layer, "trainable_weights", []) for branch in (skipped, taken))
    shared = set(map(id, used))
    return [w for w in unused if id(w) not in shared and keras.backend.is_float_dtype(w.dtype)]
