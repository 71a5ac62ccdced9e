"""Running the checks. One list of them feeds the checker, the report and the pytest form."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from kerasutils._core.arguments import summarize
from kerasutils.backends import backend
from kerasutils.testing._case import Case
from kerasutils.testing._checks import CHECKS, DEFAULT
from kerasutils.testing._checks.base import Check, Failure, Skip
from kerasutils.testing._report import Report, Result, plain


def check_layer(
    make_layer: Callable[[], keras.Layer],
    example: Any,
    *,
    more_examples: Sequence[Any] = (),
    dynamic_axes: Any = None,
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    expected_failures: Mapping[str, str] | None = None,
    seed: int = 0,
) -> Report:
    """Check a custom layer on the active backend, and raise if anything is wrong with it.

    >>> x = np.random.default_rng(0).normal(size=(4, 3))
    >>> testing.check_layer(lambda: keras.layers.Dense(2), x).ok
    True

    The checks are "outputs", "shapes", "dynamic_sizes", "compiled", "build", "gradients",
    "training", "config", "saving", "mixed_precision" and "masks". They are seeded, and leave
    global state as they found it.

    Args:
        make_layer: A class, or a function of no arguments, that makes a fresh layer.
        example: One real batch: an array, a nested structure of them, or `Arguments`.
        more_examples: Further batches, to reach the branches that `example` does not.
        dynamic_axes: Axes besides the batch whose size may change, as for `export_model`.
            `{0: None}` says that an input has no batch axis.
        checks: The names of the checks to run, in place of the default ones.
        also: Checks to add: "tensor_training", "torch_compile", "export" or "gpu".
        expected_failures: The reason why each named check must fail. One that passes is a failure.
        seed: The seed of the weights and of every random draw.

    Returns:
        The `Report`, which also says what was skipped and why.

    Raises:
        AssertionError: Listing every failure. Its cause is the first exception that the layer
            raised, and its `report` attribute holds them all.
    """
    __tracebackhide__ = True
    report = layer_report(
        make_layer,
        example,
        more_examples=more_examples,
        dynamic_axes=dynamic_axes,
        checks=checks,
        also=also,
        expected_failures=expected_failures,
        seed=seed,
    )
    _raise_failures(report)
    return report


def layer_report(
    make_layer: Callable[[], keras.Layer],
    example: Any,
    *,
    more_examples: Sequence[Any] = (),
    dynamic_axes: Any = None,
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    expected_failures: Mapping[str, str] | None = None,
    seed: int = 0,
) -> Report:
    """Run the checks of `check_layer`, with its arguments, and return the results without raising.

    >>> logarithm = lambda: keras.layers.Lambda(keras.ops.log)
    >>> report = testing.layer_report(logarithm, np.zeros((2, 3)), checks=["outputs"])
    >>> [result.name for result in report.failures]
    ['outputs']
    """
    plan = plan_checks(checks, also, expected_failures)
    case = Case(make_layer, example, more_examples, dynamic_axes, seed)
    results = tuple(run_check(case, name, reason) for name, reason in plan.items())
    return Report(case.name, keras.backend.backend(), results)


def parametrize_with_checks(cases: Iterable[Sequence[Any]]) -> Any:
    """Make one pytest case for each layer and check. The test takes `check`, and calls it.

    >>> @testing.parametrize_with_checks([(keras.layers.ReLU, np.ones((2, 3)))])
    ... def test_layers(check):
    ...     check()

    Args:
        cases: Tuples `(make_layer, example)` or `(make_layer, example, options)`, where `options`
            is a dict of `check_layer`'s keyword arguments.
    """
    import pytest

    def check(case: Case, name: str, reason: str | None) -> None:
        __tracebackhide__ = True
        result = run_check(case, name, reason)
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "xfailed":
            pytest.xfail(result.message)
        _raise_failures(Report(case.name, keras.backend.backend(), (result,)))

    parameters = []
    for entry in cases:
        if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
            raise TypeError(
                "Each case must be `(make_layer, example)` or `(make_layer, example, options)`. "
                f"Received: {summarize(entry)}."
            )
        options: dict[str, Any] = dict(*entry[2:])
        selection = {
            k: options.pop(k) for k in ("checks", "also", "expected_failures") if k in options
        }
        case = Case(entry[0], entry[1], **options)
        parameters += [
            pytest.param(functools.partial(check, case, name, reason), id=f"{case.name}-{name}")
            for name, reason in plan_checks(**selection).items()
        ]
    return pytest.mark.parametrize("check", parameters)


def plan_checks(
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    expected_failures: Mapping[str, str] | None = None,
) -> dict[str, str | None]:
    """Give the name of each check to run, with the reason why it must fail, if it must."""
    if not isinstance(expected_failures, Mapping | None):
        raise TypeError(
            "`expected_failures` must be a dict from a check's name to the reason. Received: "
            f"{summarize(expected_failures)}."
        )
    names = _known(DEFAULT if checks is None else checks) + _known(also)
    if not names:
        raise ValueError("`checks` is empty, so nothing would be checked.")
    reasons = {_known(name)[0]: str(reason) for name, reason in (expected_failures or {}).items()}
    if idle := [name for name in reasons if name not in names and checks is None]:
        raise ValueError(f"`expected_failures` names {idle}, which run only if named in `also`.")
    return {name: reasons.get(name) for name in names}


def _known(names: Iterable[str]) -> list[str]:
    names = [str(name).replace(" ", "_") for name in ([names] if isinstance(names, str) else names)]
    if unknown := [name for name in names if name not in CHECKS]:
        raise ValueError(f"There is no check named {unknown[0]!r}. They are: {', '.join(CHECKS)}.")
    return names


def run_check(
    case: Case, name: str, expected_failure: str | None = None, checks: Mapping[str, Check] = CHECKS
) -> Result:
    check = checks[name]
    try:
        # The outcome must not depend on the caller's warning filters.
        with case.seeded(), backend.harness.quiet(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check.run(case)
    except Skip as skip:
        return Result(name, "skipped", str(skip))
    except Failure as failure:
        seen, advice, error = failure.seen, failure.advice or check.advice, failure.__cause__
    except Exception as crash:
        seen, advice, error = "The layer raised an error.", check.advice, crash
    else:
        if expected_failure is None:
            return Result(name, "passed")
        message = f"It passed, but was expected to fail ({expected_failure}). Remove the entry."
        return Result(name, "failed", message)
    if expected_failure is not None:
        return Result(name, "xfailed", expected_failure, error)
    lines = [seen, *([_gist(error)] if error else []), f"Likely cause: {advice.cause}"]
    return Result(name, "failed", "\n".join([*lines, f"Fix: {advice.fix}"]), error)


def _gist(error: BaseException) -> str:
    """Give an error's own words, without the frames that Keras wraps them in."""
    text = plain(str(error)).split("Arguments received by")[0]
    lines = [line for line in text.splitlines() if not line.startswith("Exception encountered")]
    words = " ".join(" ".join(lines).split())
    return f"{type(error).__name__}: {words if len(words) <= 400 else words[:400] + '...'}"


def _raise_failures(report: Report) -> None:
    __tracebackhide__ = True
    if report.ok:
        return
    parts = [f"{report.layer} failed {len(report.failures)} check(s) on {report.backend}."]
    parts += [f"[{failure.name}] {failure.message}" for failure in report.failures]
    error = AssertionError("\n\n".join(parts))
    error.report = report  # type: ignore[attr-defined]
    raise error from next((failure.error for failure in report.failures if failure.error), None)
