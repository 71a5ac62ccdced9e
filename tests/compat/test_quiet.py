import warnings

import pytest

from kerasutils._compat.upstream import ignoring_warnings


def test_only_the_named_warning_is_ignored_and_only_inside():
    with ignoring_warnings("a b|c"):
        warnings.warn("A b, and more", stacklevel=1)
        with pytest.raises(UserWarning):
            warnings.warn("b", stacklevel=1)
    with pytest.raises(UserWarning):
        warnings.warn("A b, and more", stacklevel=1)


def test_contexts_may_end_in_any_order_as_those_of_two_threads_do():
    before, first, second = list(warnings.filters), ignoring_warnings("a"), ignoring_warnings("a")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    warnings.warn("a", stacklevel=1)
    second.__exit__(None, None, None)
    assert warnings.filters == before
