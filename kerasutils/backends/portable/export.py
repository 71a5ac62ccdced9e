"""The ways in which a backend writes each kind of file, best first."""

from kerasutils.backends.types import Writer


class Export:
    saved_model: tuple[Writer, ...] = ()
    onnx: tuple[Writer, ...] = ()
    torch_program: tuple[Writer, ...] = ()
