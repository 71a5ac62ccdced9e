"""Every framework has the same parts, and the target of a trace nests."""

import inspect

import pytest

from kerasutils.backends import Backend, backend
from kerasutils.backends.trace import current_target, targeting


def public_names(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize("name", inspect.get_annotations(Backend))
def test_a_part_adds_nothing_to_its_interface(name):
    interface, part = type(getattr(Backend("portable"), name)), getattr(backend, name)
    assert isinstance(part, interface)
    assert public_names(part) == public_names(interface)


def test_a_target_nests_and_is_restored():
    with targeting(is_export=True):
        with pytest.raises(ZeroDivisionError), targeting(is_onnx=True):
            1 / (current_target().is_export - current_target().is_onnx)
        assert (current_target().is_export, current_target().is_onnx) == (True, False)
    assert not current_target().is_export
