import os
import tempfile
from pathlib import Path
from typing import Any

import keras

from kerasutils._core.arguments import summarize
from kerasutils._probing.batches import Batch
from kerasutils.backends import owner_of
from kerasutils.backends.extras import require
from kerasutils.backends.types import ExportJob
from kerasutils.export._verify import LiveModel, Mismatch, verify
from kerasutils.export.formats import Format, find_format


def export_model(
    model: keras.Layer,
    filepath: str | os.PathLike,
    example: Any,
    *,
    format: str,
    dynamic_axes: Any = None,
) -> None:
    """Export `model` for inference at any batch size, and check the result against it.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ku.export_model(model, f"{folder}/model.onnx", np.ones((2, 5, 3)), format="onnx")

    The artifact is loaded and compared with the live model, on the example and at other sizes of
    each dynamic axis. Only then does it replace what was at `filepath`.

    Args:
        model: A model or a layer.
        filepath: Where to write the file, or for "tf_saved_model" the folder.
        example: One real batch: an array, or a list or dict of them, as the model takes.
        format: "tf_saved_model" (TensorFlow, JAX), "onnx" (all three) or "torch" (torch).
        dynamic_axes: Axes to keep dynamic, besides the batch and those that the model's inputs
            declare None. For one input, a list of axes or a dict from axis to name; for several,
            a list or dict of those, like `example`. Axes with the same name have the same size.
            Listing axis 0 gives an input a leading size of its own, and the name None fixes an
            axis at the example's size.

    Raises:
        ValueError: If the artifact fails or answers differently from the model.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {summarize(model)}.")
    chosen = find_format(format)
    path = Path(filepath).resolve()
    _check_replaceable(path, chosen.is_folder)
    if chosen.needs:
        require(*chosen.needs)

    batch = Batch.read(example, dynamic_axes, _declared_inputs(model, example))
    live = LiveModel(model, batch)
    batch = live.tie_axes()
    # The draft is written beside `filepath`, so that the last step is a rename.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        draft = Path(folder, f"model{chosen.suffix}")
        job = ExportJob(model, draft, live.traceable(batch).inputs, batch.pack)
        _write_verified(chosen, job, live, batch)
        _replace(path, draft, backup=Path(folder, "old"))


def _write_verified(format: Format, job: ExportJob, live: LiveModel, batch: Batch) -> None:
    errors = []
    for write in format.writers():
        try:
            write(job)
            verify(format.load(job.path), live, batch)
        except ImportError:
            raise
        except Exception as error:  # The converters share no narrower class of error.
            errors.append(error)
        else:
            return
    if isinstance(errors[0], Mismatch):
        raise errors[0]
    raise ValueError(
        f"The model could not be converted to {format.name!r}. If a layer has a Python `if` on a "
        "tensor or a size, use `smart_cond` and `dim_size` there. The converter said: "
        f"{errors[0]}"
    ) from errors[0]


def _declared_inputs(model: keras.Layer, example: Any) -> list[keras.KerasTensor | None]:
    """Give the `keras.Input` that each array of the example feeds, if the model has any."""
    leaves = keras.tree.flatten(example)
    inputs = getattr(model, "inputs", None) if isinstance(model, keras.Model) else None
    if not inputs or len(inputs) != len(leaves):
        return [None] * len(leaves)
    if isinstance(model, keras.Sequential) and isinstance(model.layers[0], keras.layers.Embedding):
        # Such a model declares a float input by itself, which would refuse the example's ids.
        ids = owner_of(leaves[0]).describe(leaves[0])
        if ids is not None and "int" in ids.dtype and "float" in inputs[0].dtype:
            return [keras.KerasTensor(inputs[0].shape, ids.dtype, name=inputs[0].name)]
    by_name = {x.name: x for x in inputs}
    if isinstance(example, dict) and set(example) == set(by_name):
        return keras.tree.flatten({name: by_name[name] for name in example})
    return list(inputs)


def _check_replaceable(path: Path, is_folder: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    if path.is_dir():
        is_ours = is_folder and (not any(path.iterdir()) or (path / "saved_model.pb").exists())
        if not is_ours:
            raise ValueError(
                f"{str(path)!r} is a folder that holds no earlier export in this format, and "
                "exporting would replace it whole. Choose another path."
            )


def _replace(path: Path, draft: Path, backup: Path) -> None:
    if not (draft.is_dir() and path.exists()):
        draft.replace(path)
        return
    path.replace(backup)  # A folder cannot be renamed onto anything.
    try:
        draft.replace(path)
    except BaseException:
        backup.replace(path)
        raise
