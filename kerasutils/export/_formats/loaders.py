"""Opening an export with its own runtime on the CPU, as a function of NumPy arrays.

Each loader imports nothing but that runtime, and reads the note that `notes.py` has attached.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._core.extras import require
from kerasutils.backends import owner_of
from kerasutils.export._formats import notes

Arrays = dict[str, np.ndarray]


class Artifact(NamedTuple):
    # Takes the inputs by name and in order, and the names of all the outputs. Gives flat outputs.
    run: Callable[[Arrays, Sequence[str]], list[np.ndarray]]
    inputs: Sequence[str]
    outputs: Sequence[str]  # Empty if the format does not name them.
    note: str | None
    reset: Callable[[], None] = lambda: None  # Puts back the state that the file keeps inside.
    # Opens the file again as the runtime would by default, if on this machine that may differ.
    with_defaults: "Callable[[], Artifact] | None" = None


def load_saved_model(path: Path) -> Artifact:
    import tensorflow as tf

    with tf.device("cpu:0"):
        loaded = tf.saved_model.load(str(path))
        function = loaded.serve.concrete_functions[0]
        # These copy nothing: a tensor shares its variable's memory until that is written.
        initial = [(variable, variable.read_value()) for variable in function.variables]
    specs, _ = function.structured_input_signature

    def run(arrays: Arrays, _: Sequence[str]) -> list[np.ndarray]:
        with tf.device("cpu:0"):  # This holds `loaded`, without which the weights would be freed.
            outputs = loaded.serve(*_packed(specs, arrays))
        return [np.asarray(y) for y in tf.nest.flatten(outputs) if y is not None]

    def reset() -> None:
        for variable, value in initial:
            variable.assign(value, read_value=False)

    names = [spec.name for spec in keras.tree.flatten(specs)]
    return Artifact(run, names, (), notes.read_from_saved_model(path), reset)


def load_torch_program(path: Path) -> Artifact:
    torch = require("torch", "torch")
    with path.open("rb") as file:  # Given a path, torch minds its suffix.
        program = torch.export.load(file)
    module, layout = program.module(), program.call_spec.in_spec
    names = [f"input_{position}" for position in range(layout.num_leaves)]
    arguments, _ = layout.unflatten(names)

    def run(arrays: Arrays, _: Sequence[str]) -> list[np.ndarray]:
        tensors = {name: torch.tensor(x) for name, x in arrays.items()}
        with torch.no_grad():
            outputs = keras.tree.flatten(module(*_packed(arguments, tensors)))
        return [owner_of(y).to_numpy(y) for y in outputs if y is not None]

    return Artifact(run, names, (), notes.read_from_zip(path))


def _packed(structure: Any, leaves: dict[str, Any]) -> Any:
    """Lay `leaves` out like `structure`, whose dicts keep their order, as torch demands."""
    count = itertools.count()
    numbered = keras.tree.map_structure(lambda _: next(count), structure)
    by_number = dict(zip(keras.tree.flatten(numbered), leaves.values(), strict=True))
    return keras.tree.map_structure(by_number.__getitem__, numbered)


def load_litert(path: Path) -> Artifact:
    runtime = require("ai_edge_litert.interpreter", "litert")
    runner = runtime.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return Artifact(
        lambda arrays, outputs: list(map(runner(**arrays).__getitem__, outputs)),
        list(runner.get_input_details()),
        list(runner.get_output_details()),
        notes.read_from_zip(path),
    )


def load_openvino(path: Path, is_exact: bool = True) -> Artifact:
    openvino, hint = require("openvino", "openvino"), "INFERENCE_PRECISION_HINT"
    core = openvino.Core()
    model = core.read_model(path, path.with_suffix(".bin"))
    compiled = core.compile_model(model, "CPU", {hint: "f32"} if is_exact else {})
    may_round = is_exact and core.get_property("CPU", hint) != openvino.Type.f32
    return Artifact(
        # By position, since OpenVINO merges the names of an input and an output that are equal.
        lambda arrays, _: list(compiled(list(arrays.values())).to_tuple()),
        [port.any_name for port in model.inputs],
        (),
        model.get_rt_info(notes.KEY).astype(str) if model.has_rt_info(notes.KEY) else None,
        with_defaults=functools.partial(load_openvino, path, False) if may_round else None,
    )


def load_onnx(path: Path) -> Artifact:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions, so they need no log.
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the suffix.
    try:
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower class.
        raise ValueError(f"onnxruntime cannot load the file: {error}") from error
    return Artifact(
        lambda arrays, outputs: session.run(list(outputs), arrays),
        [port.name for port in session.get_inputs()],
        [port.name for port in session.get_outputs()],
        session.get_modelmeta().custom_metadata_map.get(notes.KEY),
    )
