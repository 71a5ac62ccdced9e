"""Noticing what a traced block does to Python objects. It does that whether or not it is taken.

Converted code announces each store before it makes it. For all other code, a snapshot holds the
contents of everything that the block can reach, of any size. A library may keep state where no
snapshot sees it, so a call into one is refused unless it is known to be harmless. Converted code
announces its calls too, and a profile function hears those of the user's other code.
"""

import contextlib
import functools
import gc
import io
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasutils._autograph.rewrite.syntax import RUNTIME
from kerasutils._autograph.runtime import values
from kerasutils._autograph.runtime.context import Call, ConversionError, current, running
from kerasutils._compat.frames import (
    caller_place,
    instruction_of,
    is_library,
    profiling,
    running_method,
)
from kerasutils._compat.keras_internals import is_keras_op, own_weights
from kerasutils._core import heap
from kerasutils._core.contents import (
    COPIED,
    IS_WRITTEN_IN_C,
    Change,
    as_dict,
    contents_of,
    is_for_logging,
    is_opaque,
    is_stream,
    snapshot,
    undo,
)
from kerasutils.backends import owner_of

_NO_RECORDS = (*COPIED, keras.Layer, keras.Variable, type, types.ModuleType, types.FunctionType)


def reach(roots: Iterable[heap.Named], package: str) -> Iterator[heap.Named]:
    def held_by(name: str, x: Any) -> list[heap.Named]:
        if name in (RUNTIME, "__classdict__") or is_for_logging(x):  # A class is walked itself.
            return []
        if isinstance(x, Iterator) and type(x).__flags__ & IS_WRITTEN_IN_C:
            return [(name, inner) for inner in gc.get_referents(x)]
        if type(x) is types.FunctionType and x.__globals__.get("__package__") == __package__:
            # Ours only stands around the user's functions.
            held = [y for cell in x.__closure__ or () for y in heap.held_as_values("", cell)]
            held.append((name, getattr(x, "__wrapped__", None)))
            return [each for each in held if callable(each[1]) or type(each[1]) is tuple]
        inner = [(f"{name}.layers", tuple(x.layers))] if isinstance(x, keras.Model) else []
        weights = own_weights(x) if isinstance(x, keras.Layer) else []
        return heap.held_by_code(package, name, x) + inner + [(w.path, w) for w in weights]

    return heap.walk(roots, held_by)


def outliving(call: Call) -> dict[int, heap.Named]:
    """Give the objects that outlive `call`, but for the containers that are its arguments."""
    given = heap.walk(call.arguments, heap.held_as_values)
    objects = [(name, x) for name, x in given if not (_is_container(x) or owner_of(x).is_tensor(x))]
    roots = [*(("", function) for function in call.functions.values()), *objects]
    return {id(x): (name, x) for name, x in reach(roots, _users_package(call))}


def _users_package(call: Call) -> str:
    return next((heap.package_of(function.__globals__) for function in call.functions.values()), "")


def _is_container(x: Any) -> bool:
    return isinstance(x, list | tuple | dict) or hasattr(type(x), "__dataclass_fields__")


class Snapshot:
    """The contents of all that some blocks can reach, from before they first ran."""

    def __init__(self, blocks: list[Any], own_cells: Iterable[Any]) -> None:
        self.place = caller_place()
        self.is_strict = False  # Whether to compare after each statement, to name the guilty line.
        self.runs, self.is_restored = 0, True
        self.seen: dict[int, heap.Named] = {}
        self._package = _users_package(current())
        self._own_cells = set(map(id, own_cells))
        self.contents: list[Change] = []
        self._unbuilt: list[heap.Named] = []
        self._before_build: dict[int, Any] = {}  # The contents of layers that a run has built.
        self._met: dict[int, tuple[int, Callable]] = {}  # Other objects: in which run, and an undo.
        self._add(("", block) for block in blocks)

    def _add(self, roots: Iterable[heap.Named]) -> list[heap.Named]:
        found = [(name, x) for name, x in reach(roots, self._package) if id(x) not in self.seen]
        self.seen |= {id(x): (name, x) for name, x in found}
        known = self._own_cells | {id(each.target) for each in self.contents}
        self.contents += [x for x in snapshot(found, self._package) if id(x.target) not in known]
        self._unbuilt += [(n, x) for n, x in found if isinstance(x, keras.Layer) and not x.built]
        return found

    def is_from_outside(self, x: Any, attribute: str = "") -> bool:
        """What only a library gives out is not in the snapshot, but every run meets it."""
        if id(x) in self.seen:
            return True
        if id(x) not in self._met:
            self._met[id(x)] = self.runs, _undoer(x, attribute)
        run, take_back = self._met[id(x)]
        if run < self.runs or isinstance(x, keras.Variable):
            take_back()
            self._outliving.update(id(y) for _, y in self._add([(type(x).__name__, x)]))
        return id(x) in self.seen

    @functools.cached_property
    def _outliving(self) -> set[int]:
        return set(outliving(current()))

    def changes(self) -> list[Change]:
        # A layer sets its attributes as it is built.
        if built := [each for each in self._unbuilt if each[1].built]:
            unbuilt, self._unbuilt = self._unbuilt, [x for x in self._unbuilt if not x[1].built]
            held = (x for _, x in heap.walk(built, heap.held_by_objects))
            new = {id(x) for x in held if not isinstance(x, keras.Layer)}
            new |= {id(x) for _, x in unbuilt}
            for position, (name, x, before) in enumerate(self.contents):
                if id(x) in new:
                    self._before_build[id(x)] = before
                    self.contents[position] = Change(name, x, contents_of(x))
        return [each for each in self.contents if each.changed_keys()]

    def restore(self, changes: list[Change]) -> None:
        for change in changes:
            # What a layer changes at every call, it has changed in the run that built it too.
            if isinstance(first := self._before_build.get(id(change.target)), dict):
                change.before.update((k, first[k]) for k in change.changed_keys() if k in first)
            elif first is not None:
                change.before[:] = first
            undo(change)
            self.is_restored &= not change.changed_keys()

    def is_own(self, x: Any) -> bool:
        """Whether `x` is the call's own, and of a kind that may end up with run-time contents."""
        is_record = heap.has_attributes(x) and not (isinstance(x, _NO_RECORDS) or is_opaque(x))
        is_carried = is_record or isinstance(x, list | dict | types.CellType)
        return is_carried and id(x) not in self._outliving

    def is_only_cached(self, change: Change) -> bool:
        """Whether reading a `cached_property` has made the change, so that it can be undone.

        The call's own object may change before the next reading, which would then differ.
        """
        members = (getattr(type(change.target), str(key), None) for key in change.changed_keys())
        are_cached = all(isinstance(member, functools.cached_property) for member in members)
        return are_cached and not self.is_own(change.target)

    def can_carry(self, change: Change) -> bool:
        if not (change.name and self.is_own(change.target)):
            return False
        if all(x is not change.target for x in values.held(current().arguments)):
            return True
        # The caller is not converted, so it can be left only a tensor in place of a tensor.
        keys, now = change.changed_keys(), contents_of(change.target)
        changed = (as_dict(c).get(key) for c in (change.before, now) for key in keys)
        return all(owner_of(value).is_tensor(value) for value in changed)

    def refusal(self, deed: str, place: str = "") -> ConversionError:
        return ConversionError(
            f"The line {place or caller_place()} {deed}, under a condition that is known only at "
            f"run time ({self.place}). Compiled code runs its Python while it is traced, whichever "
            "way the condition goes. Bind a local name there and act on it afterwards, or keep the "
            "state in a `keras.Variable`."
        )

    def refusal_of(self, change: Change) -> ConversionError:
        x, key = change.target, change.changed_keys()[0]
        if not change.name:
            return self.refusal(f"assigns to the outer name `{key}`")
        is_attribute = isinstance(change.before, dict) and not isinstance(x, dict)
        return self.refusal(f"changes the Python object `{change.name}{f'.{key}' * is_attribute}`")

    def check_store(self, x: Any, attribute: str = "") -> None:
        if self.is_from_outside(x, attribute) and not self.is_own(x):
            name = self.seen[id(x)][0] + f".{attribute}" * bool(attribute)
            raise self.refusal(f"changes the Python object `{name}`")

    def check_iterator(self, x: Any) -> None:
        is_unreadable = isinstance(x, Iterator) and (is_opaque(x) or not heap.has_attributes(x))
        if is_unreadable and self.is_from_outside(x):
            raise self.refusal("takes from an iterator that was made outside")

    def check_call(self, function: Any, given: list[Any], options: dict, is_statement: bool) -> Any:
        """Refuse a call of code that is not converted, if the snapshot might miss its effect.

        `given` are its arguments. Give a check of its result, if only that can tell.
        """
        name, owner = _name_and_owner(function)
        given = [owner, *given, *options.values()]
        is_reader = name in _READERS or is_for_logging(function if owner is None else owner)
        for x in () if is_reader else given:
            self.check_iterator(x)
            if _may_change(x) and self.is_from_outside(x) and is_opaque(x):
                raise self.refusal(f"may change `{self.seen[id(x)][0]}`, whose state is hidden")
        for x in (owner if re.fullmatch("[^_].*_", name) else None, options.get("out")):
            if owner_of(x).is_tensor(x):  # torch would change it in place.
                self.check_store(x)
        passed = [x for x in given[1:] if isinstance(x, _FUNCTIONS) and not is_reader]
        for each in (function, *passed):
            if _is_harmless(each, given, is_statement and each is function, self._package) is False:
                raise self._refusal_to_call(_name_of(each))

        def check_result(result: Any) -> Any:
            if not _is_computed(result, given):
                (refusal := self._refusal_to_call(_name_of(function))).can_retry = False
                raise refusal
            return result

        def check_cache(result: Any) -> Any:
            if any(owner_of(x).is_symbolic(x) for x in values.held(result)):
                function.cache_clear()
                raise self.refusal(f"calls `{name}`, whose cache would keep a traced tensor")
            return result

        if type(function) is _CACHED:
            return check_cache
        return None if _is_harmless(function, given, is_statement, self._package) else check_result

    @contextlib.contextmanager
    def watching_calls(self) -> Iterator[None]:
        """Check what the user's unconverted code calls, here and in the blocks inside."""

        def note(frame: Any, event: str, given: Any) -> None:
            caller = frame if event == "c_call" else event in ("call", "return") and frame.f_back
            if not caller or id(caller.f_globals) in libraries:
                return
            if not heap.is_users(caller.f_globals, self._package):
                libraries.add(id(caller.f_globals))
            elif RUNTIME not in caller.f_code.co_freevars and "CALL" in instruction_of(caller):
                is_users = event != "c_call" and heap.is_users(frame.f_globals, self._package)
                name = not is_users and _acting_call(frame, event, given)
                if name and running_method() != "build":  # It runs either way.
                    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                    refusals.append(self._refusal_to_call(name, place))
                    refusals[0].can_retry = event != "return"
                    raise refusals[0]

        libraries, refusals = set[int](), list[ConversionError]()
        with profiling(note) if self._names_an_action else contextlib.nullcontext():
            yield
        if refusals:  # That code has caught it.
            raise refusals[0]

    @functools.cached_property
    def _names_an_action(self) -> bool:
        """Whether the user's code in reach has any way to act. Watching its calls is slow."""
        known = {*_FRAMEWORKS, *_PURE_PACKAGES, "kerasutils"}
        for _, x in self.seen.values():
            if type(x) is types.FunctionType and heap.is_users(x.__globals__, self._package):
                for name in heap.names_in(x.__code__)[1]:
                    if name in ("open", heap.IMPORT) or _SETTERS.match(name) or _SAVERS.match(name):
                        return True
            elif heap.package_of_value(x) not in known and not heap.is_users_value(
                x, self._package
            ):
                return True
        return False

    def _refusal_to_call(self, name: str, place: str = "") -> ConversionError:
        deed = f"calls `{name}`, which may change something outside the function"
        return self.refusal(deed, place)


# Which calls are known to change nothing that a snapshot would miss.

_FRAMEWORKS = {"jax", "jaxlib", "keras", "ml_dtypes", "numpy", "optree", "tensorflow", "torch"}
_PURE_PACKAGES = {
    *("abc", "array", "ast", "base64", "binascii", "bisect", "builtins", "cmath", "collections"),
    *("contextlib", "copy", "dataclasses", "datetime", "enum", "fractions", "functools", "hashlib"),
    *("colorsys", "difflib", "numbers", "platform", "zlib"),
    *("genericpath", "heapq", "inspect", "itertools", "json", "math", "ntpath"),
    *("operator", "posixpath", "pprint", "queue", "random", "re", "statistics", "string", "struct"),
    *("textwrap", "time", "traceback", "types", "typing", "unicodedata", "unittest", "weakref"),
}
# The packages of the standard library that also act on the world, and what is harmless in them.
_QUERIED_PACKAGES = {
    *("argparse", "contextvars", "decimal", "importlib", "io", "logging", "nt", "os", "pathlib"),
    *("posix", "sys", "threading", "warnings"),
}
_QUERIES = re.compile(
    "(_?get.*|is.*|current_.*|with_.*|read_.*|exists|exc_info|cpu_count|fspath|joinpath|resolve"
    "|import_module|find_spec|version|(catch_|filter)warnings|simplefilter|quantize|Namespace"
    "|Decimal|.*Path|StringIO|BytesIO|R?Lock)$"
)
_REPORTS = re.compile(
    "_*(assert|check|print)|(debug|info|warn(ing)?|error|exception|critical|log|display)$"
)
# What the frameworks do harmlessly with no tensor to show for it.
_FRAMEWORK_CALLS = re.compile(
    "_?(build|reset_(state|metrics)|add_|compute_|is|standardize_)|(set_weights|update_state|get"
    "|call|floatx|epsilon|backend|image_data_format|result_type|executing_eagerly|ndim|size)$"
)
# These are refused before they do their harm, whatever they would give.
_SETTERS = re.compile("set(_|err)|save|dump|tofile|export|(manual_)?seed|(en|dis)able_|clear_|use_")
_SAVERS = re.compile("(save(_weights|fig)?|dump|tofile|export|to_(csv|json|pickle))$")
_READERS = {"getattr", "getvalue", "hasattr", "id", "isinstance", "len", "print", "repr", "str"}
_READERS |= {"locked", "tell", "type"}
_MADE = (np.ndarray, np.generic, *heap.RANDOM_STATES)
_CACHED = type(functools.cache(int))
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType)


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _is_local(name: str, owner: Any) -> bool:
    """Whether a method only prints, or changes an object whose contents the snapshot holds."""
    is_in_memory = isinstance(owner, (*COPIED, io.StringIO, io.BytesIO))
    return is_stream(owner) or (is_in_memory and not _SETTERS.match(name))


def _is_query(package: str, name: str) -> bool:
    """Whether a function of the standard library is harmless."""
    package = package.removeprefix("_py").lstrip("_")  # As `_io` is part of `io`.
    is_query = package in _QUERIED_PACKAGES and (_QUERIES.match(name) or _REPORTS.match(name))
    return bool(is_query) or package in _PURE_PACKAGES or name in _READERS


def _acting_call(frame: types.FrameType, event: str, given: Any) -> str | None:
    """Name the library's function of a profiler's event, if it may act on the world."""
    if event == "c_call":
        if _is_local(*_name_and_owner(given)):
            return None
        package = heap.package_of_value(given if given.__module__ else given.__self__)
        owner, _, name = given.__qualname__.rpartition(".")
    else:
        package = heap.package_of(frame.f_globals)
        owner, _, name = frame.f_code.co_qualname.removesuffix(".__init__").rpartition(".")
    if name[0] in "_<" or "<locals>" in owner:  # The collector may call such a one at any time.
        return None
    if package in sys.stdlib_module_names:
        return None if event == "return" or _is_query(package, name) else name
    if (_SAVERS if owner else _SETTERS).match(name) and "grad" not in name:
        return name
    is_known = is_library(package) or _REPORTS.match(name) or _FRAMEWORK_CALLS.match(name)
    if is_known or frame.f_code.co_name == "__init__":
        return None
    # Another package's function that gives nothing was called for its effect.
    is_void = event == "return" and given is None and "RETURN" in instruction_of(frame)
    return name if is_void else None


def _name_and_owner(function: Any) -> tuple[str, Any]:
    """Give the name of a function or a class, and the object that a method or a call is of."""
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None if name else function)
    return name, None if isinstance(owner, types.ModuleType) else owner


def _is_harmless(function: Any, given: list[Any], is_statement: bool, users: str) -> bool | None:
    """Give None if the call is harmless only where `_is_computed` accepts its result."""
    name, owner = _name_and_owner(function)
    has_module = owner is None or (name and getattr(function, "__module__", None))
    package = heap.package_of_value(defined := function if has_module else owner)
    is_layer = isinstance(function, keras.Layer) or keras.Layer in getattr(function, "__mro__", ())
    if is_layer or _is_local(name, owner) or heap.is_users_value(defined, users):
        return True
    if package in sys.stdlib_module_names:
        return _is_query(package, name)
    is_framework = package in _FRAMEWORKS
    if _REPORTS.match(name) or (is_framework and _FRAMEWORK_CALLS.match(name)):
        return True
    if _SETTERS.match(name) and not values.is_tensor(owner):
        return False
    if package == "kerasutils" or (is_framework and isinstance(function, type)):
        return True
    takes_tensor = any(map(values.is_tensor, held := values.held(given)))
    takes_array = np.ndarray in map(type, held)
    if is_statement:  # It must be an op, or write into an array, which the snapshot watches.
        return (is_framework and takes_tensor) or (package == "numpy" and takes_array)
    may_compute = is_framework or takes_tensor or takes_array or heap.has_attributes(owner)
    return is_keras_op(function) or (None if may_compute else False)


def _is_computed(result: Any, given: list[Any]) -> bool:
    """Whether a library has given data or a function, or an answer about what it was `given`."""
    is_asked = any(isinstance(x, list | tuple | dict) or owner_of(x).is_tensor(x) for x in given)
    owner = given[0]
    if is_asked or (owner is not None and (heap.is_immutable(owner) or heap.has_attributes(owner))):
        return result is not None
    parts = [x for x in values.held(result) if type(x) is not tuple]
    tests = (callable, heap.is_immutable, values.is_tensor, lambda x: isinstance(x, _MADE))
    return any(test(x) for x in parts for test in tests)


def _may_change(x: Any) -> bool:
    return isinstance(x, COPIED) or is_opaque(x) or heap.has_attributes(x)


def check_objects() -> None:
    """Follows each statement that may change an object, so that a refusal can name its line."""
    if (call := running()) and (watch := call.snapshot) is not None and watch.is_strict:
        for change in watch.changes():
            if not (watch.is_only_cached(change) or watch.can_carry(change)):
                raise watch.refusal_of(change)


def _undoer(x: Any, attribute: str) -> Callable[[], Any]:
    if attribute and is_opaque(x) and hasattr(x, attribute):
        return functools.partial(setattr, x, attribute, getattr(x, attribute))
    change = Change(type(x).__name__, x, contents_of(x))
    return lambda: change.changed_keys() and undo(change)  # type: ignore[func-returns-value]
