"""Living with other packages: their private names, marks, warnings and logs."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, TypeVar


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


Function = TypeVar("Function", bound=Callable[..., Any])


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
