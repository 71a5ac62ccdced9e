"""Whether a model saved on one backend gives the same numbers on the others."""

import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils.testing._capture import Call, calls_in
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Check, Failure, Needs, Skip, check, step
from kerasutils.testing._checks.freedom import Freedom
from kerasutils.testing._checks.saving import predictions, reload, used_model
from kerasutils.testing._example import unwrapped
from kerasutils.testing.runner._worker import CROSS_BACKEND, SAVE

_NEEDS = Needs.CALL | Needs.STEADY | Needs.INFERENCE | Needs.WEIGHTS | Needs.CONFIG


def cross_backend_checks(folder: Path, backends: list[str]) -> dict[str, Check]:
    """`folder` is one layer's own, and all the backends share it."""
    backend = keras.backend.backend()

    @check(_NEEDS)
    def save(case: Case) -> None:
        model, _ = used_model(case, family := case.families()[0])
        folder.mkdir(exist_ok=True)
        model.save(folder / f"{backend}.keras")
        inner: dict[str, Any] = {
            f"{i}_{j}": y
            for i, call in enumerate(_calls(case, model))
            for j, y in enumerate(_portable(call.outputs))
        }
        np.savez(folder / f"{backend}.npz", *_portable(predictions(family, model)), **inner)

    @check(_NEEDS)
    def cross_backend(case: Case) -> None:
        others = [path for path in sorted(folder.glob("*.npz")) if path.stem != backend]
        if not others:
            raise Skip("no other backend saved a model")
        if len(case.families()) > 1:
            case.notes.append("only the examples that are laid out like the first were compared")
        layer = case.built_layer()
        tolerance = case.tolerance(layer, at_least=1e-3)
        difference = functools.partial(
            Freedom.of(case, case.example).difference, tolerance=tolerance
        )
        if missing := sorted(set(backends) - {backend, *(path.stem for path in others)}):
            case.gaps.append(f"no model could be saved on {' or '.join(missing)}")
        for path in others:
            with step(f"when the model saved on {path.stem} was loaded"):
                model = reload(case, path.with_suffix(".keras"), layer)
                actual = _portable(predictions(case.families()[0], model))
            with np.load(path) as file:
                saved = dict(file)
            if found := difference(actual, _starting(saved, "arr_")):
                odd = (
                    f" The first layer that differs is `{call.layer.name}`."
                    for i, call in enumerate(_calls(case, model))
                    if difference(_portable(call.outputs), _starting(saved, f"{i}_"))
                )
                seen = f"The model saved on {path.stem} answers differently here: {found}."
                raise Failure(seen + next(odd, ""))

    return {SAVE: save, CROSS_BACKEND: cross_backend}


def _calls(case: Case, model: keras.Model) -> list[Call]:
    return calls_in(model, lambda: model(unwrapped(case.example.tensors()), training=False)).calls


def _starting(arrays: dict[str, np.ndarray], start: str) -> list[np.ndarray]:
    return [x for name, x in arrays.items() if name.startswith(start)]


def _portable(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [x.astype("float32") if x.dtype.name == "bfloat16" else x for x in arrays]
