"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs `{module}`, which comes with the `{extra}` extra of kerasutils. In the "
            f'checkout, run `pip install ".[{extra}]"`.'
        ) from error
