"""Reading the Python stack: whose code a frame runs, and which layers are running."""

import contextlib
import dis
import linecache
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import keras

_LIBRARIES = {
    *("absl", "h5py", "jax", "jax2onnx", "jaxlib", "keras", "kerasutils", "ml_dtypes", "numpy"),
    *("ai_edge_litert", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "openvino", "optree"),
    *("tensorflow", "tf2onnx", "torch"),
    *sys.stdlib_module_names,
}
_LAYER_METHODS = {"__call__", "add_loss", "build", "call", "stateless_call"}


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}"


def is_library(module: str | None) -> bool:
    """Whether a module belongs to Python, a framework or kerasutils, and so is not the user's."""
    return (module or "").partition(".")[0] in _LIBRARIES


def is_from_tensorflow(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("tensorflow.")


def module_of(frame: FrameType) -> str:
    if name := frame.f_globals.get("__name__"):
        return name
    # The frames that JAX makes up for a traceback have no module, only a file.
    for name in _LIBRARIES:
        folders = tuple(getattr(sys.modules.get(name), "__path__", ()))
        if frame.f_code.co_filename.startswith(folders):
            return name
    return ""


def frames(skip: int = 0) -> Iterator[FrameType]:
    """Give the frames from the caller outwards, without the first `skip`."""
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def instruction_of(frame: FrameType) -> str:
    """Name the instruction that `frame` is running, such as "CALL"."""
    operations = frame.f_code.co_code[: frame.f_lasti + 1 : 2].rstrip(b"\0")  # Zeros are caches.
    return dis.opname[operations[-1]]


def is_hidden_by_profiler() -> bool:
    """Whether a profiler that is written in C is running. It could not be put back afterwards."""
    return not isinstance(sys.getprofile(), FunctionType | None)


@contextlib.contextmanager
def profiling(hook: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    """Tell `hook` of each call and return in this thread, as `sys.setprofile` does."""
    if is_hidden_by_profiler():
        yield
        return
    outer: Any = sys.getprofile()
    sys.setprofile((lambda *event: (outer(*event), hook(*event))) if outer else hook)
    try:
        yield
    finally:
        sys.setprofile(outer)


def caller_place() -> str:
    """Give the file and line of the nearest caller outside kerasutils."""
    frame = next(f for f in frames() if module_of(f).partition(".")[0] != "kerasutils")
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_place() -> str:
    """Likewise, for the nearest caller outside every library, such as that of `load_model`."""
    frame = next((f for f in frames() if not is_library(module_of(f))), None)
    return caller_place() if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def layer_methods() -> Iterator[tuple[keras.Layer, str]]:
    """Give each running layer with the method that it is in, innermost first."""
    for frame in frames():
        code = frame.f_code
        name = code.co_name.removeprefix("tf__")  # TensorFlow's AutoGraph renames what it rewrites.
        if name in _LAYER_METHODS and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, keras.Layer):
                yield owner, name


def running_method() -> str:
    """Name the method that the innermost running layer is in, or give "" if none runs."""
    return next((name for _, name in layer_methods()), "")


def running_layers() -> tuple[keras.Layer, ...]:
    """Give the layers whose calls have begun and not ended, outermost first."""
    return tuple(reversed({id(layer): layer for layer, _ in layer_methods()}.values()))
