"""What pytest and IPython do to a function before we see it. Neither has a public way to ask.

tests/autograph/test_source.py checks both.
"""

import ast
import types

from kerasutils._compat.upstream import private_names_of

_REWRITER = "@pytest_ar"  # The name under which a test module imports the module that rewrote it.


def rewrite_asserts_as_in(
    code: types.CodeType, module_names: dict, tree: ast.Module, text: str
) -> None:
    """Do to `tree` what pytest did to the source of `code`, if `code` is from a test module."""
    if _REWRITER in module_names and any(isinstance(x, ast.Assert) for x in ast.walk(tree)):
        with private_names_of("pytest", ">=8,<10"):
            rewrite = module_names[_REWRITER].rewrite_asserts
        config = getattr(module_names.get("__loader__"), "config", None)
        rewrite(tree, text.encode(), code.co_filename, config)


def has_temporary_class(code: types.CodeType) -> bool:
    """Whether `%autoreload` has compiled a method in a class of its own, which `super` uses."""
    return code.co_qualname.startswith("__autoreload_class__.") and "__class__" in code.co_freevars
