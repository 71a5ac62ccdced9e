"""Calls from converted code. The user's own functions are converted, and all else is left alone.

`call` gives a function of no arguments, which the user's line then calls. So no frame of ours
stands between the two, for a traceback or for a function that looks at its caller.
"""

import builtins
import functools
import operator
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from kerasutils._autograph.runtime import aliases, lists
from kerasutils._autograph.runtime.boundary import as_plain, iterated, plain_arguments
from kerasutils._autograph.runtime.conditions import (
    as_bool,
    compared,
    is_dynamic,
    is_tensor,
    note_decision,
)
from kerasutils._autograph.runtime.context import running
from kerasutils._autograph.runtime.functions import as_helper, is_library_code
from kerasutils._autograph.runtime.numbers import (
    INT32,
    Number,
    as_number,
    is_size,
    operands,
    truncated,
)
from kerasutils._autograph.runtime.side_effects import check_iterator
from kerasutils._autograph.runtime.values import read, set_storage, storage_of
from kerasutils._compat.frames import is_from_tensorflow, is_library
from kerasutils._compat.keras_internals import is_keras_op
from kerasutils.backends import backend, owner_of

# What gives a view in NumPy, or in torch.
_VIEWS = {"reshape", "view", "ravel", "transpose", "permute", "swapaxes", "moveaxis", "squeeze"}
_VIEWS |= {"expand_dims", "unsqueeze", "broadcast_to", "flip", "split", "unstack", "diagonal"}
_JOINS = {"stack": lists.stacked, "array": lists.stacked, "convert_to_tensor": lists.stacked}
_JOINS |= dict.fromkeys(["concatenate", "concat", "cat"], lists.concatenated)
_READING_METHODS = {"copy", "count", "get", "index", "items", "keys", "values"}


def call(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    kind, is_traced = type(function), (state := running()) and state.is_traced
    if kind is not types.FunctionType or not is_library_code(id(function.__code__)):
        if not is_traced and issubclass(kind, keras.Layer):
            return partial(function, *arguments, **options)
        if (helper := _converted(function, kind)) is not None:
            return partial(helper, *arguments, **options)
        if function is int or function is float or function is bool:
            if arguments and is_tensor(arguments[0]):
                note_decision()
        elif arguments and (function is map or function is functools.reduce):
            arguments = (
                _converted(arguments[0], type(arguments[0])) or arguments[0],
                *arguments[1:],
            )
    if is_traced:
        return _while_traced(function, arguments, options)
    if getattr(function, "__name__", "") in _VIEWS:
        return partial(_viewing, function, *arguments, **options)
    return partial(function, *arguments, **options)


def call_unless_layer(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Call what is written as `x.call(...)`, which is left alone if `x` is a layer."""
    if isinstance(getattr(function, "__self__", None), keras.Layer):
        return _while_traced(function, arguments, options)
    return call(function, *arguments, **options)


def _converted(function: Any, kind: type) -> Any:
    if kind is types.FunctionType:
        return as_helper(function)
    if kind is types.MethodType:
        inner = _converted(function.__func__, type(function.__func__))
        return inner and types.MethodType(inner, function.__self__)
    if kind is partial and function is not min and function is not max:  # See `built_in`.
        return lambda *more, **options: call(
            function.func, *function.args, *more, **function.keywords | options
        )()
    method = None if isinstance(function, keras.Layer | type) else getattr(kind, "__call__", None)  # noqa: B004
    inner = as_helper(method) if type(method) is types.FunctionType else None
    return inner and types.MethodType(inner, function)


def _viewing(function: Any, /, *arguments: Any, **options: Any) -> Any:
    result = function(*arguments, **options)
    bases = (getattr(function, "__self__", None), *arguments[:1], *options.values())
    if (base := next(filter(ops.is_tensor, bases), None)) is not None:
        for view in result if isinstance(result, list | tuple) else [result]:
            if view is not base and ops.is_tensor(view):
                set_storage(view, storage_of(base).part())
    return result


def _while_traced(function: Any, arguments: tuple, options: dict) -> Callable[[], Any]:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, list | dict):
        return _container_method(function, owner, arguments, options)
    check_iterator(owner)
    if (answer := built_in(function, arguments, options)) is not None:
        return answer
    if (
        name in _JOINS
        and arguments
        and lists.has_traced_length(arguments[0])
        and _is_plain_join(name, arguments, options)
    ):
        return partial(_JOINS[name], *arguments, *options.values())
    if _keeps_python_values(function, owner):
        if function not in (isinstance, type, id):
            arguments = tuple(map(iterated, arguments))
    else:
        for x in (*arguments, *options.values()):
            check_iterator(x)
        arguments, options = plain_arguments(arguments, options)
    if name in _VIEWS:
        function = partial(_viewing, function)
    elif (state := running()) and state.room is not None and _gives_tensors(function, name):
        # Eagerly, `ops.minimum(size, 5)` is a tensor, so `max_steps` cuts a loop over it.
        return lambda: backend.ops.as_data(function(*arguments, **options))
    return partial(function, *arguments, **options)


def _gives_tensors(function: Any, name: str) -> bool:
    return (is_keras_op(function) and name not in ("shape", "size")) or is_from_tensorflow(function)


def _is_plain_join(name: str, arguments: tuple, options: dict) -> bool:
    has_axis = name not in ("array", "convert_to_tensor")
    return len(arguments) + len(options) <= 1 + has_axis and options.keys() <= {"axis", "dim"}


def _keeps_python_values(function: Any, owner: Any) -> bool:
    """Whether `function` is of the standard library, or makes one of the user's own objects."""
    is_method = owner is not None and not isinstance(owner, types.ModuleType)
    module = type(owner).__module__ if is_method else getattr(function, "__module__", None) or ""
    if isinstance(function, type) and not is_library(module):
        return not issubclass(function, keras.Layer)
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in ("logging", "warnings")


def _container_method(function: Any, owner: Any, arguments: tuple, options: dict) -> Callable:
    name = function.__name__
    if name not in _READING_METHODS:
        aliases.check_container(owner)
    for x in arguments:
        check_iterator(x) if name in ("extend", "update") else None
    if lists.has_traced_length(owner) and name == "reverse":
        return partial(owner.__setitem__, slice(None), lists.reversed_items(owner))
    is_at_front = name == "insert" and type(arguments[0]) is int and arguments[0] == 0
    if (
        lists.has_traced_length(owner)
        and not is_at_front
        and name not in ("append", "extend", "copy", "clear")
    ):
        lists.refuse(f"with `{name}`")
    return partial(function, *arguments, **options)


Answer = Callable[[], Any] | None


def _giving(value: Any) -> Answer:
    return lambda: value


def _length(x: Any) -> Answer:
    if lists.has_traced_length(x):
        return _giving(lists.length_of(x))
    is_own = is_tensor(x) and (owner_of(x) is backend.values or owner_of(x).is_variable(x))
    return _giving(backend.ops.of(ops.convert_to_tensor(x))[0]) if is_own and len(x.shape) else None


def _extreme(is_min: bool, *arguments: Any) -> Answer:
    if len(arguments) == 1:
        if not isinstance(arguments[0], list | tuple | types.GeneratorType):
            return None
        values = tuple(iterated(arguments[0]))
    else:
        values = arguments
    if not any(map(is_dynamic, values)):
        return functools.partial(min if is_min else max, values)
    return _giving(functools.reduce(functools.partial(_better, is_min), values))


def _better(is_min: bool, best: Any, other: Any) -> Any:
    if all(type(x) is int or is_size(x) for x in (best, other)):
        # The result stays a size, so that it can still bound a slice or a loop.
        shorter = backend.ops.smaller
        return shorter(best, other) if is_min else -shorter(-best, -other)
    pred = as_bool((operator.lt if is_min else operator.gt)(*compared(other, best)))
    return read(lists.selected(pred, other, best))


def _total(items: Any, start: Any = 0) -> Answer:
    if lists.has_traced_length(items):
        items = [
            ops.sum(lists.as_rows([x], "in a sum"), 0) if type(x) is lists.TracedItems else x
            for x in items
        ]
    values = list(iterated(items))
    if not any(type(x) is Number for x in (start, *values)):
        return functools.partial(sum, values, start)
    return _giving(
        functools.reduce(lambda a, b: operator.add(*operands("add", a, b)), values, start)
    )


def _as_python(kind: type, x: Any) -> Answer:
    """`int(x)` and `float(x)`, which take no gradient with them in Python either."""
    if is_size(x) and kind is int:
        return _giving(x)
    if type(x) is Number or is_size(x):
        number = as_number(x)
    elif is_tensor(x) and (owner_of(x).is_symbolic(x) or owner_of(x).is_variable(x)):
        note_decision()
        number = Number(ops.stop_gradient(backend.ops.to_scalar(x)), None, INT32)
    else:
        return None
    return _giving(truncated(number) if kind is int else Number(number.tensor, [float]))


def _is_instance(x: Any, kinds: Any) -> Answer:
    if type(x) is not Number:
        return None
    if len(answers := {issubclass(kind, kinds) for kind in x.kinds}) > 1:
        x.refuse("of one type")
    return _giving(answers.pop())


def _type(x: Any) -> Answer:
    if type(x) is Number and len(x.kinds) > 1:
        x.refuse("of one type")
    return _giving(x.kind) if type(x) is Number else None


# By the name of the function: what to call in its place, and with how many arguments.
_FORMS: dict[str, tuple[Callable[..., Answer], range]] = {
    "len": (_length, range(1, 2)),
    "min": (functools.partial(_extreme, True), range(1, 2**16)),
    "max": (functools.partial(_extreme, False), range(1, 2**16)),
    "sum": (_total, range(1, 3)),
    "bool": (lambda x: _giving(as_bool(x)), range(1, 2)),
    "int": (functools.partial(_as_python, int), range(1, 2)),
    "float": (functools.partial(_as_python, float), range(1, 2)),
    "isinstance": (_is_instance, range(2, 3)),
    "type": (_type, range(1, 2)),
    "reversed": (
        lambda x: _giving(lists.reversed_items(x)) if lists.has_traced_length(x) else None,
        range(1, 2),
    ),
    "list": (lambda x: _giving(list(x)) if lists.has_traced_length(x) else None, range(1, 2)),
    "tuple": (lambda x: _giving(tuple(x)) if lists.has_traced_length(x) else None, range(1, 2)),
}


def built_in(function: Any, arguments: tuple, options: dict) -> Answer:
    if function is print:
        return functools.partial(print, *as_plain(arguments), **options)
    # Looked up now, since `torch.export` puts its own `min` and `max` there while it runs.
    forms = (form for name, form in _FORMS.items() if function is getattr(builtins, name))
    form, counts = next(forms, (None, ()))
    return form(*arguments) if form and not options and len(arguments) in counts else None
