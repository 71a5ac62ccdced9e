"""Calls from converted code. The user's own functions are converted, and all else is left alone.

`call` gives a function of no arguments, which the user's line then calls. So no frame of ours
stands between the two, for a traceback or for a function that looks at its caller.
"""

import builtins
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import keras
from keras import ops

from kerasutils._autograph.runtime import aliases, lists, numbers, side_effects
from kerasutils._autograph.runtime.boundary import as_plain, iterated, plain_arguments
from kerasutils._autograph.runtime.conditions import (
    any_true,
    as_bool,
    binary,
    compared,
    is_dynamic,
    is_tensor,
    logical_and,
    logical_not,
    logical_or,
    note_decision,
    refuse_identity,
    same,
)
from kerasutils._autograph.runtime.context import ConversionError, current, running
from kerasutils._autograph.runtime.functions import as_helper, is_library_code
from kerasutils._autograph.runtime.numbers import Number, checked_size, is_size
from kerasutils._autograph.runtime.values import (
    Broadcast,
    elementwise,
    known_storage,
    read,
    resolved,
)
from kerasutils._compat.frames import caller_place, is_from_tensorflow, is_library
from kerasutils._compat.keras_internals import is_keras_op
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_name
from kerasutils.backends import backend, owner_of

# What gives a view in NumPy, or in torch.
_VIEWS = {"reshape", "view", "ravel", "transpose", "permute", "swapaxes", "moveaxis", "squeeze"}
_VIEWS |= {"expand_dims", "unsqueeze", "broadcast_to", "flip", "split", "unstack", "diagonal"}
_JOINS = {"stack": lists.stacked, "array": lists.stacked, "convert_to_tensor": lists.stacked}
_JOINS |= dict.fromkeys(["concatenate", "concat", "cat"], lists.concatenated)
_ELEMENTWISE = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "where", "negative"}
_ELEMENTWISE |= {"abs", "absolute", "square", "sqrt", "exp", "tanh", "sigmoid", "relu"}
_CASTS = ("cast", "array", "convert_to_tensor")
_MAX_QUANTIFIED = 1000  # A generator that is longer may have no end.


def call(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    if type(function) is types.FunctionType and is_library_code(id(function.__code__)):
        is_eager = (state := running()) and not state.is_traced
        if is_eager and function.__name__ not in _VIEWS:  # The commonest call: an op.
            return partial(function, *arguments, **options)
    return _call(function, arguments, options, False)


def call_for_effect(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Make a call whose result is dropped."""
    return _call(function, arguments, options, True)


def _call(function: Any, arguments: tuple, options: dict, is_statement: bool) -> Callable[[], Any]:
    kind, is_traced = type(function), (state := running()) and state.is_traced
    if kind is not types.FunctionType or not is_library_code(id(function.__code__)):
        if not is_traced and issubclass(kind, keras.Layer):
            return partial(function, *arguments, **options)
        if kind is partial and function is not min and function is not max:  # See `built_in`.
            more = (*function.args, *arguments), function.keywords | options
            return _call(function.func, *more, is_statement)
        if (helper := _converted(function, kind)) is not None:
            return partial(helper, *arguments, **options)
        if function is int or function is float or function is bool:
            if arguments and is_tensor(arguments[0]):
                note_decision()
        elif function is any or function is all:
            if len(arguments) == 1 and not options:
                return partial(_quantified, function is all, *arguments)
        elif arguments and (function is map or function is functools.reduce):
            arguments = partial(_call_now, arguments[0]), *arguments[1:]
    if is_traced:
        return _while_traced(function, arguments, options, is_statement)
    if getattr(function, "__name__", "") in _VIEWS:
        return partial(_viewing, function, *arguments, **options)
    return partial(function, *arguments, **options)


def _call_now(function: Any, *arguments: Any) -> Any:
    return call(function, *arguments)()


def call_unless_layer(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Call what is written as `x.call(...)`, which is left alone if `x` is a layer."""
    if isinstance(getattr(function, "__self__", None), keras.Layer):
        return _while_traced(function, arguments, options, False)
    return call(function, *arguments, **options)


def _converted(function: Any, kind: type) -> Any:
    if kind is types.FunctionType:
        return as_helper(function)
    if kind is types.MethodType:
        inner = _converted(function.__func__, type(function.__func__))
        return inner and types.MethodType(inner, function.__self__)
    method = None if isinstance(function, keras.Layer | type) else getattr(kind, "__call__", None)  # noqa: B004
    inner = as_helper(method) if type(method) is types.FunctionType else None
    return inner and types.MethodType(inner, function)


def _viewing(function: Any, /, *arguments: Any, **options: Any) -> Any:
    result = function(*arguments, **options)
    bases = (getattr(function, "__self__", None), *arguments[:1], *options.values())
    if (base := next(filter(ops.is_tensor, bases), None)) is not None:
        for view in result if isinstance(result, list | tuple) else [result]:
            if ops.is_tensor(view):
                aliases.note_view(view, base)
    return result


def _while_traced(function: Any, arguments: tuple, options: dict, is_statement: bool) -> Callable:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    state = current()
    if function is setattr or function is delattr:
        aliases.changing(*arguments[:2])
    if isinstance(owner, list | dict | set):
        return _watched(_container_method(function, owner, arguments, options), [owner])
    if state.snapshot is not None:
        state.snapshot.check_call(function, arguments, options, is_statement)
    if (answer := built_in(function, arguments, options)) is not None:
        return answer
    if _joins_traced_list(name, arguments, options):
        return partial(_JOINS[name], *arguments, *options.values())
    is_op = is_keras_op(function)
    if (is_op or function is abs) and name in _ELEMENTWISE and Broadcast in map(type, arguments):
        return partial(elementwise, lambda *x: call(function, *x, **options)(), *arguments)
    if is_op and name in _CASTS and (tensor := _as_float(*arguments, **options)) is not None:
        return lambda: tensor
    if name.startswith("assign") and isinstance(owner, keras.Variable):
        aliases.check_copy(owner)
    if _keeps_python_values(function, owner):
        prepared = resolved if function in (isinstance, type, id) else iterated
        arguments = tuple(map(prepared, arguments))
    elif name != "reshape" or {Number, Broadcast} & set(map(type, _held(arguments, options))):
        arguments, options = plain_arguments(arguments, options)  # `reshape` checks sizes itself.
    if name in _VIEWS:
        function = partial(_viewing, function)
    elif state.max_steps is not None and _gives_tensors(function, name):
        # Eagerly, `ops.minimum(size, 5)` is a tensor, so `max_steps` cuts a loop over it.
        return lambda: backend.ops.as_data(function(*arguments, **options))
    run = partial(function, *arguments, **options)
    if is_op or function is getattr(builtins, name, None):
        return run
    return _watched(run, _held(owner, arguments, options))


def _as_float(x: Any = None, dtype: Any = None, *others: Any, **options: Any) -> Any:
    """Cast a traced number to a float at once. As a tensor, an int would have only 32 bits."""
    is_wide = type(x) is Number or id(x) in current().wide_sizes
    if not (is_wide and dtype is not None and keras.backend.is_float_dtype(dtype)):
        return None
    return numbers.as_number(x).to(backend.runtime.nearest_dtype(dtype_name(dtype)))


def _held(*values: Any) -> Iterator[Any]:
    return (x for _, x in heap.walk([("", values)], heap.held_as_values))


def _watched(run: Callable[[], Any], objects: Iterable[Any]) -> Callable[[], Any]:
    """Have a call refused if it changes an object that a traced statement may have copied."""
    copies = [
        (x, side_effects.contents_of(x)) for x in objects if known_storage(x) and not is_tensor(x)
    ]

    def checked() -> Any:
        result = run()
        for x, before in copies:
            if side_effects.has_changed(x, before):
                aliases.check_copy(x)
        return result

    return checked if copies else run


def _gives_tensors(function: Any, name: str) -> bool:
    return (is_keras_op(function) and name not in ("shape", "size")) or is_from_tensorflow(function)


def _joins_traced_list(name: str, arguments: tuple, options: dict) -> bool:
    has_axis = name not in ("array", "convert_to_tensor")
    is_plain = len(arguments) + len(options) <= 1 + has_axis and options.keys() <= {"axis", "dim"}
    return name in _JOINS and is_plain and any(map(lists.has_traced_length, arguments[:1]))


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
    if (snapshot := current().snapshot) is not None:
        snapshot.is_from_outside(owner)
    for x in arguments if name in ("extend", "update") else ():
        side_effects.check_iterator(x)
    if lists.has_traced_length(owner):
        if name == "reverse":
            return partial(owner.__setitem__, slice(None), lists.reversed_items(owner))
        is_at_front = name == "insert" and type(arguments[0]) is int and arguments[0] == 0
        if not (is_at_front or name in ("append", "extend", "copy", "clear")):
            lists.refuse(f"with `{name}`")
    return partial(function, *arguments, **options)


# The built-in functions that Python would decide while tracing. None leaves the call to Python.

Answer = Callable[[], Any] | None


def _giving(value: Any) -> Answer:
    return lambda: value


def _length(x: Any) -> Answer:
    if lists.has_traced_length(x):
        return _giving(lists.length_of(x))
    is_own = is_tensor(x) and (owner_of(x) is backend.values or owner_of(x).is_variable(x))
    return _giving(backend.ops.of(ops.convert_to_tensor(x))[0]) if is_own and len(x.shape) else None


def _extreme(is_min: bool, *arguments: Any) -> Answer:
    if len(arguments) == 1 and is_tensor(x := arguments[0]) and [*map(type, x.shape)] == [int]:
        values = tuple(backend.ops.unstack(ops.convert_to_tensor(x)))
    elif len(arguments) == 1:
        if not isinstance(arguments[0], list | tuple | types.GeneratorType):
            return None
        values = tuple(iterated(arguments[0]))
    else:
        values = arguments
    if not any(map(is_dynamic, values := tuple(map(resolved, values)))):
        return partial(min if is_min else max, values)
    return _giving(functools.reduce(partial(_better, is_min), values))


def _better(is_min: bool, best: Any, other: Any) -> Any:
    if all(type(x) is int or is_size(x) for x in (best, other)):
        # The result stays a size, so that it can still bound a slice or a loop.
        shorter, best, other = backend.ops.smaller, checked_size(best), checked_size(other)
        return shorter(best, other) if is_min else -shorter(-best, -other)
    pred = as_bool((operator.lt if is_min else operator.gt)(*compared(other, best)))
    return read(lists.selected(pred, other, best))


def _total(name: str, items: Any, start: Any) -> Answer:
    if lists.has_traced_length(items) and name == "add":
        items = [
            ops.sum(lists.as_rows([x], "in a sum"), 0) if type(x) is lists.TracedItems else x
            for x in items
        ]
    values = list(iterated(items))
    if not any(is_dynamic(x) or type(x) is Broadcast for x in (start, *values)):
        return partial(sum if name == "add" else math.prod, values, start=start)
    function = getattr(operator, name)
    return _giving(functools.reduce(lambda a, b: binary(name, function, a, b)(), values, start))


def _as_number(x: Any) -> Any:
    """Give a traced scalar as a Python number, which takes no gradient with it. Or give None."""
    if type(x := resolved(x)) is Number or is_size(x):
        return numbers.as_python(numbers.as_number(x))
    owner = owner_of(x)
    if is_tensor(x) and (owner.is_symbolic(x) or (owner.is_variable(x) and current().is_traced)):
        note_decision()
        return Number(ops.stop_gradient(backend.ops.to_scalar(x)))
    return None


def _int(x: Any) -> Answer:
    if is_size(x):
        return _giving(x)
    return None if (number := _as_number(x)) is None else _giving(numbers.truncated(number))


def _float(x: Any) -> Answer:
    if (number := _as_number(x)) is None:
        return None
    tensor = numbers.stored(number, numbers.dtype_for(float, number.range))
    return _giving(Number(tensor, [float], number.range))


def item(x: Any) -> Callable[[], Any]:
    """Give `x.item()`."""
    if (number := _as_number(x)) is not None:
        return lambda: x if is_size(x) else number
    if not is_tensor(x):
        return call(x.item)
    note_decision()
    return ops.convert_to_numpy(x).item


def quantify(function: Any, items: Iterator[tuple]) -> Callable[[], Any]:
    """Call what is named `any` or `all` on a generator of each item's filter and value."""
    if function is not any and function is not all:
        return call(function, (value() for test, value in items if not test or test()))

    def decides(test: Any, value: Callable) -> Any:
        answer = logical_not if function is all else as_bool
        return logical_and(not test or as_bool(test()), lambda: answer(value()))

    def run() -> Any:
        is_decided, traced = False, 0
        for test, value in items:
            if (is_decided := logical_or(is_decided, partial(decides, test, value))) is True:
                break
            traced = _counted_item(traced, is_decided)
        return logical_not(is_decided) if function is all else is_decided

    return run


def _counted_item(traced: int, answer: Any) -> int:
    if traced > _MAX_QUANTIFIED:
        raise ConversionError(
            f"The `any` or `all` at {caller_place()} has over {_MAX_QUANTIFIED} items that only a "
            "tensor can stop. Stack them, and use `keras.ops.any` or `keras.ops.all`."
        )
    return traced + (traced > 0 or type(answer) is Number)


def _quantified(is_all: bool, items: Any) -> Any:
    """Give `any` or `all` of something that is no generator expression."""
    if is_tensor(items) and len(items.shape) == 1:
        return as_bool((ops.all if is_all else ops.any)(ops.cast(items, "bool")))

    def answers() -> Iterable[Any]:
        traced = 0
        for x in iterated(items):
            yield (answer := logical_not(x) if is_all else as_bool(x))
            traced = _counted_item(traced, answer) if isinstance(items, Iterator) else 0

    is_decided = any_true(answers())
    return logical_not(is_decided) if is_all else is_decided


def _is_instance(x: Any, kinds: Any) -> Answer:
    if type(x) is not Number:
        return None
    if len(answers := {issubclass(kind, kinds) for kind in x.kinds}) > 1:
        x.refuse("of one type")
    return _giving(answers.pop())


def _type(x: Any) -> Answer:
    if type(x) is Number and len(x.kinds) > 1:
        x.refuse("of one type")
    return _giving(*x.kinds) if type(x) is Number else None


def _identity(x: Any) -> None:
    if (storage := known_storage(x)) and len(storage.buffers) > 1:
        refuse_identity()


def _of_sizes(function: Callable, *arguments: Any) -> Answer:
    if function is abs or len(arguments) != 2:
        return partial(function, *map(numbers.as_number, arguments))
    names = ["pow"] if function is pow else ["floordiv", "mod"]
    results = tuple(numbers.size_arithmetic(name, *arguments) for name in names)
    return _giving(results[0] if function is pow else results)


def _of_traced_list(function: Callable, x: Any) -> Answer:
    return _giving(function(x)) if lists.has_traced_length(x) else None


# By the name of the function: what to call in its place, and with how many arguments.
_FORMS: dict[str, tuple[Callable[..., Answer], range]] = {
    "len": (_length, range(1, 2)),
    "min": (partial(_extreme, True), range(1, 2**16)),
    "max": (partial(_extreme, False), range(1, 2**16)),
    "sum": (lambda items, start=0: _total("add", items, start), range(1, 3)),
    "bool": (lambda x: _giving(as_bool(x)), range(1, 2)),
    "int": (_int, range(1, 2)),
    "float": (_float, range(1, 2)),
    "isinstance": (_is_instance, range(2, 3)),
    "type": (_type, range(1, 2)),
    "id": (_identity, range(1, 2)),
    "vars": (lambda x: partial(vars, aliases.check_copy(x)), range(1, 2)),
    "reversed": (partial(_of_traced_list, lists.reversed_items), range(1, 2)),
    "list": (partial(_of_traced_list, list), range(1, 2)),
    "tuple": (partial(_of_traced_list, tuple), range(1, 2)),
}


def built_in(function: Any, arguments: tuple, options: dict) -> Answer:
    if function is operator.is_ or function is operator.is_not:
        return partial(as_bool if function is operator.is_ else logical_not, same(*arguments))
    if id(function) in map(id, (abs, pow, divmod)) and any(map(numbers.is_open_size, arguments)):
        return _of_sizes(function, *arguments)
    if function is math.prod and len(arguments) == 1 and not options:
        return _total("mul", *arguments, 1)
    if function is print:
        return partial(print, *as_plain(arguments), **options)
    # Looked up now, since `torch.export` puts its own `min` and `max` there while it runs.
    forms = (form for name, form in _FORMS.items() if function is getattr(builtins, name))
    form, counts = next(forms, (None, ()))
    return form(*arguments) if form and not options and len(arguments) in counts else None
