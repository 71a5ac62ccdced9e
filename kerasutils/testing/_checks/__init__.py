"""The checks, by name. Each takes a `Case`, and returns, or raises `Failure` or `Skip`."""

from kerasutils.testing._checks import (
    compiled,
    config,
    gradients,
    masks,
    outputs,
    precision,
    rows,
    saving,
    shapes,
    sizes,
)
from kerasutils.testing._checks.base import Check

DEFAULT: dict[str, Check] = {
    "outputs": outputs.outputs,
    "shapes": shapes.shapes,
    "dynamic_sizes": sizes.dynamic_sizes,
    "compiled": compiled.compiled,
    "rows": rows.rows,
    "build": shapes.build,
    "gradients": gradients.gradients,
    "training": gradients.training,
    "config": config.config,
    "saving": saving.saving,
    "mixed_precision": precision.mixed_precision,
    "masks": masks.masks,
}
ON_REQUEST: dict[str, Check] = {
    "tensor_training": compiled.tensor_training,
    "torch_compile": compiled.torch_compile,
    "export": saving.export,
    "gpu": precision.gpu,
}
# A check may lean on those before it here, so that a fault fails the simplest that can show it.
CHECKS = (
    {name: DEFAULT[name] for name in ("outputs", "shapes", "build", "config")}
    | DEFAULT
    | ON_REQUEST
)
