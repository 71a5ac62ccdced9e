"""The likely cause of an error and its fix, for checks and exports. Without evidence, none."""

import re
from typing import Any, NamedTuple

from kerasutils._probing.errors import chain_of, reason_of, user_frames
from kerasutils.backends import owner_of


class Advice(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"Likely cause: {self.cause}\nFix: {self.fix}"


MADE_IN_CALL = Advice(
    "a layer or a weight is made inside `call`.",
    "make layers in `__init__` and weights in `build`, and keep them in attributes.",
)
INCOMPLETE_CONFIG = Advice(
    "`get_config` leaves out an argument of `__init__`, or `from_config` does not rebuild one.",
    'return `{**super().get_config(), "argument": self.argument}` for every argument. Pass layers '
    "through `keras.saving.serialize_keras_object`, and back in `from_config`.",
)
NOT_BUILT = Advice(
    "a sublayer is not built yet when the file is loaded, so its weights have nowhere to go.",
    "call each sublayer's `build` in the layer's own `build`.",
)
DATA_DEPENDENT_SIZE = Advice(
    "a size depends on the values of a tensor, as in `x[mask]`, `x[:n]`, `ops.nonzero` or "
    "`ops.repeat`. A compiled shape may not.",
    "use `kerasutils.compress` or `kerasutils.repeat_each`, which pad to a known size and say "
    "which items are real.",
)
_BRANCH_FIX = (
    "decorate the function with `kerasutils.autograph`, or use `smart_cond` or `smart_while`. To "
    "fail on bad values, use `error_if`."
)
_NEEDS_BOOL = r"TracerBoolConversion|as a Python `bool`|guard on data-dependent"
_LEAK = r"UnexpectedTracer|is out of scope|cannot be accessed from here"

# The first whose patterns are all found in the error is given.
_BY_WORDS = {
    (r"guard on data-dependent",): Advice(
        "Python needs the value of a tensor, as an `if` does, or a size that depends on one.",
        f"{_BRANCH_FIX} For `x[mask]` and its like, use `compress` or `repeat_each`.",
    ),
    (_NEEDS_BOOL,): Advice(
        "a Python `if` or `while` needs the value of a tensor, which a trace does not have.",
        _BRANCH_FIX,
    ),
    (
        r"NonConcreteBooleanIndex|[Ss]lice (entries|indices) must (be|have) static"
        r"|size argument of jnp\.\w+ must be static|total number of repeats must be static",
    ): DATA_DEPENDENT_SIZE,
    (r"ConcretizationType", r"jnp\.(arange|bincount|unique|compress)"): DATA_DEPENDENT_SIZE,
    (r"Shapes must be 1D sequences of concrete values", r"Tracer"): DATA_DEPENDENT_SIZE,
    (
        r"Reverse-mode differentiation does not work for lax.while|requires a fixed tensor list",
    ): Advice(
        "a stock loop, such as `keras.ops.while_loop`, has no gradient once it is compiled.",
        "loop with `kerasutils.smart_while` or `kerasutils.smart_scan`.",
    ),
    (_LEAK, r"traced for (while|scan|fori)|FuncGraph\(name=\w*while"): Advice(
        "the body of a stock loop writes a variable, draws or adds a loss, and that leaks.",
        "loop with `kerasutils.smart_while` or `kerasutils.smart_scan`, which carry all three.",
    ),
    (_LEAK, r"traced for (cond|switch)|FuncGraph\(name=\w*(cond|case)"): Advice(
        "a branch of a stock conditional writes a variable, draws or adds a loss, and that leaks.",
        "branch with `kerasutils.smart_cond` or `kerasutils.layers.Cond`.",
    ),
    (r"you should only use seeded random ops",): Advice(
        "a random draw has no `SeedGenerator`, so a compiled step could not advance it.",
        "make a `keras.random.SeedGenerator` in `__init__`, and pass it as `seed`.",
    ),
    (
        r"Tracer(Array|Integer)Conversion|ConcretizationType|Cannot convert a symbolic tf.Tensor"
        r"|Tensor' object has no attribute 'numpy'|call numpy\(\) on Tensor that requires grad",
    ): Advice(
        "`call` hands a tensor to NumPy or to Python, which need its value.",
        "compute with `keras.ops`.",
    ),
    (
        r"No gradient defined|gradient registry has no entry|Differentiation rule for"
        r"|derivative for .* is not implemented|do(es)? not support JVP",
    ): Advice(
        "an op has no gradient on this backend.",
        "use another op, put its input through `ops.stop_gradient`, or use `ops.custom_gradient`.",
    ),
    (
        r"of (half|bfloat16) is not in the list of allowed|Unsupported dtype (Half|BFloat16)"
        r"|does not accept dtype b?float16",
    ): Advice(
        "an op does not take half precision.",
        'cast its input to "float32", and its result back to `self.compute_dtype`.',
    ),
    (r"gradient_tape/\S*cond/gradients\S* .*must be a compile-time constant",): Advice(
        "under XLA, a stock conditional such as `keras.ops.cond` has no gradient once sizes vary.",
        "branch with `kerasutils.smart_cond`.",
    ),
    (r"must be statically known for adaptive pooling",): Advice(
        "Keras cannot trace adaptive pooling on TensorFlow once a size varies.",
        "mark window `i` of `n` with `(ops.arange(size) >= i * size // n) & (ops.arange(size) * n "
        "< (i + 1) * size)`, where `size` is `dim_size(x, axis)`, and reduce over that mask.",
    ),
    (r"OpKernel for XLA|unsupported operations when trying to compile",): Advice(
        "an op has no XLA kernel.",
        "use another op, or set `self.supports_jit = False`, so that Keras does not use XLA.",
    ),
    (r"cannot add new elements of state|only supports singleton tf.Variables",): MADE_IN_CALL,
    (r"__init__\(\) got an unexpected keyword argument '(name|trainable|dtype)'",): Advice(
        "`__init__` does not take the arguments that every layer's config holds.",
        "give it `**kwargs`, and call `super().__init__(**kwargs)`.",
    ),
    (r"Unrecognized keyword arguments passed to",): Advice(
        "`get_config` holds an entry that `__init__` does not take.",
        "leave out of the config whatever `__init__` works out for itself.",
    ),
    (r"__init__\(\) missing \d+ required|must override `get_config",): INCOMPLETE_CONFIG,
    (r"was never built|variables, but received 0|has not yet been built",): NOT_BUILT,
}
# These words point to a cause only where one trace must serve every size.
_IN_EXPORTS = {
    (r"InconclusiveDimension|ncompatible shapes|Cannot concatenate",): Advice(
        "the model takes only some sizes, or Python compares a dynamic one.",
        "if it takes only sizes such as multiples of 32, declare them in `sizes`. To branch on a "
        "size, compare `dim_size` in `smart_cond`.",
    ),
    (r"specialized it to be a constant",): Advice(
        "a layer uses a dynamic size as a Python number.",
        "read it with `shape_list` or `dim_size`, or fix that axis by naming it None in "
        "`dynamic_axes`.",
    ),
}


def cause_of(error: BaseException, *, is_export: bool = False) -> Advice | None:
    reason = reason_of(error)
    names = [frame.f_locals for frame, _ in user_frames(error)]
    if "None" in reason:
        for name, value in (item for each in names for item in each.items()):
            if name == "mask" and _is_list_of_none(value):
                return Advice(
                    f"with several inputs and no mask, `mask` arrives as {value}, and not as None.",
                    "test each entry, as in `mask is None or mask[0] is None`.",
                )
    flags = [each.get("training") for each in names]
    if re.search(_NEEDS_BOOL, reason) and any(owner_of(x).is_symbolic(x) for x in flags):
        return Advice(
            "a Python `if training:`, here or in a sublayer, has no value to go by.",
            "branch with `kerasutils.in_train_phase`, and give sublayers True or False there.",
        )
    if is_export:  # A converter may wrap the telling error in one of its own, or the reverse.
        reason = " ".join(f"{type(each).__name__} {each}" for each in chain_of(error))
    for signs, advice in (_BY_WORDS | _IN_EXPORTS if is_export else _BY_WORDS).items():
        if all(re.search(sign, reason) for sign in signs):
            return advice
    return None


def _is_list_of_none(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list | tuple) and bool(items) and all(x is None for x in items)
