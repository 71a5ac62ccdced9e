"""Failing at run time on torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from keras import ops
from torch import Tensor

from kerasutils._compat.keras_internals import flatten_layers, stored_value
from kerasutils._compat.trainer_internals import (
    StepGuard,
    before_assigning,
    forward_pass_state,
    optimizers_of,
)
from kerasutils.backends import backend
from kerasutils.backends.portable import checks
from kerasutils.backends.torch import internals
from kerasutils.backends.torch.internals import is_exporting
from kerasutils.backends.torch.runtime import is_recording
from kerasutils.backends.trace import Slot, current_target


class Checks(checks.Checks):
    def any(self, pred: Any) -> Tensor:
        if isinstance(pred, Tensor) and pred.ndim and not current_target().is_export:
            return pred.any()  # Keras's own export to ONNX fails on `ops.any` of all axes.
        return super().any(ops.convert_to_tensor(pred) if isinstance(pred, bool) else pred)

    def begin(self) -> None:
        super().begin()
        if (guard := _guard.get()) is not None:
            guard.note_check()

    def known_any(self, pred: Any) -> bool | None:
        if not isinstance(pred, Tensor) or backend.values.is_symbolic(pred):
            return super().known_any(pred)
        return bool(backend.values.to_numpy(pred.any()))  # Only one element leaves the device.

    def raise_if(self, failed: Tensor, message: str, must_run: bool = False) -> Tensor | None:
        if not is_recording():  # Under `vmap` or `torch.compile`, the value is there to be read.
            if not failed.is_meta and internals.unbatched(failed).any():
                raise ValueError(message)
            return None
        if is_exporting() and current_target().has_assertions:
            # On the host: an assertion that fails on a GPU ruins CUDA for the whole process. This
            # op names no device, so moving the program leaves it there.
            passed = torch.ops.aten.scalar_tensor((~failed).to(torch.int32).item())
            internals.assert_true(passed, message)
        return super().raise_if(failed, message)

    def step_guard(self, model: keras.Model, kind: str) -> StepGuard:
        return _StepGuard(model, kind)

    def copier(self) -> Callable:
        @torch.no_grad()
        def copy(values: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            sums = [x.sum(dtype=torch.float32) for x in values if x.is_floating_point()]
            return [x.clone() for x in values], torch.stack(sums) if sums else torch.zeros(0)

        return copy


class _StepGuard(StepGuard):
    """Copies what a step may write before a check raises, and puts it back if anything raises.

    Weights and optimizer state are large, and Keras's own step writes them last. So they are copied
    only if other code runs after the update, when a layer assigns them, or if the first step shows
    a layer writing them in place.
    """

    def __init__(self, model: keras.Model, kind: str) -> None:
        super().__init__(model, kind)
        self._steps = 0
        self._state: dict[Tensor, None] = {}  # What each step copies.
        self._copies: dict[Tensor, tuple[int, Tensor]] = {}  # Each with its count of writes.
        self._bound: dict[tuple[torch.nn.Module, str], Tensor] = {}  # A step may bind them anew.
        self._slots: set[int] = set()  # The ids of the optimizer's variables.

    def execute(self, function: Callable, batches: Any) -> Any:
        def each_after_copying() -> Iterator[Any]:
            for batch in batches:
                self._copy()
                yield batch

        is_one = isinstance(batches, list) and len(batches) == 1
        given = list(each_after_copying()) if is_one else each_after_copying()
        # `torch.compile` would break its graph at each write.
        is_watched = backend.checks.are_in_use and not self.model.jit_compile
        watch = before_assigning(self._save) if is_watched else contextlib.nullcontext()
        try:
            with _guard.holding(self), watch:
                return function(given)
        except Exception:
            with torch.no_grad():
                for x, (_, copy) in self._copies.items():
                    if _differs(x, copy):  # An expanded buffer refuses any write.
                        x.copy_(copy)
            for (module, name), x in self._bound.items():
                setattr(module, name, x)
            raise

    def note_check(self) -> None:
        for x, (count, _) in self._copies.items() if self._steps == 1 else ():
            if internals.write_count(x) != count:
                self._state[x] = None

    def _save(self, variable: keras.Variable) -> None:
        for x in _tensors([variable]) if id(variable) not in self._slots else ():
            self._copies[x] = self._copies.get(x) or self._copy_of(x, x.device)

    def _copy(self) -> None:
        model, doubtful, is_in_use = self.model, [], backend.checks.are_in_use
        # A write through `.data` is not counted, so only the values show it.
        for x, (_, copy) in self._copies.items() if self._steps == 1 else ():
            if not x.requires_grad and _differs(x, copy):
                self._state[x] = None
        if self._steps < 2:  # The first step may build the model.
            tensors = _tensors(forward_pass_state(model))
            modules = {x: None for layer in flatten_layers(model) for x in layer.modules()}
            self._bound = {(x, k): y for x in modules for k, y in x.named_buffers(recurse=False)}
            if self.kind == "train" and not _ends_in_keras_code(model):
                tensors += _tensors(checks.trained_variables(model))
            if self.kind == "train" and is_in_use and not self._steps:
                doubtful = _tensors(model.weights)
            self._state |= dict.fromkeys(tensors)
            optimizers = optimizers_of(model) if self.kind == "train" else []
            self._slots = {id(v) for optimizer in optimizers for v in optimizer.variables}
        self._steps += 1
        self._bound = {place: getattr(*place) for place in self._bound}
        buffers = [x for x in self._bound.values() if x is not None and not x.is_inference()]
        # The first step must not run out of device memory for the sake of a doubt.
        copies = {x: self._copy_of(x, "cpu") for x in doubtful if x not in self._state}
        self._copies = copies | {x: self._copy_of(x, x.device) for x in (*self._state, *buffers)}

    def _copy_of(self, x: Tensor, device: Any) -> tuple[int, Tensor]:
        count = internals.write_count(x)
        # torch counts neither the writes of its batch normalization, nor those through `.data`.
        is_counted = not x.is_floating_point() or (
            x.ndim > 1 and not (backend.checks.are_in_use and self.kind == "train")
        )
        if is_counted and x in self._copies and self._copies[x][0] == count:
            return self._copies[x]
        return count, x.detach().to(device, copy=True)


def _ends_in_keras_code(model: keras.Model) -> bool:
    """Whether all that a training step runs from its update on is Keras's, which makes no check."""

    def is_stock(x: Any) -> bool:
        parts = filter(callable, getattr(x, "__dict__", {}).values())
        return getattr(x, "__module__", "").startswith("keras.") and all(map(is_stock, parts))

    methods = model.train_step, model.compute_metrics, model.get_metrics_result
    metrics = [y for x in model.metrics for y in (x, *getattr(x, "metrics", ()))]
    optimizers = model.optimizer, getattr(model.optimizer, "inner_optimizer", None)
    constraints = (weight.constraint for weight in model.trainable_weights)
    parts = *methods, *metrics, *optimizers, *constraints
    return all(is_stock(x) for x in parts if x is not None)


def _differs(x: Tensor, copy: Tensor) -> bool:
    return x.layout != torch.strided or not torch.equal(x.to(copy.device), copy)


def _tensors(variables: list[keras.Variable]) -> list[Tensor]:
    """Give what the variables hold, but not tensors of `inference_mode`, which count no writes."""
    values = map(stored_value, variables)
    return [x for x in values if x is not None and not x.is_inference()]


_guard = Slot[_StepGuard | None](None)
