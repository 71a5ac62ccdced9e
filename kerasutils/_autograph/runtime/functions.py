"""From a function to one that calls the operators, and the way into it from other code."""

import builtins
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kerasutils._autograph.rewrite.internals import has_temporary_class
from kerasutils._autograph.rewrite.source import source_of
from kerasutils._autograph.rewrite.statements import Conversion
from kerasutils._autograph.rewrite.syntax import RUNTIME
from kerasutils._autograph.runtime import items
from kerasutils._autograph.runtime.context import CALL, Call, current, explained, running
from kerasutils._autograph.runtime.values import Storage, as_plain
from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._compat.upstream import plain_python
from kerasutils._control.cond import with_every_gradient
from kerasutils._core import heap
from kerasutils._trace.checks import guarded
from kerasutils.backends import backend

SKIPPED = "_skipped_by_autograph"
_INNER = "_converted_by_autograph"
_IN_PIECES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_is_tracing = backend.loops.is_tracing  # Loaded now, since its import may call converted code.

# By the id of a function's code, for as long as that lives. None where it cannot be converted.
_runtimes: dict[int, Any] = {}
_library_codes: set[int] = set()
is_library_code = _library_codes.__contains__


class _Converted(NamedTuple):
    function: Any
    original: Any  # The same function, if it was written inside a converted one.
    max_steps: int | None = None
    checkpoints: int | None = None


class _Runtime:
    """What converted code is given: the modules of this folder, and the notes on its source."""

    def __init__(self, conversion: Conversion, max_steps: int | None = None) -> None:
        from kerasutils._autograph import runtime
        from kerasutils._autograph.runtime import loops  # noqa: F401  (It imports all the others.)

        vars(self).update(vars(runtime), builtins=builtins, operator=operator)
        self.conversion, self.max_steps, self.cell = conversion, max_steps, types.CellType(self)
        self.live: dict[tuple, Any] = {}  # What `items` has worked out.


def _runtime_for(function: types.FunctionType) -> _Runtime | None:
    if id(code := function.__code__) not in _runtimes:
        source = None if code.co_flags & _IN_PIECES else source_of(code, function.__globals__)
        weakref.finalize(code, _runtimes.pop, id(code), None)
        _runtimes.setdefault(id(code), source and _Runtime(Conversion(code, source)))
    return _runtimes[id(code)]


def _with_code(function: Any, code: types.CodeType, runtime: _Runtime) -> types.FunctionType:
    cells = {**heap.cells_of(function), RUNTIME: runtime.cell}
    closure = tuple([cells.get(name) or types.CellType() for name in code.co_freevars])
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def convert(function: Any, max_steps: int | None, checkpoints: int | None) -> Callable[..., Any]:
    if (code := function.__code__) is _ENTERED:
        if max_steps is None and checkpoints is None:
            return function
        old = _converted_in(function)
        max_steps = old.max_steps if max_steps is None else max_steps
        if cell := heap.cells_of(new := old.function).get(RUNTIME):
            new = _with_code(new, new.__code__, _Runtime(cell.cell_contents.conversion, max_steps))
        return _entry(_Converted(new, old.original, max_steps, checkpoints or old.checkpoints))
    place = f"`{code.co_name}` ({code.co_filename}:{code.co_firstlineno})"
    if code.co_flags & _IN_PIECES:
        raise ValueError(
            f"`autograph` cannot convert {place}, which has a `yield` or is `async`. Decorate a "
            "plain function that it calls."
        )
    # When this fails under `%autoreload`, IPython reloads the whole module instead.
    if has_temporary_class(code) or (runtime := _runtime_for(function)) is None:
        raise ValueError(
            f"`autograph` cannot read the source that {place} was compiled from. Define it in a "
            "file or a notebook, not at a prompt or through `exec`, and import the file again if "
            "it has changed."
        )
    new = _with_code(function, runtime.conversion.code, _Runtime(runtime.conversion, max_steps))
    return _entry(_Converted(new, function, max_steps, checkpoints))


def is_converted(function: Any) -> bool:
    return getattr(function, "__code__", None) is _ENTERED


def as_helper(function: Any) -> Any:
    """Give the function that converted code calls in place of `function`, or None to leave it."""
    code, call = function.__code__, current()
    if SKIPPED in function.__dict__:
        return None
    if code is _ENTERED:
        new, original, _, checkpoints = _converted_in(function)
        if original is new or checkpoints:
            return function if checkpoints else new
    elif RUNTIME in code.co_freevars:
        return None
    elif is_library(function.__globals__.get("__name__")):
        weakref.finalize(code, _library_codes.discard, id(code))
        _library_codes.add(id(code))
        return None
    else:
        first = next(iter(call.functions.values()), function)
        is_users = heap.is_users(function.__globals__, heap.package_of(first.__globals__))
        if not is_users or (runtime := _runtime_for(function)) is None:
            return None
        original, new = function, _with_code(function, runtime.conversion.code, runtime)
    if id(original) not in call.functions:
        call.functions[id(original)], call.outliving = original, None
    return new


def is_users(function: Any) -> bool:
    """Whether `function` is of the code that gets converted, and is not marked to be skipped."""
    first = next(iter(current().functions.values()), None)
    package = heap.package_of(first.__globals__) if first else ""
    return not hasattr(function, SKIPPED) and heap.is_users_value(function, package)


def nested(function: Any) -> Callable[..., Any]:
    """Give a function that was written inside a converted one, which other code may call too."""
    return _entry(_Converted(function, function))


def _entry(converted: _Converted) -> Callable[..., Any]:
    def entered(*args: Any, **kwargs: Any) -> Any:
        return _enter(_converted_in(entered, converted), args, kwargs)

    functools.update_wrapper(entered, converted.original)
    vars(entered)[_INNER] = vars(entered), converted
    return plain_python(entered)


def _converted_in(entered: Any, own: _Converted | None = None) -> _Converted:
    """`%autoreload` gives a function the dict of its new self. `functools.wraps` copies items."""
    attributes, converted = vars(entered)[_INNER]
    if attributes is vars(entered):
        return converted
    return own or heap.cells_of(entered)["converted"].cell_contents


def _enter(converted: _Converted, args: tuple, kwargs: dict) -> Any:
    """Run a converted function for a caller that is not."""
    function, original, max_steps, checkpoints = converted
    call = (outer := running()) or Call()
    token = None if outer else CALL.set(call)
    if token or original is not function:
        call.functions[id(original)] = original
    given = [*zip(function.__code__.co_varnames, args, strict=False), *kwargs.items()]
    given += [("args", args[len(given) - len(kwargs) :])]
    before = call.arguments, call.max_steps, call.checkpoints
    call.arguments, call.outliving = call.arguments + given, None
    call.max_steps = call.max_steps if max_steps is None else max_steps
    call.checkpoints = checkpoints or call.checkpoints
    try:
        if _is_tracing():
            call.is_traced = True
            result = guarded(lambda: as_plain(function(*args, **kwargs), is_result=True))
        else:
            call.is_traced = call.is_traced or in_shape_inference()
            result = function(*args, **kwargs)
            result = as_plain(result, None, True) if call.is_traced else with_every_gradient(result)
        if call.written and result is None:
            items.check_lost_write(given, Storage(frozenset(call.written)))
        return result
    except Exception as error:
        if (ours := explained(error)) is None:
            raise
        raise ours from error
    finally:
        # An error that leaves here may pass through the traced code of others, such as a branch.
        (call.arguments, call.max_steps, call.checkpoints), call.raised = before, None
        if token:
            CALL.reset(token)


_ENTERED = nested(lambda: None).__code__
