"""Ignoring another package's warnings and logs, in a way that several threads may use at once."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any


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
