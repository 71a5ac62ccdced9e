"""Checking every custom layer of a model, and then the whole."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras

from kerasutils.testing._checker import raise_failures
from kerasutils.testing._dissect import examinations_in
from kerasutils.testing._report import ModelReport


def check_model(
    model: keras.Layer,
    example: Any,
    *,
    dynamic_axes: Any = None,
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    skip: Iterable[str] = (),
    expected_failures: Mapping[str, Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> ModelReport:
    """Check every custom layer of a model and then the whole, and raise if anything is wrong.

    >>> class Double(keras.Layer):
    ...     def call(self, x):
    ...         return x * 2
    >>> model = keras.Sequential([keras.Input((3,)), Double(name="double")], name="model")
    >>> report = testing.check_model(model, np.ones((2, 3)), checks=["outputs", "config"])
    >>> [each.layer for each in report]
    ['double', 'model']

    The model is run to see what each layer is called with, at any depth. A fresh copy of each
    distinct layer then gets the checks of `check_layer`. A fault is reported at the innermost layer
    that has it. The model's weights and state are left as they are.

    Args:
        model: A model, or a layer that holds others. If it is not built yet, this builds it.
        example: One real batch, as the model takes it, or `Arguments`.
        dynamic_axes: The model's axes whose size may change, as for `check_layer`. The batch and
            the axes that its inputs declare None always may.
        checks: The names of the checks to run, in place of the default ones.
        also: Checks to add, as for `check_layer`.
        skip: The names of checks not to run.
        expected_failures: For a layer's name, what `check_layer` takes under this name.
        tolerance: As for `check_layer`.
        seed: The seed of the copies' weights and of every random draw.

    Returns:
        The `ModelReport`.

    Raises:
        AssertionError: Listing the failures, by the names of their layers.
    """
    __tracebackhide__ = True
    report = model_report(
        model,
        example,
        dynamic_axes=dynamic_axes,
        checks=checks,
        also=also,
        skip=skip,
        expected_failures=expected_failures,
        tolerance=tolerance,
        seed=seed,
    )
    raise_failures(report, report)
    return report


def model_report(
    model: keras.Layer,
    example: Any,
    *,
    dynamic_axes: Any = None,
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    skip: Iterable[str] = (),
    expected_failures: Mapping[str, Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> ModelReport:
    """Run the checks of `check_model`, with its arguments, and return the results without raising.

    >>> class Log(keras.Layer):
    ...     def call(self, x):
    ...         return keras.ops.log(x)
    >>> model = keras.Sequential([keras.Input((3,)), Log(name="log")])
    >>> report = testing.model_report(model, np.zeros((2, 3)), checks=["outputs"])
    >>> [(failure.layer, failure.name) for failure in report.failures]
    [('log', 'outputs')]
    """
    selection = {"checks": checks, "also": also, "skip": skip}
    found = examinations_in(
        model, example, dynamic_axes, selection, expected_failures, seed=seed, tolerance=tolerance
    )
    return ModelReport(tuple(each.report() for each in found))
