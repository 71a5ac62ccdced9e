"""Living with other packages: their private names, marks, warnings and logs, and their absence."""

import contextlib
import importlib
import logging
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import keras

Function = TypeVar("Function", bound=Callable[..., Any])


@contextlib.contextmanager
def private_names_of(package: str, tried: str) -> Iterator[None]:
    """Look up private names in this context. `tried` is the range of versions that have them."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        # The module first: `keras-nightly` and `tensorflow-cpu` install it under another name.
        found = getattr(sys.modules.get(package), "__version__", None) or version(package)
        raise ImportError(
            f"kerasutils needs a private name that {package} {found} does not have "
            f'({error}). Upgrade kerasutils, or run `pip install "{package}{tried}"`.'
        ) from error


def private_name(path: str, tried: str) -> Any:
    """Look up "package.module:name" now. If it has moved, only the code that uses it will fail."""
    try:
        with private_names_of(re.split("[.:]", path)[0], tried):
            return pkgutil.resolve_name(path)
    except ImportError as error:
        return _Moved(error)


class _Moved:
    """Stands for a private name that was not found, and raises whenever it is used."""

    def __init__(self, error: ImportError) -> None:
        self._error = error

    def _fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(*self._error.args) from self._error.__cause__

    __call__ = __instancecheck__ = __eq__ = __bool__ = _fail

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Tools such as `doctest` look for these on every object.
            raise AttributeError(name)
        self._fail()


def plain_python(function: Function) -> Function:
    """Have TensorFlow's AutoGraph call `function` as written, also in `tf.data` on any backend.

    This is what `tf.autograph.experimental.do_not_convert` does, without a wrapper's call cost.
    """
    function.__dict__["autograph_info__"] = None
    return function


@contextlib.contextmanager
def ignoring_warnings(pattern: str = "") -> Iterator[None]:
    """Ignore the warnings whose text starts with a match of `pattern`, or all of them.

    `warnings.catch_warnings` puts back the whole list of filters that it found. When two threads
    overlap, one then loses its filter early and the other's stays for ever. This adds one entry and
    takes one away.
    """
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(pattern, re.IGNORECASE), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `warnings.resetwarnings` has emptied the list.
            filters.remove(entry)


@contextlib.contextmanager
def ignoring_logs(logger: str, words: str) -> Iterator[None]:
    """Drop what the named logger says with these words."""

    def is_news(record: logging.LogRecord) -> bool:
        return words not in record.getMessage()

    logging.getLogger(logger).addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_news)


# onnxruntime and OpenVINO send usage data unless these are set. OpenVINO reads its own again at
# each message, so they stay set.
NO_USAGE_DATA = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    if extra in ("onnx", "openvino"):  # A converter may import a runtime by itself.
        for switch in NO_USAGE_DATA:
            os.environ.setdefault(switch, "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        lighter = f", or the lighter `onnx-{keras.backend.backend()}`" if extra == "onnx" else ""
        raise ImportError(
            f"This needs `{module}`, which comes with the `{extra}` extra of kerasutils{lighter}. "
            f'In the checkout, run `pip install ".[{extra}]"`.'
        ) from error
