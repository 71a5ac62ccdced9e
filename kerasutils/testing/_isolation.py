"""Running a check so that it neither depends on the state of the process nor changes it."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np

from kerasutils._compat.keras_internals import global_state_restored
from kerasutils._compat.upstream import ignoring_warnings
from kerasutils.backends import backend
from kerasutils.backends.trace import Purpose, tracing
from kerasutils.testing.portable import Harness

# All threads share the generators and JAX's settings, so checks take turns.
_TURN = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, and put all global state back afterwards."""
    seed %= 2**32
    with _TURN:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with global_state_restored(), backend.part(Harness).seeded(seed):
                random.seed(seed)
                np.random.seed(seed)
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Like `seeded`, and keep the caller's warning filters from deciding the outcome."""
    with (
        seeded(seed),
        backend.part(Harness).checking(),
        ignoring_warnings(),
        tracing(purpose=Purpose.CHECK),
    ):
        yield
