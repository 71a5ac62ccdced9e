"""The values of a sketch, in which one run of a body or a branch stands for all its runs."""

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.trace import current_trace


def unknown(tensors: Flat) -> Flat:
    """Keep constants from being folded. A counter at 0 would hide what later steps do."""
    if not backend.loops.is_tracing():
        return tensors
    return [x if (y := backend.control.hide(x)) is x else keep_mask(y, x) for x in tensors]


def entangled(tensors: Flat) -> Flat:
    """Make results unknown, and show an enclosing route that each may follow from the others."""
    region, tensors = current_trace().region, unknown(tensors)
    if region is None or not region.routed_as or in_shape_inference() or not tensors:
        return tensors
    return list(map(keep_mask, backend.control.together(tensors), tensors))
