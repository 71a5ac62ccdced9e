"""Inside one backend's process: read each request as a line of JSON, and answer in another."""

import collections
import functools
import hashlib
import json
import os
import queue
import shutil
import sys
import threading
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np

from kerasutils._probing.errors import reason_of
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Check, Failure, Needs, Skip, check, stage
from kerasutils.testing._checks.records import AllowedDifferences
from kerasutils.testing._checks.saving import perturbed_model, predictions, reload
from kerasutils.testing._example import unwrapped
from kerasutils.testing._sublayers import CapturedCall, calls_in
from kerasutils.testing._suite import CheckSuite, PlaceholderSuite
from kerasutils.testing.runner._targets import read_target
from kerasutils.testing.runner._worker import CROSS_BACKEND, SAVE

_NEEDS = Needs.CALL | Needs.DETERMINISTIC | Needs.INFERENCE | Needs.WEIGHTS | Needs.CONFIG


def cross_backend_checks(folder: Path, backends: list[str]) -> dict[str, Check]:
    """`folder` is one layer's own, and all the backends share it."""
    backend = keras.backend.backend()

    @check(_NEEDS)
    def save(case: Case) -> None:
        model, _ = perturbed_model(case, group := case.example_groups()[0])
        folder.mkdir(exist_ok=True)
        model.save(folder / f"{backend}.keras")
        inner: dict[str, Any] = {
            f"{i}_{j}": y
            for i, call in enumerate(_calls(case, model))
            for j, y in enumerate(_portable(call.outputs))
        }
        np.savez(folder / f"{backend}.npz", *_portable(predictions(group, model)), **inner)

    @check(_NEEDS)
    def cross_backend(case: Case) -> None:
        others = [path for path in sorted(folder.glob("*.npz")) if path.stem != backend]
        if not others:
            raise Skip("no other backend saved a model")
        if len(case.example_groups()) > 1:
            case.notes.append("only the examples that are laid out like the first were compared")
        layer = case.built_layer()
        tolerance = case.tolerance(layer, at_least=1e-3)
        difference = functools.partial(
            AllowedDifferences.of(case, case.example).difference, tolerance=tolerance
        )
        if missing := sorted(set(backends) - {backend, *(path.stem for path in others)}):
            case.untested.append(f"no model could be saved on {' or '.join(missing)}")
        for path in others:
            with stage(f"when the model saved on {path.stem} was loaded"):
                model = reload(case, path.with_suffix(".keras"), layer)
                actual = _portable(predictions(case.example_groups()[0], model))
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


def _calls(case: Case, model: keras.Model) -> list[CapturedCall]:
    return calls_in(model, lambda: model(unwrapped(case.example.tensors()), training=False)).calls


def _starting(arrays: dict[str, np.ndarray], start: str) -> list[np.ndarray]:
    return [x for name, x in arrays.items() if name.startswith(start)]


def _portable(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [x.astype("float32") if x.dtype.name == "bfloat16" else x for x in arrays]


def _load(job: dict[str, Any]) -> tuple[dict[str, CheckSuite], list[str]]:
    wants_across = CROSS_BACKEND not in job["skip"] and CROSS_BACKEND in (
        job["checks"] or [CROSS_BACKEND]
    )
    own = {key: [name for name in job[key] if name != CROSS_BACKEND] for key in ("checks", "skip")}
    # Comparing backends means nothing for a layer that cannot be called.
    own["checks"] = own["checks"] or (["outputs"] if job["checks"] else None)  # type: ignore[assignment]
    found, without_case = read_target(job | own)
    by_name: dict[str, CheckSuite] = {}
    counts: collections.Counter[str] = collections.Counter()
    for each in found:
        counts[each.name] += 1
        name = each.name if counts[each.name] == 1 else f"{each.name} ({counts[each.name]})"
        by_name[name] = each
        is_part = job["target"].endswith(".keras") and each is not found[-1]
        if wants_across and not is_part and not isinstance(each, PlaceholderSuite):
            folder = Path(job["folder"], hashlib.sha256(name.encode()).hexdigest())
            each.checks = {**each.checks, **cross_backend_checks(folder, job["backends"])}
            each.plan = each.plan._replace(names=[*each.plan.names, CROSS_BACKEND])
    return by_name, without_case


def _listen(stream: IO[str], requests: "queue.Queue[list]", folder: str) -> None:
    for line in stream:
        requests.put(json.loads(line))
    # The command has been killed, and could not clean up.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    job = json.loads(sys.argv[1])
    # The layer may print or read: keep both streams to ourselves.
    stream, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.Queue[list] = queue.Queue()
    threading.Thread(target=_listen, args=(stream, requests, job["folder"]), daemon=True).start()
    suites: dict[str, CheckSuite] = {}
    while True:
        reply: Any = {}
        match requests.get():
            case ["load", fatal]:
                try:
                    suites, without_case = _load(job)
                except Exception as error:
                    reply = {"refusal": f"cannot use {job['target']}: {reason_of(error)}"}
                else:
                    plans = {name: each.plan.names for name, each in suites.items()}
                    reply = {"plans": plans, "without_case": without_case}
                    for layer, name in fatal:
                        suites[layer].note_crash(name)
            case ["check", layer, name]:
                result = suites[layer].result(name)
                reply = [result.status, result.message]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
