"""Checking one layer, a list of them under pytest, or every custom layer of a model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from kerasutils.testing._report import ModelReport, Report
from kerasutils.testing._sublayers import suites_for_model
from kerasutils.testing._suite import CheckSuite, suite_for_layer, suites_for_cases


def check_layer(
    make_layer: Callable[[], keras.Layer],
    example: Any,
    *,
    more_examples: Sequence[Any] = (),
    dynamic_axes: Any = None,
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    expected_failures: Mapping[str, str | Mapping[str, str]] | None = None,
    seed: int = 0,
    skip: Iterable[str] = (),
    tolerance: float | None = None,
    masked_input: int | str | None = None,
) -> Report:
    """Check a custom layer on the active backend, and raise if anything is wrong with it.

    >>> x = np.random.default_rng(0).normal(size=(4, 3))
    >>> testing.check_layer(lambda: keras.layers.Dense(2), x).ok
    True

    The checks are "outputs", "shapes", "dynamic_sizes", "compiled", "rows", "build", "gradients",
    "training", "config", "saving", "mixed_precision" and "masks". They are seeded, and leave
    global state as they found it. One fault gives one failure: a check that would only meet it
    again is skipped.

    Args:
        make_layer: A class, or a function of no arguments, that makes a fresh layer.
        example: One real batch: an array, a nested structure of them, or `Arguments`.
        more_examples: Further batches, to reach the branches that `example` does not.
        dynamic_axes: Axes besides the batch whose size may change, as for `export_model`.
            `{0: None}` says that an input has no batch axis. It may be a dict by the parameters of
            `call`, or a function from an example to its axes.
        checks: The names of the checks to run, in place of the default ones.
        also: Checks to add: "tensor_training", "torch_compile", "export" or "gpu".
        expected_failures: The reason why each named check must fail. One that passes is a failure.
            For some backends only, give a dict, as in `{"masks": {"jax": "the reason"}}`.
        seed: The seed of the weights and of every random draw.
        skip: The names of checks not to run. The report lists them as skipped.
        tolerance: How far each element of two results that should agree may differ, as a share of
            its own size plus that of an ordinary element. By default from 1e-4 to 5e-2, by the
            precision and the device.
        masked_input: Which input a mask belongs to: a parameter of `call`, a key of the example or
            a position among its arrays. By default each that could have one is tried.

    Returns:
        The `Report`, which also says what was skipped and why.

    Raises:
        AssertionError: Listing every failure. Its cause is the first exception that the layer
            raised, and its `report` attribute holds them all.
    """
    report = layer_report(**locals())
    __tracebackhide__ = True
    raise_failures([report], report)
    return report


def layer_report(
    make_layer: Callable[[], keras.Layer],
    example: Any,
    *,
    more_examples: Sequence[Any] = (),
    dynamic_axes: Any = None,
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    expected_failures: Mapping[str, str | Mapping[str, str]] | None = None,
    seed: int = 0,
    skip: Iterable[str] = (),
    tolerance: float | None = None,
    masked_input: int | str | None = None,
) -> Report:
    """Run the checks of `check_layer`, with its arguments, and return the results without raising.

    >>> logarithm = lambda: keras.layers.Lambda(keras.ops.log)
    >>> report = testing.layer_report(logarithm, np.zeros((2, 3)), checks=["outputs"])
    >>> [result.name for result in report.failures]
    ['outputs']
    """
    return suite_for_layer(**locals()).report()


def parametrize_with_checks(cases: Iterable[Sequence[Any]]) -> Any:
    """Make one pytest case for each layer and check. The test takes `check`, and calls it.

    >>> @testing.parametrize_with_checks([(keras.layers.ReLU, np.ones((2, 3)))])
    ... def test_layers(check):
    ...     check()

    Args:
        cases: Tuples `(make_layer, example)` or `(make_layer, example, options)`, where `options`
            is a dict of `check_layer`'s keyword arguments. A layer that cannot be made fails its
            own case only.
    """
    import pytest

    def check(suite: CheckSuite, name: str) -> None:
        __tracebackhide__ = True
        result = suite.result(name)
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "xfailed":
            pytest.xfail(result.message)
        report = Report(suite.name, keras.backend.backend(), (result,))
        raise_failures([report], report)

    parameters = [
        pytest.param(functools.partial(check, each, name), id=f"{each.name}-{name}")
        for each in suites_for_cases(cases)
        for name in each.plan.names
    ]
    return pytest.mark.parametrize("check", parameters)


def raise_failures(reports: Iterable[Report], whole: Any) -> None:
    """Raise one error that lists every failure, with `whole` as its `report`."""
    __tracebackhide__ = True
    parts = []
    for report in (report for report in reports if not report.ok):
        parts.append(f"{report.layer} failed {len(report.failures)} check(s) on {report.backend}.")
        parts += [f"[{failure.name}] {failure.message}" for failure in report.failures]
    if parts:
        error = AssertionError("\n\n".join(parts))
        error.report = whole  # type: ignore[attr-defined]
        raise error from next((failure.error for failure in whole.failures if failure.error), None)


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
    report = model_report(**locals())
    __tracebackhide__ = True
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
    found = suites_for_model(
        model, example, dynamic_axes, selection, expected_failures, seed=seed, tolerance=tolerance
    )
    return ModelReport(tuple(each.report() for each in found))
