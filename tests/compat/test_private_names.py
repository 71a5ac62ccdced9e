"""Private names of other packages stay in the `*internals.py` modules, guarded and tested."""

import ast
import functools
import importlib

import pytest

from tests.helpers import ROOT
from tests.source_rules import INTERNALS, SOURCES, private_names_in

# The source is the same on every backend, and torch's process has the least to do.
pytestmark = pytest.mark.slow_on("tensorflow", "jax")
every_module = pytest.mark.parametrize("path", INTERNALS)


def module_name(path):
    return path.removesuffix(".py").replace("/", ".")


@pytest.mark.parametrize(
    "code",
    [
        "from keras.src.backend import result_type",
        "import torch._dynamo",
        "from torch.fx.experimental import _config",
        "keras.src.tree",
        "tf.__internal__.FuncGraph",
        "function._function_spec",
        "private_name('torch:_C', '>=2')",
        "getattr(graph, '_functions_by_name', None)",
        "class A(keras.Layer):\n def f(self): self._convert_input_args = False",
        "class A(keras.Layer):\n def _maybe_build(self): pass",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(code):
    assert list(private_names_in(ast.parse(code)))


def test_no_other_module_uses_a_private_name():
    assert [
        f"{path}:{node.lineno}: {name}"
        for path, tree in SOURCES.items()
        if path not in INTERNALS
        for node, name in private_names_in(tree)
    ] == []


def test_nothing_swaps_the_warning_filters():
    """`upstream.ignoring_warnings` does the job of `catch_warnings`, safely for threads."""
    assert [
        f"{path}:{node.lineno}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if "catch_warnings" in (getattr(node, "attr", ""), getattr(node, "id", ""))
    ] == []


def lookups(tree):
    """Give the imports of private names, and the reads of one from an imported module or class."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(a.asname or a.name).partition(".")[0] for node in imports for a in node.names}
    return list(
        dict.fromkeys(
            node
            for node, _ in private_names_in(tree)
            if node in imports or ast.unparse(node).partition(".")[0] in imported
            if not isinstance(node, ast.Call) or getattr(node.func, "id", "") != "private_name"
        )
    )


def inside(tree, is_wanted):
    return {node for outer in ast.walk(tree) if is_wanted(outer) for node in ast.walk(outer)}


@every_module
def test_every_lookup_is_guarded(path):
    tree = SOURCES[path]
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    shorthands = [f.name for f in functions if "return private_names_of(" in ast.unparse(f)]
    guards = tuple(f"{name}(" for name in ("private_names_of", *shorthands))

    def is_guard(node):
        return isinstance(node, ast.With) and ast.unparse(node.items[0]).startswith(guards)

    guarded = inside(tree, is_guard)
    assert [node.lineno for node in lookups(tree) if node not in guarded] == []


@every_module
def test_a_name_that_has_moved_gives_an_error_with_the_versions_that_work(path):
    """Runs the module once for each name that it looks up at import, with that name misspelt."""
    try:
        importlib.import_module(module_name(path))
    except ImportError as error:
        if not isinstance(error.__cause__ or error, ModuleNotFoundError):
            raise
        pytest.skip(str(error))
    for position in range(len(lookups(SOURCES[path]))):
        tree = ast.parse((ROOT / path).read_text())
        node = lookups(tree)[position]
        if node in inside(tree, lambda outer: isinstance(outer, ast.FunctionDef | ast.Lambda)):
            continue
        if isinstance(node, ast.Attribute):
            node.attr += "_moved"
        else:
            node.names[0].name += "_moved"
        with pytest.raises(ImportError, match=r'private name .*_moved.*pip install "[\w-]+[>=]=\d'):
            exec(compile(tree, path, "exec"), {"__name__": module_name(path)})


def public_names(tree):
    for node in tree.body:
        for each in node.body if isinstance(node, ast.With) else [node]:
            if isinstance(each, ast.FunctionDef):
                yield each.name
            elif isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == "__all__":
                yield from ast.literal_eval(each.value)
            elif isinstance(each, ast.Assign):
                yield from (x.id for x in ast.walk(each.targets[0]) if isinstance(x, ast.Name))


@functools.cache
def parsed_tests():
    texts = (path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    return [ast.parse(text) for text in texts if "internals" in text]


def used_by_tests(module):
    """Give the names of `module` that are read in a test that asserts something."""
    for tree in parsed_tests():
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        origins = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        if not any(origin.startswith(module) for origin in origins):
            continue
        for test in tree.body:
            if getattr(test, "name", "").startswith("test_") and asserts(test):
                yield from (node.id for node in ast.walk(test) if isinstance(node, ast.Name))
                yield from (x.attr for x in ast.walk(test) if isinstance(x, ast.Attribute))


def asserts(test):
    calls = (ast.unparse(node.func) for node in ast.walk(test) if isinstance(node, ast.Call))
    is_call = any("assert" in call or call == "pytest.raises" for call in calls)
    return is_call or any(isinstance(node, ast.Assert) for node in ast.walk(test))


@every_module
def test_every_name_is_used_by_a_test_that_asserts_something(path):
    names = {name for name in public_names(SOURCES[path]) if not name.startswith("_")}
    assert names - set(used_by_tests(module_name(path))) == set()
