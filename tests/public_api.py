"""Reads the public names. `python -m tests.public_api` rewrites public_api.txt from them."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import kerasutils

PINNED = Path(__file__).with_suffix(".txt")
_INTERNAL = ("backends", "cli")
MODULES = [
    "kerasutils",
    *(
        f"kerasutils.{package.name}"
        for package in pkgutil.iter_modules(kerasutils.__path__)
        if package.ispkg and not package.name.startswith(("_", *_INTERNAL))
    ),
    "kerasutils.torchlike.nn.functional",
]


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def signature(value):
    """Give how a function, a method or a class is called, without `self` or annotations."""
    is_made_by_init = inspect.isclass(value) and value.__init__ is not object.__init__
    parameters = inspect.signature(value.__init__ if is_made_by_init else value).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def signatures():
    """Give the signature of each public name, and of the `call` of each layer."""
    found = {}
    for name, value in public_objects():
        found[name] = signature(value)
        if ".layers." in name:
            found[f"{name}.call"] = signature(value.call)
    return found


def lines():
    return [f"{name}{each}" for name, each in sorted(signatures().items())]


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
