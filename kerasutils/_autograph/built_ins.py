"""The built-in functions that Python would settle while the function is being traced.

Each is used only where something may be traced, and gives None to leave the call to Python.
"""

import builtins
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from keras import ops

from kerasutils._autograph import runs
from kerasutils._autograph.arithmetic import operands, truncated
from kerasutils._autograph.comparisons import compared, is_dynamic
from kerasutils._autograph.conditions import as_bool, is_tensor, note_decision
from kerasutils._autograph.crossing import iterated, released
from kerasutils._autograph.numbers import INT32, Number, as_number, is_size
from kerasutils._autograph.values import read
from kerasutils.backends import backend, owner_of

Answer = Callable[[], Any] | None


def _giving(value: Any) -> Answer:
    return lambda: value


def _length(x: Any) -> Answer:
    if runs.has_run(x):
        return _giving(runs.length_of(x))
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
    return read(runs.selected(pred, other, best))


def _total(items: Any, start: Any = 0) -> Answer:
    if runs.has_run(items):
        items = [
            ops.sum(runs.as_rows([x], "in a sum"), 0) if type(x) is runs.Run else x for x in items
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
        lambda x: _giving(runs.reversed_items(x)) if runs.has_run(x) else None,
        range(1, 2),
    ),
    "list": (lambda x: _giving(list(x)) if runs.has_run(x) else None, range(1, 2)),
    "tuple": (lambda x: _giving(tuple(x)) if runs.has_run(x) else None, range(1, 2)),
}


def built_in(function: Any, arguments: tuple, options: dict) -> Answer:
    if function is print:
        return functools.partial(print, *released(arguments), **options)
    # Looked up now, since `torch.export` puts its own `min` and `max` there while it runs.
    forms = (form for name, form in _FORMS.items() if function is getattr(builtins, name))
    form, counts = next(forms, (None, ()))
    return form(*arguments) if form and not options and len(arguments) in counts else None
