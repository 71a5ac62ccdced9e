"""Opening an ONNX, LiteRT or OpenVINO file with its runtime, on the CPU.

The check opens them in a process of their own, since a runtime may crash or never return. That
process runs this file as a script, so the file imports nothing of Keras or kerasutils.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
# Takes the inputs by name and in order, and the names of all the outputs. Gives flat outputs.
Run = Callable[[Arrays, Sequence[str]], list[np.ndarray]]

METADATA_KEY = "kerasutils"
METADATA_FILE = f"{METADATA_KEY}.json"
DIGEST_KEY = f"{METADATA_KEY}_weights"


class Artifact(NamedTuple):
    """An export that its runtime has opened."""

    run: Run
    inputs: dict[str, tuple[int | None, ...]]  # With None for a dynamic size.
    outputs: Sequence[str]  # Empty if the format does not name them.
    metadata: str | None
    is_reentrant: bool = False  # Whether several threads may be in `run` at once.
    reset: Callable[[], None] = lambda: None  # Puts back the state that the file keeps inside.
    close: Callable[[], None] = lambda: None  # Ends its process, and any call that is running.
    run_by_default: Run | None = None  # With the runtime's defaults, if here those may differ.


class Crash(RuntimeError):
    """The runtime ended its process, or did not return."""


def static_sizes(sizes: Sequence[Any]) -> tuple[int | None, ...]:
    """Read a runtime's shape, in which a dynamic size is -1, None, a name or a symbol."""
    return tuple(size if type(size) is int and size >= 0 else None for size in sizes)


def load_onnx(path: Path) -> Artifact:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions, so they need no log.
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the suffix.
    if __name__ == "__main__":  # The check runs beside the live model, so it saves memory.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # And its cores.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return Artifact(
        lambda arrays, outputs: session.run(list(outputs), arrays),
        {port.name: static_sizes(port.shape) for port in session.get_inputs()},
        [port.name for port in session.get_outputs()],
        session.get_modelmeta().custom_metadata_map.get(METADATA_KEY),
        is_reentrant=True,
    )


def load_litert(path: Path) -> Artifact:
    from ai_edge_litert.interpreter import Interpreter

    content, metadata = path.read_bytes(), None
    runner = functools.cache(lambda: Interpreter(model_content=content).get_signature_runner())

    def run(arrays: Arrays, outputs: Sequence[str]) -> list[np.ndarray]:
        try:
            return list(map(runner()(**arrays).__getitem__, outputs))
        except Exception:
            runner.cache_clear()  # An interpreter may not recover from an error.
            raise

    ports = runner().get_input_details().items()
    inputs = {name: static_sizes(port["shape_signature"].tolist()) for name, port in ports}
    if METADATA_FILE.encode() in content:  # So that a cut archive is an error.
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            metadata = archive.read(METADATA_FILE).decode()
    return Artifact(run, inputs, list(runner().get_output_details()), metadata)


def openvino_weights(path: Path) -> Path:
    """Give the file beside `path`. Only ".xml" is replaced, or `m.v1` and `m.v2` would share it."""
    return path.with_name(f"{path.name.removesuffix('.xml')}.bin")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_openvino(path: Path) -> Artifact:
    import openvino

    if not (weights := openvino_weights(path)).exists():
        weights = path.with_suffix(".bin")  # Where earlier releases put them.
    core, key = openvino.Core(), "INFERENCE_PRECISION_HINT"
    model, default = core.read_model(path, weights), core.get_property("CPU", key).get_type_name()
    compiled = functools.cache(lambda precision: core.compile_model(model, "CPU", {key: precision}))

    def fact(name: str) -> str | None:
        return model.get_rt_info(name).astype(str) if model.has_rt_info(name) else None

    def at(precision: str) -> Run:
        # By position, since OpenVINO merges the names of an input and an output that are equal.
        return lambda arrays, _: list(compiled(precision)(list(arrays.values())).to_tuple())

    if fact(DIGEST_KEY) and fact(DIGEST_KEY) != digest(weights):
        raise ValueError(f"{str(weights)!r} does not hold the weights that were exported with it.")
    inputs = {
        port.any_name: tuple(n.get_length() if n.is_static else None for n in port.partial_shape)
        for port in compiled("f32").inputs
    }
    by_default = None if default == "f32" else at(default)
    return Artifact(at("f32"), inputs, (), fact(METADATA_KEY), run_by_default=by_default)


def load_isolated(load: Callable[[Path], Artifact], path: Path) -> Artifact:
    """Open a file with one of the loaders above, in a new process. Close it after use.

    A call that ends the process raises a `Crash`, and the next call starts another.
    """
    running: list[subprocess.Popen] = []

    def close() -> None:
        with contextlib.suppress(IndexError, BrokenPipeError), running.pop() as process:
            process.kill()

    def ask(*request: Any) -> Any:
        if not running:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            command = [sys.executable, "-P", __file__, load.__name__, str(path)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            running.append(subprocess.Popen(command, env=environment, **pipes))
        process: Any = running[0]
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply = pickle.load(process.stdout)  # `_serve` wrote it.
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            close()
            raise Crash("its runtime ends the whole process") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    try:
        *facts, may_differ = ask("describe")
    except BaseException:
        close()
        raise
    by_default = functools.partial(ask, "run_by_default") if may_differ else None
    run = functools.partial(ask, "run")
    return Artifact(run, *facts)._replace(close=close, run_by_default=by_default)


def _serve(load: Callable[[Path], Artifact], path: Path) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is to leave no core dump.
    replies, opened = os.fdopen(os.dup(1), "wb"), functools.cache(lambda: load(path))
    for stream in (1, 2):  # The runtimes print.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while True:
        kind, *arguments = pickle.load(sys.stdin.buffer)  # This raises once the check has gone.
        try:
            own = opened()
            facts = own.inputs, own.outputs, own.metadata, bool(own.run_by_default)
            reply = facts if kind == "describe" else getattr(own, kind)(*arguments)
        except Exception as error:  # The runtimes share no narrower class of error.
            reply = RuntimeError(str(error))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(globals()[sys.argv[1]], Path(sys.argv[2]))
