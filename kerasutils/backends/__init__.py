"""What all features need from a framework. Internal: nothing here is public API.

Two questions are kept apart. `backend` is the active Keras backend, which makes new tensors, traces
and exports. `owner_of(x)` looks at one value, which may come from any framework.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any, TypeVar

import keras

if TYPE_CHECKING:
    from kerasutils.backends.portable.checks import Checks
    from kerasutils.backends.portable.control import Control
    from kerasutils.backends.portable.loops import Loops
    from kerasutils.backends.portable.ops import Ops
    from kerasutils.backends.portable.runtime import Runtime, Values

FRAMEWORKS = ("tensorflow", "jax", "torch")
Part = TypeVar("Part")


class _Part:
    """Imports a part on first use: `backend.ops` is the class `Ops` of the framework's `ops.py`."""

    def __init__(self, file: str | None) -> None:
        self._file = file

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, backend: "Backend", owner: type) -> Any:
        module = importlib.import_module(f"{__name__}.{backend.folder}.{self._file or self._name}")
        part = getattr(module, self._name.title())()
        setattr(backend, self._name, part)  # Later reads find it without coming here.
        return part


def _part(file: str | None = None) -> Any:
    return _Part(file)


class Backend:
    """The parts of one framework. Those in `portable/` define and document each interface."""

    values: "Values" = _part("runtime")
    runtime: "Runtime" = _part()
    ops: "Ops" = _part()
    control: "Control" = _part()
    checks: "Checks" = _part()
    loops: "Loops" = _part()

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._features: dict[type, Any] = {}

    def part(self, portable: type[Part]) -> Part:
        """Give this framework's form of a class from a feature's `portable.py`.

        That is the subclass of the same name in the feature's `_tensorflow`, `_jax` or `_torch`.
        """
        if portable not in self._features:
            kind, feature = portable, portable.__module__.rpartition(".")[0]
            if self.folder in FRAMEWORKS:
                kind = getattr(importlib.import_module(f"{feature}._{self.folder}"), kind.__name__)
            self._features[portable] = kind()
        return self._features[portable]


_BACKENDS = {folder: Backend(folder) for folder in (*FRAMEWORKS, "portable")}
backend = _BACKENDS.get(keras.backend.backend(), _BACKENDS["portable"])
_frameworks: dict[type, Backend] = {}


def owner_of(value: object) -> "Values":
    """Give the `values` part of the framework that `value` comes from."""
    return (_frameworks.get(type(value)) or framework_of(value)).values


def framework_of(value: object) -> Backend:
    """Give the backend whose framework defines the type of `value`, or else the portable one."""
    if (kind := type(value)) not in _frameworks:
        # Keras's variables inherit from their framework's classes but do not behave like them.
        bases = () if isinstance(value, keras.Variable) else kind.__mro__
        packages = (str(base.__module__).partition(".")[0].removesuffix("lib") for base in bases)
        found = (name for name in packages if name in FRAMEWORKS and name in sys.modules)
        _frameworks[kind] = _BACKENDS[next(found, "portable")]
    return _frameworks[kind]


def backend_for(x: object) -> Backend:
    """Give the backend that computes with `x`: TensorFlow in `tf.data`, and else the active one."""
    framework = framework_of(x)
    is_in_tf_data = framework.folder == "tensorflow" and framework is not backend
    return framework if is_in_tf_data and framework.values.is_symbolic(x) else backend
