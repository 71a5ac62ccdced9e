"""Exporting one case, and judging the file by what its runtime answers. The check has no say."""

import contextlib
import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

import kerasutils as ku
from tests.export.runtimes import SUFFIXES
from tests.export.sweep import cases
from tests.export.sweep.inputs import EMPTY, FAR_OUT, KINDS, MAY_BE_REFUSED, NOT_FINITE, SHORT
from tests.export.sweep.serving import serve_apart
from tests.helpers import BACKEND, to_numpy, to_tensors

RIGHT, REFUSED, WRONG = "right", "refused", "approved and wrong"
MISSED = "refused, though Keras's own export is right"
ABSENT = "does not run on this backend"
# On these, Keras's own export ends the process with a segmentation fault.
_ENDS_KERAS_EXPORT = {("torch", "image.affine_transform")}


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Subject(keras.Model):
    """A case as a model, from a flat list of tensors to another."""

    def __init__(self, case):
        super().__init__()
        self.function = case.function
        self.pack = functools.partial(keras.tree.pack_sequence_as, case.arguments)
        self.specs = lambda: keras.tree.flatten(case.arguments)

    def build(self, _):
        pass

    def call(self, tensors):
        options = {"training": False} if isinstance(self.function, keras.Layer) else {}
        outputs = self.function(*self.pack(list(tensors)), **options)
        return [keras.ops.convert_to_tensor(y) for y in keras.tree.flatten(outputs)]

    def draw(self, kind):
        return [spec.draw(kind, seed) for seed, spec in enumerate(self.specs())]

    def answer(self, arrays):
        """Give the outputs, or None if the model has none for these arrays."""
        with contextlib.suppress(Exception):  # Each op and backend has its own.
            return [to_numpy(y) for y in self([to_tensors(x) for x in arrays])]
        return None


def judge(name: str, format: str, folder: Path) -> Outcome:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        keras.utils.set_random_seed(0)
        model, path = Subject(cases.make(name)), folder / f"model{SUFFIXES[format]}"
        if model.answer(example := model.draw("example")) is None:
            return Outcome(ABSENT)
        axes = [
            {i: n if isinstance(n, str) else None for i, n in enumerate(spec.shape)}
            for spec in model.specs()
        ]
        try:
            ku.export_model(model, path, example, format=format, dynamic_axes=axes)
        except ValueError as error:
            has_peer = format == "onnx" and (BACKEND, name) not in _ENDS_KERAS_EXPORT
            is_missed = has_peer and _keras_is_right(model, path)
            return Outcome(MISSED if is_missed else REFUSED, " ".join(str(error).split()))
        fault = _first_fault(model, path)
        return Outcome(WRONG, fault) if fault else Outcome(RIGHT)


def _keras_is_right(model, path):
    signature = [
        keras.InputSpec(spec.dtype, [None if isinstance(n, str) else n for n in spec.shape])
        for spec in model.specs()
    ]
    try:
        model.export(str(path), "onnx", verbose=False, input_signature=[signature])
    except Exception:  # Each converter has its own.
        return False
    return not _first_fault(model, path, [*KINDS, *SHORT])  # Ours is refused for those too.


def _first_fault(model, path, kinds=KINDS):
    batches = {kind: model.draw(kind) for kind in kinds}
    if (served := serve_apart(path, batches)) is None:
        return "It ends the process that serves it."
    for kind, arrays in batches.items():
        if isinstance(actual := served[kind], str):
            if kind == "ordinary" and model.answer(arrays) is not None:
                return f"It fails on ordinary inputs: {actual}"
        elif fault := _difference(model, kind, arrays, actual):
            return f"On {kind} inputs, {fault}."
    return ""


def _difference(model, kind, arrays, actual):
    if (expected := model.answer(arrays)) is None or all(map(_is_spoiled, actual)):
        return "" if expected is None or kind != "ordinary" else "it gives only NaN"
    # Where a few roundings of the input move the answer, as for the sine of 1e8, any answer goes.
    nudged = [x * np.float32(1 + 4e-7) if x.dtype.kind == "f" else x for x in arrays]
    others = (model.answer(nudged) if kind in FAR_OUT else None) or expected
    for got, wanted, other in zip(actual, expected, others, strict=True):
        if not got.shape == wanted.shape == other.shape:
            return f"it gives the shape {got.shape}, not {wanted.shape}"
        is_fine = _agree(got, wanted) | ~_agree(other, wanted, 0.1)
        if kind in FAR_OUT:  # The model may have overflowed where the file need not.
            is_fine |= ~np.isfinite(wanted)
        if kind in (*NOT_FINITE, *EMPTY, *MAY_BE_REFUSED):
            is_fine |= np.isnan(got)
        if not (is_fine := is_fine | (~np.isfinite(got) & ~np.isfinite(wanted))).all():
            return f"it gives {got[~is_fine][0]}, not {wanted[~is_fine][0]}"
    return ""


def _agree(got, wanted, share=1.0):
    if wanted.dtype.kind in "biu":
        return np.asarray(got == wanted)
    usual = np.median(np.abs(wanted[np.isfinite(wanted)])) if np.isfinite(wanted).any() else 0
    return np.isclose(got, wanted, 1e-3 * share, 1e-4 * share * max(usual, 1), equal_nan=True)


def _is_spoiled(y):
    """Whether it is what a failed `error_if` gives, where the runtime cannot raise."""
    return y.size and (y != y if y.dtype.kind not in "iu" else y == np.iinfo(y.dtype).min).all()
