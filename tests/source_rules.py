"""Finding, in the package's source, what only an `*internals.py` module may hold."""

import ast
import functools
import re

import keras

from tests.helpers import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for path in sorted((ROOT / "kerasutils").rglob("*.py"))
}
INTERNALS = [name for name in SOURCES if name.endswith("internals.py")]

_PRIVATE_NAME = re.compile(r"_(?!_)\w+|__internal__")
_PRIVATE_MODULE = re.compile(r"\._(?!_)|^(keras\.src|tensorflow\.(python|compiler|core))\b")
_OF_NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# Python documents these, in spite of their names.
_OF_PYTHON = {
    "_attributes",
    "_getframe",
    "_exit",
    "_repr_html_",
    "_repr_pretty_",
    "_repr_mimebundle_",
}


def _declared(tree):
    """Give the names of functions, classes, slots and variables, which any module may read."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "__slots__":
            yield from ast.literal_eval(node.value)


def _assigned(tree):
    """Give the attributes set on `self`, which only that module and subclasses may read."""
    return {x.attr for x in ast.walk(tree) if _is_on_self(x) and isinstance(x.ctx, ast.Store)}


@functools.cache
def _all_of(find):
    return {name for tree in SOURCES.values() for name in find(tree)}


@functools.cache
def _names_of_keras():
    """What a subclass of ours could set or override, and so seem to have defined itself."""
    return {*dir(keras.Model()), *dir(keras.Operation())}


def private_names_in(tree):
    """Give the node and the name of each use of another package's private name."""
    # A class that inherits nothing cannot clash with Keras.
    plain = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and not node.bases]
    own = {node for kind in plain for node in ast.walk(kind) if _is_on_self(node)}
    ours = _all_of(_declared) | _assigned(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if not name.startswith("kerasutils.") and _PRIVATE_MODULE.search(name):
                    yield node, name
        elif getattr(node, "attr", "") == "src" and ast.unparse(node) == "keras.src":
            yield node, "keras.src"
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "private_name":
            yield node, ast.unparse(node)
        for name in filter(_PRIVATE_NAME.fullmatch, _attributes(node)):
            is_known = name in ours or (_is_on_self(node) and name in _all_of(_assigned))
            is_ours = node in own or (is_known and name not in _names_of_keras())
            if not is_ours and name not in _OF_NAMED_TUPLES | _OF_PYTHON:
                yield node, name


def _is_on_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls")


def _attributes(node):
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.ClassDef) and node.bases:
        return [each.name for each in node.body if isinstance(each, ast.FunctionDef)]
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in (
        "getattr",
        "hasattr",
        "setattr",
    ):
        return [x.value for x in node.args[1:2] if isinstance(x, ast.Constant)]
    return []
