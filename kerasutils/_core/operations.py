"""Functions that can also be a step of a functional model."""

from typing import Any

import keras


class Operation(keras.Operation):
    """A saved step of a functional model. Its keyword options are its config."""

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name)
        self.options = options

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self.options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Operation":
        # Keras's own reader would put a custom object in the place of a string such as "add".
        return cls(**{key: _with_tuple(value) for key, value in config.items()})


def _with_tuple(saved: Any) -> Any:
    """Undo Keras's way of saving a tuple. Any other option is plain JSON."""
    is_tuple = isinstance(saved, dict) and saved.get("class_name") == "__tuple__"
    return tuple(saved["config"]["value"]) if is_tuple else saved


def is_keras_tensor(*tensors: Any) -> bool:
    """Whether any argument is a `KerasTensor`."""
    return any(isinstance(x, keras.KerasTensor) for x in tensors)


register = keras.saving.register_keras_serializable(package="kerasutils")
