"""Every use of JAX's private API. tests/backends/test_private_apis.py fails if one moves."""

# The only check on symbolic sizes that waits for the real ones. It has no public name.
from jax._src.export.shape_poly import shape_assertion

__all__ = ["shape_assertion"]
