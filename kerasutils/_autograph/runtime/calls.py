"""Calls from converted code. The user's own functions are converted, and all else is left alone.

`call` gives a function of no arguments, which the user's line then calls. So no frame of ours
stands between the two, for a traceback or for a function that looks at its caller.
"""

import builtins
import contextlib
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.runtime import arrays, conditions, lists, numbers, values
from kerasutils._autograph.runtime.arrays import Array
from kerasutils._autograph.runtime.conditions import as_bool, binary, is_dynamic, logical_not
from kerasutils._autograph.runtime.context import ConversionError, current, running
from kerasutils._autograph.runtime.functions import as_helper, is_library_code, is_users, nested
from kerasutils._autograph.runtime.items import VIEWS, changing, check_copy, note_views
from kerasutils._autograph.runtime.numbers import Number, Packed, is_size
from kerasutils._autograph.runtime.values import Mixed, has_traced_length, is_tensor, iterated
from kerasutils._compat.frames import caller_place, is_from_tensorflow, is_library
from kerasutils._compat.keras_internals import is_keras_op
from kerasutils._compat.patching import swapped
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_name
from kerasutils._core.contents import LOGGING, Change, contents_of
from kerasutils.backends import backend, owner_of

_JOINS = {"stack": lists.stacked, "array": lists.stacked, "convert_to_tensor": lists.stacked}
_JOINS |= dict.fromkeys(["concatenate", "concat", "cat"], lists.concatenated)
_ELEMENTWISE = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "where", "negative"}
_ELEMENTWISE |= {"abs", "absolute", "square", "sqrt", "exp", "tanh", "sigmoid", "relu"}
_CASTS = ("cast", "array", "convert_to_tensor")
# These look into no item of what they are given.
_SHALLOW = {"dict", "enumerate", "id", "isinstance", "iter", "len", "list", "next", "replace"}
_SHALLOW |= {"reversed", "tuple", "type", "zip", "_asdict", "_make", "_replace"}
_MAX_QUANTIFIED = 1000  # A generator that is longer may have no end.


def call(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    if type(function) is types.FunctionType and is_library_code(id(function.__code__)):
        is_plain = (state := running()) and not (state.is_traced or state.written)
        if is_plain and function.__name__ not in VIEWS:  # The commonest call: an op.
            return partial(function, *arguments, **options)
    return _call(function, arguments, options, False)


def call_for_effect(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Make a call whose result is dropped."""
    return _call(function, arguments, options, True)


def call_unless_layer(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Call what is written as `x.call(...)`, which is left alone if `x` is a layer."""
    is_layers = isinstance(getattr(function, "__self__", None), keras.Layer)
    if is_layers and not _holds_number(arguments, options):
        return _while_traced(function, arguments, options, False)
    return call(function, *arguments, **options)


def _call(function: Any, arguments: tuple, options: dict, is_statement: bool) -> Callable[[], Any]:
    # `torch.export` puts a `partial` in the place of `min` and `max` while it runs.
    if type(function) is partial and function is not min and function is not max:
        more = (*function.args, *arguments), function.keywords | options
        return _call(function.func, *more, is_statement)
    if (helper := _converted(function)) is not None:
        return partial(helper, *arguments, **options)
    is_cast = function is int or function is float or function is bool
    if is_cast or function is min or function is max:
        for x in filter(is_tensor, arguments):
            current().is_traced |= owner_of(x).is_symbolic(x)  # As under torch's `vmap`.
            if is_cast:
                conditions.note_decision()
    elif (function is any or function is all) and len(arguments) == 1 and not options:
        return _quantify_items(function, *arguments)
    elif arguments and (function is map or function is functools.reduce):
        arguments = partial(_call_now, arguments[0]), *arguments[1:]
    if (state := current()).is_traced:
        if initializer := _initializer_of(function):
            return partial(_constructed, function, initializer, arguments, options)
        return _while_traced(function, arguments, options, is_statement)
    run = partial(function, *arguments, **options)
    if (state.written and not is_statement) or getattr(function, "__name__", "") in VIEWS:
        return _then(run, _view_noter(function, arguments, options))
    return run


def _initializer_of(kind: Any) -> Any:
    """Give the converted `__init__` of a class whose objects are made in the usual way."""
    is_usual = isinstance(kind, type) and type(kind).__call__ is type.__call__
    return is_usual and kind.__new__ is object.__new__ and _converted(kind.__init__)


def _constructed(kind: type, initializer: Callable, arguments: tuple, options: dict) -> Any:
    new: Any = object.__new__(kind)
    initializer(new, *arguments, **options)
    return new


def with_properties(x: Any) -> Any:
    """Give what to read an attribute of `x` from. While tracing, a property is converted too."""
    is_traced = (state := running()) and state.is_traced
    return _Properties(x) if is_traced and heap.has_attributes(x) else x


class _Properties(tuple):
    def __new__(cls, x: Any) -> Any:
        return super().__new__(cls, [x])

    def __getattribute__(self, name: str) -> Any:
        (x,) = self
        member = getattr(type(x), name, None)
        if type(member) is property and (getter := _converted(member.fget)):
            with contextlib.suppress(AttributeError):  # Python then tries `__getattr__`.
                return getter(x)
        is_stored = name in getattr(x, "__dict__", ()) or inspect.ismemberdescriptor(member)
        return getattr(x if is_stored or callable(member) else values.used(x), name)


def _call_now(function: Any, *arguments: Any) -> Any:
    return call(function, *arguments)()


def _converted(function: Any) -> Any:
    if (kind := type(function)) is types.FunctionType:
        return None if is_library_code(id(function.__code__)) else as_helper(function)
    if kind is types.MethodType:
        inner = _converted(function.__func__)
        return inner and types.MethodType(inner, function.__self__)
    method = None if issubclass(kind, keras.Layer | type) else getattr(kind, "__call__", None)  # noqa: B004
    inner = as_helper(method) if type(method) is types.FunctionType else None
    return inner and types.MethodType(inner, function)


def _then(run: Callable[[], Any], *steps: Any) -> Callable[[], Any]:
    """Have the result of `run` go through those of `steps` that are not None."""
    if not (steps := tuple(filter(None, steps))):
        return run
    return lambda: functools.reduce(lambda result, step: step(result), steps, run())


def _view_noter(function: Any, arguments: tuple, options: dict) -> Callable[[Any], Any] | None:
    given = getattr(function, "__self__", None), *arguments, *options.values()
    noter = partial(note_views, getattr(function, "__name__", ""), given)
    return noter if any(map(ops.is_tensor, given)) else None


def _while_traced(function: Any, arguments: tuple, options: dict, is_statement: bool) -> Callable:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if type(owner) is Array:
        return partial(function, *arguments, **options)
    given = options
    if function is setattr or function is delattr:
        changing(*arguments[:2])
    if isinstance(owner, list | dict | set):
        return _then(_container_method(function, owner, arguments, options), _copy_check([owner]))
    state = current()
    check = state.snapshot and state.snapshot.check_call(function, arguments, options, is_statement)
    if (answer := _own_answer(function, name, arguments, options)) is not NotImplemented:
        return lambda: answer
    if name.startswith("assign") and isinstance(owner, keras.Variable):
        check_copy(owner)
    if _keeps_python_values(function, owner):
        if name not in ("abs", "isinstance", "type", "id"):
            arguments = tuple(map(iterated, arguments))
        if name not in _SHALLOW and not _is_plain_record(function):
            values.hidden_from(owner, arguments, options)
        elif name not in ("isinstance", "type", "id"):
            list(map(values.used, (*arguments, *options.values())))
        is_record = hasattr(function, "__dataclass_fields__") or hasattr(function, "_fields")
        if isinstance(function, type) and not (is_record or is_library(function.__module__)):
            arguments = tuple(map(values.resolved, arguments))  # It may compute with them.
            options = {key: values.resolved(x) for key, x in options.items()}
    else:
        values.hidden_from(function, arguments, options)
        _check_numbers_for(function, arguments, options)
        kinds = map(type, values.held(arguments, options)) if name == "reshape" else [Number]
        if {Number, Mixed, Array}.intersection(kinds):  # `reshape` checks sizes itself.
            arguments, options = values.plain_arguments(arguments, options)
    run: Any = partial(function, *arguments, **options)
    if isinstance(function, keras.Layer):
        run = _with_numbers(run, {key: x for key, x in given.items() if _holds_number(x)})
    is_op = is_keras_op(function)
    # Eagerly, `ops.minimum(size, 5)` is a tensor, so `max_steps` cuts a loop over it.
    gives_data = (is_op and name not in ("shape", "size")) or is_from_tensorflow(function)
    is_reader = is_op or function is getattr(builtins, name, None)
    return _then(
        run,
        check,
        gives_data and state.max_steps is not None and backend.ops.as_data,
        name in VIEWS and _view_noter(function, arguments, options),
        not is_reader and _copy_check(values.held(owner, arguments, options)),
    )


def _holds_number(*xs: Any) -> bool:
    """Whether `xs` hold a run-time number that would be one of Python's own in an eager call."""
    return any(type(x) is Number and x.kinds <= {*numbers.KINDS} for x in values.held(*xs))


def _with_numbers(run: partial, options: dict) -> Callable[[], Any]:
    """Convert the user's sublayer too, and give it its numbers. Keras gets tensors for them."""
    layer: Any = run.func
    if not options or (converted := _converted(type(layer).call)) is None:
        return run
    state, original = current(), layer.call

    @functools.wraps(original)
    def call(*arguments: Any, **given: Any) -> Any:
        if running() is not state:  # Another thread's.
            return original(*arguments, **given)
        return nested(converted)(layer, *arguments, **given | options)

    return swapped(layer, "call", call)(run)


def _check_numbers_for(function: Any, arguments: tuple, options: dict) -> None:
    """Refuse to hand over a tensor for a number or an array, where that would change the answer."""
    parts, package = values.held(arguments, options), heap.package_of_value(function)
    name = getattr(function, "__name__", "")
    if package == "numpy":
        # Some would compute in 32 bits by a tensor's methods, and these two would say False.
        is_compared = name in ("array_equal", "array_equiv")
        if any(
            isinstance(x, Packed) or (is_compared and owner_of(x).is_symbolic(x)) for x in parts
        ):
            raise ConversionError(
                f"The line {caller_place()} gives `np.{name}` a value that is known only at run "
                "time. Use `keras.ops`, or apply it to the whole array before you index that."
            )
    elif isinstance(function, types.FunctionType | types.MethodType):
        wrapper = heap.package_of(getattr(function, "__globals__", {}))
        is_own = wrapper == package or wrapper in sys.stdlib_module_names
        if is_own and is_users(function) and _holds_number(parts):
            raise ConversionError(
                f"The line {caller_place()} gives `{name}` a Python number that is known only at "
                "run time, but that function cannot be converted. Pass `keras.ops.array` of it."
            )


def _is_plain_record(kind: Any) -> bool:
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "_fields")
    return (is_record and not hasattr(kind, "__post_init__")) or kind is types.SimpleNamespace


def _copy_check(objects: Iterable[Any]) -> Callable[[Any], Any] | None:
    """Have a call refused if it changes an object that a traced statement may have copied."""
    copied = (x for x in objects if values.known_storage(x) and not is_tensor(x))
    contents = [Change("x", x, contents_of(x)) for x in copied]

    def check(result: Any) -> Any:
        for change in filter(Change.changed_keys, contents):
            check_copy(change.target)
        return result

    return check if contents else None


def _keeps_python_values(function: Any, owner: Any) -> bool:
    """Whether `function` is of the standard library, or makes one of the user's own objects."""
    is_method = owner is not None and not isinstance(owner, types.ModuleType)
    module = getattr(function, "__module__", None) or ""
    if is_method and module != "collections":  # That defines the methods of a user's named tuple.
        module = type(owner).__module__
    if isinstance(function, type) and not is_library(module):
        return not issubclass(function, keras.Layer)
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in LOGGING and function is not print


def _container_method(function: Any, owner: Any, arguments: tuple, options: dict) -> Callable:
    name = function.__name__
    if (snapshot := current().snapshot) is not None:
        snapshot.is_from_outside(owner)
        for x in arguments if name in ("extend", "update") else ():
            snapshot.check_iterator(x)
    if isinstance(owner, set) or name in ("count", "index", "remove", "sort", "fromkeys"):
        values.hidden_from(owner, arguments)
    if has_traced_length(owner):
        if name == "reverse":
            return partial(owner.__setitem__, slice(None), lists.reversed_items(owner))
        is_at_front = name == "insert" and type(arguments[0]) is int and arguments[0] == 0
        if not (is_at_front or name in ("append", "extend", "copy", "clear")):
            values.refuse_list(f"with `{name}`")
    return partial(function, *arguments, **options)


# The calls that we answer ourselves while tracing. `NotImplemented` leaves one to its function.


def _own_answer(function: Any, name: str, arguments: tuple, options: dict) -> Any:
    count, is_op = len(arguments), is_keras_op(function)
    if name in _JOINS and count and has_traced_length(arguments[0]):
        has_axis = name not in _CASTS and options.keys() <= {"axis", "dim"}
        if count + len(options) <= 1 + has_axis:
            return _JOINS[name](*arguments, *options.values())
    if is_op and name in _ELEMENTWISE and any(map(values.has_shape, arguments)):
        return values.elementwise(lambda *x: call(function, *x, **options)(), *arguments)
    if count and isinstance(x := arguments[0], Packed) and function is vars(np).get(name):
        name = {"amax": "max", "amin": "min"}.get(name, name)
        if name in ("shape", "ndim", "size"):
            return getattr(x if type(x) is Array else np.int8(), name)
        if name in (*arrays.METHODS, "reshape", "copy") and hasattr(x, name):
            return getattr(x, name)(*arguments[1:], **options)
    if count and name in ("isinstance", "type", "isscalar", "is_tensor") and not is_users(function):
        return _about_type(function, *arguments)
    if is_op and name in _CASTS:
        return _as_float(*arguments, **options)
    for (module, known), (answer, counts) in _BUILT_INS.items():
        if function is getattr(module, known) and not options and count in counts:
            return answer(*arguments)
    return NotImplemented


def _as_float(x: Any = None, dtype: Any = None, *others: Any, **options: Any) -> Any:
    """Cast a traced number to a float at once. As a tensor, an int would have only 32 bits."""
    is_wide = type(x) is Number or id(x) in current().wide_sizes
    if not (is_wide and dtype is not None and keras.backend.is_float_dtype(dtype)):
        return NotImplemented
    return numbers.as_number(x).to(backend.runtime.nearest_dtype(dtype_name(dtype)))


def _length(x: Any) -> Any:
    if has_traced_length(x):
        return lists.length_of(x)
    x = x.tensor if type(x) is Array and x.ndim else values.resolved(x)
    is_own = is_tensor(x) and (owner_of(x) is backend.values or owner_of(x).is_variable(x))
    is_sized = is_own and len(x.shape)
    return backend.ops.shape(ops.convert_to_tensor(x))[0] if is_sized else NotImplemented


def _extreme(is_min: bool, x: Any, *others: Any) -> Any:
    if others:
        items = [x, *others]
    elif is_tensor(x) and [*map(type, x.shape)] == [int]:
        items = list(backend.ops.unstack(ops.convert_to_tensor(x)))
    else:
        items = list(iterated(x))
    if not any(map(is_dynamic, items)):
        return (min if is_min else max)(items)
    return functools.reduce(partial(_better, is_min), items)


def _better(is_min: bool, best: Any, other: Any) -> Any:
    if all(type(x) is int or is_size(x) for x in (best, other)):
        # The result stays a size, so that it can still bound a slice or a loop.
        smaller, (best, other) = backend.ops.min_size, map(numbers.checked_size, (best, other))
        return smaller(best, other) if is_min else -smaller(-best, -other)
    pred = as_bool(binary(operator.lt if is_min else operator.gt, other, best)())
    return values.read(lists.selected(pred, other, best))


def _total(function: Callable, items: Any, start: Any) -> Any:
    if has_traced_length(items) and function is operator.add:
        is_run = lambda x: type(x) is values.TracedItems  # noqa: E731
        items = [ops.sum(lists.as_rows([x], "in a sum"), 0) if is_run(x) else x for x in items]
    if not any(map(is_dynamic, (start, *(items := list(iterated(items)))))):
        return (sum if function is operator.add else math.prod)(items, start=start)
    return functools.reduce(lambda a, b: binary(function, a, b)(), items, start)


def _as_number(convert: Callable[[Number], Any], x: Any) -> Any:
    """Give a traced scalar as a Python number, which takes no gradient with it."""
    if type(x) is Array:
        x = x.scalar()
    if type(x) is Mixed:
        exact = numbers.as_number(x.number)
        x = lists.selected(x.is_number, exact, _as_number(lambda y: y, values.resolved(x)))
    if type(x) is Number or is_size(x):
        is_kept = is_size(x) and convert is not _float  # It can still make a shape.
        return x if is_kept else convert(numbers.as_python(numbers.as_number(x)))
    owner = owner_of(x)
    if is_tensor(x) and (owner.is_symbolic(x) or (owner.is_variable(x) and current().is_traced)):
        conditions.note_decision()
        return convert(Number(ops.stop_gradient(backend.ops.to_scalar(x))))
    return NotImplemented


def _float(x: Number) -> Number:
    return Number(numbers.stored(x, numbers.dtype_for(float, x.range)), [float], x.range)


def item(x: Any) -> Callable[[], Any]:
    """Give `x.item()`."""
    if (number := _as_number(lambda y: y, x)) is not NotImplemented:
        return lambda: number
    if not is_tensor(x):
        return call(x.item)
    conditions.note_decision()
    return ops.convert_to_numpy(x).item


def _about_type(ask: Callable, x: Any, *others: Any) -> Any:
    """Answer a question such as `isinstance`, if it has one answer on every path."""
    if type(x) is Array:
        return ask(x.example(), *others)
    if type(x) not in (Number, Mixed):
        return NotImplemented
    kinds = numbers.kinds_of(x if type(x) is Number else numbers.as_number(x.number))
    examples = [kind(1) for kind in kinds] + [x.tensor] * (type(x) is Mixed)
    if len(answers := {ask(example, *others) for example in examples}) > 1:
        x.refuse("of one type") if type(x) is Number else values.refuse_mixed(x, "asks the type of")
    return answers.pop()


def _identity(x: Any) -> int:
    if type(x) is Mixed or ((storage := values.known_storage(x)) and len(storage.buffers) > 1):
        conditions.refuse_identity()
    return id(x)


def _of_sizes(answer: Callable, *arguments: Any) -> Any:
    return answer(*arguments) if any(map(numbers.is_open_size, arguments)) else NotImplemented


def _of_traced_list(answer: Callable, x: Any) -> Any:
    return answer(x) if has_traced_length(x) else NotImplemented


def _divmod(a: Any, b: Any) -> tuple:
    return numbers.size_arithmetic("floordiv", a, b), numbers.size_arithmetic("mod", a, b)


# What answers each function, and for how many arguments.
_BUILT_INS: dict[tuple[Any, str], tuple[Callable, Any]] = {
    (builtins, "len"): (_length, [1]),
    (builtins, "min"): (partial(_extreme, True), range(1, sys.maxsize)),
    (builtins, "max"): (partial(_extreme, False), range(1, sys.maxsize)),
    (builtins, "sum"): (lambda items, start=0: _total(operator.add, items, start), [1, 2]),
    (math, "prod"): (lambda items: _total(operator.mul, items, 1), [1]),
    (builtins, "bool"): (as_bool, [1]),
    (builtins, "int"): (partial(_as_number, numbers.truncated), [1]),
    (builtins, "float"): (partial(_as_number, _float), [1]),
    (builtins, "abs"): (partial(_of_sizes, lambda x: abs(numbers.as_number(x))), [1]),
    (builtins, "pow"): (partial(_of_sizes, partial(numbers.size_arithmetic, "pow")), [2]),
    (builtins, "divmod"): (partial(_of_sizes, _divmod), [2]),
    (builtins, "id"): (_identity, [1]),
    (operator, "is_"): (conditions.same, [2]),
    (operator, "is_not"): (lambda a, b: logical_not(conditions.same(a, b)), [2]),
    (builtins, "vars"): (lambda x: vars(check_copy(x)), [1]),
    (builtins, "reversed"): (partial(_of_traced_list, lists.reversed_items), [1]),
    (builtins, "list"): (partial(_of_traced_list, list), [1]),
    (builtins, "tuple"): (partial(_of_traced_list, tuple), [1]),
}


def quantify(function: Any, items: Iterable[tuple]) -> Callable[[], Any]:
    """Call what is named `any` or `all` on a generator of each item's filter and value."""
    if function is not any and function is not all:
        return call(function, (value() for test, value in items if not test or test()))
    decides = logical_not if function is all else as_bool

    def answer(test: Any, value: Callable) -> Any:
        return conditions.logical_and(not test or as_bool(test()), lambda: decides(value()))

    def run() -> Any:
        is_decided, traced = False, 0
        for test, value in items:
            is_decided = conditions.logical_or(is_decided, partial(answer, test, value))
            if is_decided is True:
                break
            if (traced := traced + (is_decided is not False)) > _MAX_QUANTIFIED:
                raise ConversionError(
                    f"The `any` or `all` at {caller_place()} has over {_MAX_QUANTIFIED} items that "
                    "only a tensor can stop. Stack them for `keras.ops.any` or `keras.ops.all`."
                )
        return decides(is_decided)

    return run


def _quantify_items(function: Any, items: Any) -> Callable[[], Any]:
    """Give `any` or `all` of something that is no generator expression."""
    if is_tensor(items) and len(items.shape) == 1:
        return partial(as_bool, (ops.all if function is all else ops.any)(ops.cast(items, "bool")))
    return quantify(function, ((None, lambda x=x: x) for x in iterated(items)))
