"""Running an artifact in a process of its own, on inputs that may crash its runtime.

That process runs this file as a script, and imports nothing but the runtime.
"""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

_MAX_SECONDS = 600  # A runtime that hangs counts as one that crashes.


class Crash(RuntimeError):
    """The runtime ended its process, or did not return."""


def run_isolated(
    runtime: str, path: Path, calls: Sequence[dict[str, Any]], outputs: Sequence[str]
) -> list[Any]:
    """Give for each call its flat outputs, a RuntimeError with what it raised, or a `Crash`."""
    results: list[Any] = []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    while len(results) < len(calls):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            job = pickle.dumps((runtime, str(path), calls[len(results) :], list(outputs)))
            command = [sys.executable, "-P", __file__, folder]
            try:
                log = subprocess.run(
                    command, input=job, capture_output=True, env=environment, timeout=_MAX_SECONDS
                ).stderr
            except subprocess.TimeoutExpired:
                log = b"It took too long."
            if not (finished := list(_results_in(Path(folder)))):
                raise OSError(f"`{runtime}` does not start in a new process: {log[-300:].decode()}")
        results += finished[1:]
        if len(results) < len(calls):
            results.append(Crash("its runtime ends the whole process"))
    return results


def _results_in(folder: Path) -> Iterator[Any]:
    for file in sorted(folder.iterdir(), key=lambda file: int(file.name)):
        yield pickle.loads(file.read_bytes())  # `_main` wrote it, in a folder of our own.


def _open(name: str, path: str, outputs: list[str]) -> Callable[[dict[str, Any]], list]:
    runtime = importlib.import_module(name)
    if name == "onnxruntime":
        options = runtime.SessionOptions()
        options.add_session_config_entry("session.load_model_format", "ONNX")
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda arrays: session.run(outputs, arrays)
    if name == "openvino":
        compiled = runtime.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda arrays: list(compiled(list(arrays.values())).to_tuple())
    # A LiteRT interpreter may not recover from an error.
    return lambda arrays: list(
        map(runtime.Interpreter(path).get_signature_runner()(**arrays).get, outputs)
    )


def _main(folder: Path) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is to leave no core dump.
    runtime, path, calls, outputs = pickle.load(sys.stdin.buffer)
    run = _open(runtime, path, outputs)
    (folder / "0").write_bytes(pickle.dumps("started"))
    for number, arrays in enumerate(calls, 1):
        try:
            result: Any = run(arrays)
        except Exception as error:  # The runtimes share no narrower class of error.
            result = RuntimeError(str(error))
        (folder / str(number)).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
