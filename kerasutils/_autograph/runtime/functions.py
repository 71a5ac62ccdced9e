"""From a function to one that calls the operators, and the way into it from other code."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kerasutils._autograph.rewrite import statements
from kerasutils._autograph.rewrite.internals import has_temporary_class
from kerasutils._autograph.rewrite.nodes import RUNTIME
from kerasutils._autograph.runtime import aliases
from kerasutils._autograph.runtime.boundary import as_plain
from kerasutils._autograph.runtime.context import CALL, Call, current, explained, running
from kerasutils._autograph.runtime.values import Storage
from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._compat.upstream import plain_python
from kerasutils._control.cond import with_every_gradient
from kerasutils._core import heap
from kerasutils._trace.checks import guarded
from kerasutils.backends import backend

SKIPPED = "_skipped_by_autograph"
_INNER = "_converted_by_autograph"
_IN_PIECES = 0x20 | 0x80 | 0x200  # The flags of the code of generators and coroutines.

# By the id of a function's code, for as long as that lives. None where it cannot be converted.
_runtimes: dict[int, Any] = {}
_library_codes: set[int] = set()
is_library_code = _library_codes.__contains__


class _Options(NamedTuple):
    max_steps: int | None = None
    checkpoints: int | None = None


class _Runtime:
    """What converted code is given: the operators, and the notes on its source."""

    def __init__(self, conversion: statements.Conversion) -> None:
        from kerasutils._autograph.runtime.operators import OPERATORS  # Some of them convert.

        vars(self).update(OPERATORS, **conversion._asdict())
        self.code, self.max_steps = conversion.code, None
        self.live: dict[tuple, Any] = {}  # What `aliases` has worked out.
        self.cell = types.CellType(self)

    def bounded(self, max_steps: int | None) -> "_Runtime":
        twin = object.__new__(_Runtime)
        vars(twin).update(vars(self), max_steps=max_steps, cell=types.CellType(twin))
        return twin


def _runtime_for(function: types.FunctionType) -> _Runtime | None:
    code = function.__code__
    if id(code) not in _runtimes:
        found = (
            None if code.co_flags & _IN_PIECES else statements.converted(code, function.__globals__)
        )
        weakref.finalize(code, _runtimes.pop, id(code), None)
        _runtimes.setdefault(id(code), found and _Runtime(found))
    return _runtimes[id(code)]


def _with_code(function: Any, code: types.CodeType, runtime: _Runtime) -> types.FunctionType:
    cells = {**heap.cells_of(function), RUNTIME: runtime.cell}
    closure = tuple([cells.get(name) or types.CellType() for name in code.co_freevars])
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def convert(function: Any, max_steps: int | None, checkpoints: int | None) -> Callable[..., Any]:
    code, options = function.__code__, _Options(max_steps, checkpoints)
    if code is _ENTERED:
        inner, old = getattr(function, _INNER)
        if options == _Options() or (cell := heap.cells_of(inner).get(RUNTIME)) is None:
            return function
        options = _Options(*(a if a is not None else b for a, b in zip(options, old, strict=True)))
        inner = _with_code(inner, inner.__code__, cell.cell_contents.bounded(options.max_steps))
        return _entry(inner, function.__wrapped__, options)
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
    return _entry(_with_code(function, runtime.code, runtime.bounded(max_steps)), function, options)


def is_converted(function: Any) -> bool:
    return getattr(function, "__code__", None) is _ENTERED


def as_helper(function: Any) -> Any:
    """Give the function that converted code calls in place of `function`, or None to leave it."""
    code, call = function.__code__, current()
    if SKIPPED in function.__dict__:
        return None
    if code is _ENTERED:
        original, (new, options) = function.__wrapped__, getattr(function, _INNER)
        if original is new or options.checkpoints is not None:
            return new if original is new else function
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
        original, new = function, _with_code(function, runtime.code, runtime)
    if id(original.__code__) not in call.functions:
        call.outliving = None
    call.functions[id(original.__code__)] = original
    return new


def nested(function: Any) -> Callable[..., Any]:
    """Give a function that was written inside a converted one, which other code may call too."""
    return _entry(function, function, _Options())


def _entry(function: Any, original: Any, options: _Options) -> Callable[..., Any]:
    def entered(*args: Any, **kwargs: Any) -> Any:
        # `%autoreload` replaces a function's attributes, but not its closure.
        (function, options), original = getattr(entered, _INNER), entered.__wrapped__  # type: ignore[attr-defined]
        token = CALL.set(Call()) if running() is None else None
        try:
            if token or original is not function:
                current().functions[id(original.__code__)] = original
            return _enter(current(), function, options, args, kwargs)
        finally:
            if token:
                CALL.reset(token)

    functools.update_wrapper(entered, original)
    setattr(entered, _INNER, (function, options))
    return plain_python(entered)


def _enter(call: Call, function: Any, own: _Options, args: tuple, kwargs: dict) -> Any:
    """Run a converted function for a caller that is not."""
    given = [*zip(function.__code__.co_varnames, args, strict=False), *kwargs.items()]
    given += [("args", args[len(given) - len(kwargs) :])]
    before = call.arguments, call.max_steps, call.checkpoints
    call.arguments, call.outliving = call.arguments + given, None
    call.max_steps = call.max_steps if own.max_steps is None else own.max_steps
    call.checkpoints = own.checkpoints or call.checkpoints
    try:
        if backend.loops.is_tracing():
            call.is_traced = True
            result = guarded(lambda: as_plain(function(*args, **kwargs), is_result=True))
        else:
            call.is_traced = call.is_traced or in_shape_inference()
            result = function(*args, **kwargs)
            result = (
                as_plain(result, is_result=True) if call.is_traced else with_every_gradient(result)
            )
        if call.written and result is None:
            aliases.check_lost_write(given, Storage(frozenset(call.written)))
        return result
    except Exception as error:
        if (ours := explained(error)) is None:
            raise
        raise ours from error
    finally:
        # An error that leaves here may pass through the traced code of others, such as a branch.
        (call.arguments, call.max_steps, call.checkpoints), call.raised = before, None


_ENTERED = _entry(lambda: None, lambda: None, _Options()).__code__
