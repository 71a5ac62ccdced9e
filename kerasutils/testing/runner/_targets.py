"""Reading what the command names: a class, a list of cases, or a saved model."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import numpy as np

from kerasutils.testing._example import unwrapped
from kerasutils.testing._sublayers import suites_for_model
from kerasutils.testing._suite import (
    CheckSuite,
    PlaceholderSuite,
    suite_for_layer,
    suites_for_cases,
)


def read_target(job: dict[str, Any]) -> tuple[list[CheckSuite], list[str]]:
    """Give what is to be checked, and the public layers that a list of cases leaves out."""
    modules, target = list(map(_module, job["imports"])), job["target"]
    selection = {key: job[key] for key in ("checks", "also", "skip")}
    if target.endswith(".keras"):
        objects = {
            name: x
            for m in modules
            for name, x in vars(m).items()
            if callable(x) and not name.startswith("_")
        }
        model = keras.saving.load_model(target, objects, compile=False)
        example = _read_example(Path(job["example"]))
        axes = (
            keras.tree.map_structure(lambda _: _axes(job), example) if job["dynamic_axis"] else None
        )
        return suites_for_model(model, example, axes, selection), []
    source, colon, name = target.rpartition(":")
    module = _module(source if colon else target)
    if job["shape"]:
        make_layer = functools.partial(
            _attribute(module, name), **dict(map(_argument, job["arguments"]))
        )
        arrays = [_random(shape, job["dtype"], seed) for seed, shape in enumerate(job["shape"])]
        axes = unwrapped([_axes(job)] * len(arrays))
        suite = suite_for_layer(make_layer, unwrapped(arrays), dynamic_axes=axes, **selection)
        suite.name = target
        return [suite], []
    found = suites_for_cases(_attribute(module, name) if colon else _cases_in(module), **selection)
    if not found:
        raise ValueError("the list of cases is empty")
    kinds = {each.case.kind for each in found if not isinstance(each, PlaceholderSuite)}
    packages = job["packages"] or {kind.__module__.partition(".")[0] for kind in kinds} - {"keras"}
    public = {kind: name for package in packages for name, kind in _public_layers(_module(package))}
    return found, [name for kind, name in public.items() if kind not in kinds]


def _module(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return sys.modules[path.stem]
    sys.path.insert(0, str(path.parent))  # As if it were run, so that it finds its neighbours.
    # Under its own name if that is free, since a neighbour may import it too.
    name = path.stem if path.stem not in sys.modules else f"_checked_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(module: ModuleType, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), module)


def _cases_in(module: ModuleType) -> Any:
    for name in ("CASES", "cases"):
        if hasattr(module, name):
            return getattr(module, name)
    raise ValueError("it has no list named CASES. Name the list, as in module:NAME")


def _argument(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, TypeError, ValueError):  # A bare word, such as relu.
        return name, {"true": True, "false": False, "null": None}.get(value, value)


def _axes(job: dict[str, Any]) -> dict[int, str]:
    return {axis: f"axis{axis}" for axis in job["dynamic_axis"]}


def _random(shape: list[int], dtype: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) if "float" in dtype else rng.integers(0, 2, shape)).astype(
        dtype
    )


def _read_example(path: Path) -> Any:
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        arrays = dict(loaded)
    # `np.savez` gives such names to the arrays that it is handed by position.
    is_positional = list(arrays) == [f"arr_{i}" for i in range(len(arrays))]
    return unwrapped(list(arrays.values())) if is_positional or len(arrays) == 1 else arrays


def _public_layers(module: ModuleType, package: str = "") -> Iterator[tuple[str, type]]:
    """Find the layers that a package defines and shows. The shortest name of each comes last."""
    package = package or module.__name__.partition(".")[0]
    for entry in pkgutil.iter_modules(getattr(module, "__path__", [])):
        is_test = entry.name.startswith(("test", "conftest")) or entry.name.endswith("_test")
        if not (entry.name.startswith("_") or entry.name in ("src", "setup") or is_test):
            with contextlib.suppress(Exception):  # It may need an optional dependency.
                yield from _public_layers(
                    importlib.import_module(f"{module.__name__}.{entry.name}"), package
                )
    for name, kind in inspect.getmembers(module, inspect.isclass):
        is_own = kind.__module__.partition(".")[0] == package
        if (
            is_own
            and issubclass(kind, keras.Layer)
            and name in getattr(module, "__all__", [name])
            and name[0] != "_"
        ):
            yield f"{module.__name__}.{name}", kind
