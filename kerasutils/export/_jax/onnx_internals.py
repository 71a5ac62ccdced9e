"""Every use of jax2onnx's undocumented parts: it has no other way to take a new operator."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from kerasutils._compat.patching import swapped
from kerasutils._compat.upstream import private_names_of, require
from kerasutils.backends import onnx_ops
from kerasutils.backends.types import Tensor
from kerasutils.export._onnx.files import SUPPORTED, require_converter

_operator = Primitive("kerasutils_operator")
_operator.multiple_results = True
_operator.def_abstract_eval(lambda *inputs, name, results, options: list(results))
_disguise = Primitive("kerasutils_disguise")
_disguise.multiple_results = True
_disguise.def_abstract_eval(lambda *inputs, results, reveal: list(results))


def record(
    name: str, inputs: list[Tensor], results: list[onnx_ops.Result], options: dict[str, Any]
) -> list[Tensor]:
    """Trace one of our operators."""
    avals = tuple(jax.core.ShapedArray(tuple(sizes), np.dtype(dtype)) for sizes, dtype in results)
    return _operator.bind(*inputs, name=name, results=avals, options=tuple(options.items()))


def disguised(equation: Any, *inputs: Tensor) -> list[Tensor]:
    """Trace an op that jax2onnx converts as usual, but does not see when it looks around."""

    def reveal(disguise: Any) -> Any:
        return disguise.replace(primitive=equation.primitive, params=equation.params)

    return _disguise.bind(*inputs, results=tuple(y.aval for y in equation.outvars), reveal=reveal)


class _Revealer:
    def __init__(self, plugins: dict[str, Any], guess_key: str) -> None:
        self._plugins, self._guess_key = plugins, guess_key

    def lower(self, context: Any, disguise: Any) -> None:
        equation = disguise.params["reveal"](disguise)
        self._plugins[equation.primitive.name].lower(context, equation)
        for y in equation.outvars:
            context.get_value_for_var(y).meta.pop(self._guess_key, None)


class _Plugin:
    def lower(self, context: Any, equation: Any) -> None:
        ir, params = require("onnx_ir", "onnx"), equation.params
        outputs = [context.get_value_for_var(y) for y in equation.outvars]
        node = ir.node(
            params["name"],
            [context.get_value_for_var(x) for x in equation.invars],
            dict(params["options"]),
            domain=onnx_ops.DOMAIN,
            outputs=outputs,
        )
        context.add_node(node)
        for variable, value in zip(equation.outvars, outputs, strict=True):
            context.bind_value_for_var(variable, value)


@contextlib.contextmanager
def converting_our_operators() -> Iterator[None]:
    require_converter("jax2onnx")
    with private_names_of("jax2onnx", SUPPORTED["jax2onnx"]):
        from jax2onnx.plugins import plugin_system
        from jax2onnx.plugins._loop_extent_meta import AXIS0_OVERRIDE_META_KEY

        plugins, has_all = plugin_system.PLUGIN_REGISTRY, plugin_system._already_imported_plugins
        # It would import its plugins for Flax and Equinox too, and those build example models.
        if not has_all:
            folder = Path(plugin_system.__file__).with_name("jax")
            plugin_system._import_tree(folder, "jax2onnx.plugins.jax")
    plugins[_disguise.name] = _Revealer(plugins, AXIS0_OVERRIDE_META_KEY)
    plugins[_operator.name] = _Plugin()
    try:
        with swapped(plugin_system, "_already_imported_plugins", True):
            yield
    finally:
        del plugins[_operator.name], plugins[_disguise.name]
