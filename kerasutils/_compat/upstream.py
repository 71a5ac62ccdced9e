"""One error for every private name of another package that has moved."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.metadata import version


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
