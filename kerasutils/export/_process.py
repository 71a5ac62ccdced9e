"""Undoing what the converters do to the whole process, mostly as they are first imported."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

import numpy as np

from kerasutils._core.extras import NO_USAGE_DATA


@contextlib.contextmanager
def process_left_alone() -> Iterator[None]:
    modules, variables, generator = len(sys.modules), set(os.environ), np.random.get_state()
    # TensorFlow's converters configure logging for good, unless the root logger has a handler.
    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)  # It prints what Python prints when there is none.
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
        # Only after an import, since another thread may have drawn numbers or set variables too.
        if len(sys.modules) != modules:
            np.random.set_state(generator)  # jax2onnx draws its own examples from it.
            for name in set(os.environ) - variables - set(NO_USAGE_DATA):
                del os.environ[name]  # TensorFlow and torch set several for themselves.
