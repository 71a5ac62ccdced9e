"""Inside one backend's process: read the name of a check, run it, and answer in a line of JSON."""

import ast
import functools
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils._probing.comparing import difference, tolerance_for
from kerasutils.testing._case import Case, unwrapped
from kerasutils.testing._checker import run_check
from kerasutils.testing._checks import CHECKS
from kerasutils.testing._checks.base import Check, Failure, Skip, check, step
from kerasutils.testing._checks.saving import predictions, reload, used_model
from kerasutils.testing.runner._worker import CROSS_BACKEND


def _find(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if source.endswith(".py"):
        path = Path(source).resolve(strict=True)
        sys.path.insert(0, str(path.parent))  # As if it were run, so that it finds its neighbours.
        # Under its own name if that is free, since a neighbour may import it too.
        module_name = path.stem if path.stem not in sys.modules else "_checked_layer"
        spec: Any = importlib.util.spec_from_file_location(module_name, path)
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    return functools.reduce(getattr, name.split("."), module)


def _load_case(job: dict[str, Any]) -> Case:
    rng = np.random.default_rng(0)
    draw = rng.standard_normal if "float" in job["dtype"] else functools.partial(rng.integers, 0, 2)
    arrays = [draw(shape).astype(job["dtype"]) for shape in job["shape"]]
    axes = unwrapped([{axis: f"axis{axis}" for axis in job["dynamic_axis"]}] * len(arrays))
    make_layer = functools.partial(_find(job["layer"]), **job["arguments"])
    return Case(make_layer, unwrapped(arrays), dynamic_axes=axes)


def _cross_backend_checks(folder: Path) -> dict[str, Check]:
    backend = keras.backend.backend()
    advice = (
        "the layer calls one framework directly, or makes its weights differently on each.",
        "write it on `keras.ops`, with no test of `keras.backend.backend()`.",
    )

    @check(*advice)
    def save(case: Case) -> None:
        model, _ = used_model(case)
        model.save(folder / f"{backend}.keras")
        np.savez(folder / f"{backend}.npz", *_portable(predictions(case, model)))

    @check(*advice)
    def cross_backend(case: Case) -> None:
        others = [p for p in sorted(folder.glob("*.npz")) if p.stem != backend]
        if not others:
            raise Skip("no other backend saved a model")
        layer = case.built_layer()
        for path in others:
            with step(f"when the model saved on {path.stem} was loaded"):
                actual = _portable(
                    predictions(case, reload(case, path.with_suffix(".keras"), layer))
                )
            with np.load(path) as expected:
                found = difference(actual, list(expected.values()), max(tolerance_for(layer), 1e-3))
            if found:
                raise Failure(f"The model saved on {path.stem} answers differently here: {found}.")

    return {"save": save, CROSS_BACKEND: cross_backend}


def _portable(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [x.astype("float32") if x.dtype.name == "bfloat16" else x for x in arrays]


def main() -> None:
    job = ast.literal_eval(sys.argv[1])
    # The layer may print or read: keep both streams to ourselves.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    checks = CHECKS | _cross_backend_checks(Path(job["folder"]))
    for name in map(str.strip, requests):
        reply = ["passed", ""]
        if name == "load":
            try:
                case = _load_case(job)
            except Exception as error:
                reply = ["failed", f"cannot make {job['layer']}: {type(error).__name__}: {error}"]
        elif name != "start":
            result = run_check(case, name, checks=checks)
            reply = [result.status, result.message]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
