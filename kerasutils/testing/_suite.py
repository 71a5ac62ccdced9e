"""Choosing and running the checks of one layer, so that one fault gives one failure."""

import contextlib
import functools
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from kerasutils._core.arguments import summarize
from kerasutils._probing.advice import DATA_DEPENDENT_SIZE, cause_of
from kerasutils._probing.errors import chain_of, reason_of
from kerasutils.backends import FRAMEWORKS, backend
from kerasutils.testing._case import Case, isolated
from kerasutils.testing._checks import CHECKS, DEFAULT
from kerasutils.testing._checks.base import Check, Failure, Needs, Skip
from kerasutils.testing._checks.outputs import skip_if_given_nan
from kerasutils.testing._report import Report, Result
from kerasutils.testing.portable import harness


class Plan(NamedTuple):
    names: list[str]
    skipped: set[str]
    expected_failures: dict[str, str]  # The reason for each, on the active backend.


def plan_checks(
    checks: Iterable[str] | None = None,
    also: Iterable[str] = (),
    expected_failures: Mapping[str, Any] | None = None,
    skip: Iterable[str] = (),
) -> Plan:
    if not isinstance(expected_failures, Mapping | None):
        raise TypeError(
            "`expected_failures` must be a dict from a check's name to the reason. Received: "
            f"{summarize(expected_failures)}."
        )
    names = list(
        dict.fromkeys(check_names(DEFAULT if checks is None else checks) + check_names(also))
    )
    if not set(names) - (skipped := set(check_names(skip))):
        raise ValueError("`checks` is empty, or all are in `skip`, so nothing would be checked.")
    reasons = {check_names(name)[0]: why for name, why in (expected_failures or {}).items()}
    if idle := [name for name in reasons if name not in names and checks is None]:
        raise ValueError(f"`expected_failures` names {idle}, which run only if named in `also`.")
    here = {name: _reason_here(why) for name, why in reasons.items()}
    return Plan(names, skipped, {name: why for name, why in here.items() if why is not None})


def _reason_here(why: Any) -> str | None:
    if not isinstance(why, Mapping):
        return str(why)
    if unknown := set(why) - {*FRAMEWORKS, "numpy", "openvino"}:
        raise ValueError(f"`expected_failures` names {min(unknown)!r}, which is no Keras backend.")
    return why.get(keras.backend.backend())


def check_names(names: Iterable[str]) -> list[str]:
    names = [str(name).replace(" ", "_") for name in ([names] if isinstance(names, str) else names)]
    if unknown := [name for name in names if name not in CHECKS]:
        raise ValueError(f"There is no check named {unknown[0]!r}. They are: {', '.join(CHECKS)}.")
    return names


def _is_same_error(a: Failure, b: Failure) -> bool:
    """Whether two failures come from one line, with one kind of error."""

    def signature(failure: Failure, error: BaseException) -> tuple:
        frames = traceback.walk_tb(chain_of(error)[-1].__traceback__)
        stack = [(frame.f_code, line) for frame, line in frames]
        return failure.place or stack[-1:], reason_of(error).partition(":")[0]

    return bool(
        a.__cause__ and b.__cause__ and signature(a, a.__cause__) == signature(b, b.__cause__)
    )


class CheckSuite:
    """The checks of one layer. Each runs at most once, when its result is first needed."""

    def __init__(self, case: Case, plan: Plan, name: str | None = None) -> None:
        self.case, self.plan, self.name = case, plan, name or case.name
        self.checks: Mapping[str, Check] = CHECKS
        self.inner: Sequence[CheckSuite] = ()  # In a model, those of the layers inside this one.
        self._outcomes: dict[str, Failure | str | None] = {}  # A string is the reason for a skip.
        self._notes: dict[Check, str] = {}

    def report(self) -> Report:
        return Report(self.name, keras.backend.backend(), tuple(map(self.result, self.plan.names)))

    def result(self, name: str) -> Result:
        outcome, expected = self.outcome(name), self.plan.expected_failures.get(name)
        if isinstance(outcome, str):
            return Result(name, "skipped", outcome, layer=self.name)
        if outcome is not None:
            status: Any = "failed" if expected is None else "xfailed"
            return Result(name, status, expected or str(outcome), outcome.__cause__, self.name)
        if expected is None:
            return Result(name, "passed", self._notes.get(self.checks[name], ""), layer=self.name)
        message = f"It passed, but was expected to fail ({expected}). Remove the entry."
        return Result(name, "failed", message, layer=self.name)

    def outcome(self, name: str) -> Failure | str | None:
        if name not in self._outcomes:
            self._outcomes[name] = self._find_outcome(name)
        return self._outcomes[name]

    def note_crash(self, name: str) -> None:
        """Note a check that ended the process, so that it is not run again."""
        self._outcomes[name] = "it ended the process"

    def _failures(self, names: Iterable[str]) -> list[tuple[str, Failure]]:
        outcomes = ((name, self.outcome(name)) for name in names if name in self.plan.names)
        return [(name, failure) for name, failure in outcomes if isinstance(failure, Failure)]

    def _find_outcome(self, name: str) -> Failure | str | None:
        if name in self.plan.skipped:
            return "it is named in `skip`"
        check, order = self.checks[name], list(self.checks)
        earlier = order[: order.index(name)]
        # The check of the outputs can break any need.
        wanted = check.needs | Needs.CALL
        prerequisites = [
            n for n in earlier if (self.checks[n].tests | self.checks[n].may_break) & wanted
        ]
        for other, failure in self._failures(prerequisites):
            if failure.breaks and failure.breaks & check.needs:
                return f'it needs "{other}" to pass first'
        if not isinstance(outcome := self._run(check), Failure):
            return outcome
        for other, failure in self._failures(earlier):
            if _is_same_error(outcome, failure):
                return f'it meets the same error as "{other}"'
            if other in outcome.same_as:
                return f'it needs "{other}" to pass first'
        return self._blame_inner_layer(name, check, outcome) or outcome

    def _blame_inner_layer(self, name: str, check: Check, own: Failure) -> str | None:
        for inner in self.inner:
            for other, failure in inner._failures(inner.checks):
                is_same = _is_same_error(own, failure)
                is_apart = own.place is not None and not is_same
                if (
                    is_same
                    or (failure.breaks and failure.breaks & (check.needs | check.tests))
                    or (other in (name, *own.same_as) and not is_apart)
                ):
                    return f'the layer `{inner.name}` inside it fails "{other}"'
        return None

    def _run(self, check: Check) -> Failure | str | None:
        with harness().caching_calls() as cache:
            outcome = self._attempt(check)
        # Only a plain run can tell a fault of this check from one that compiling brought on.
        is_doubtful = cache and (
            cache.has_failed or (cache.was_used and isinstance(outcome, Failure))
        )
        return self._attempt(check) if is_doubtful else outcome

    def _attempt(self, check: Check) -> Failure | str | None:
        case = self.case
        case.untested, case.notes = [], []
        try:
            with isolated(case.seed), backend.runtime.full_precision():
                if check.needs & (Needs.FINITE | Needs.DETERMINISTIC):
                    skip_if_given_nan(case)
                check.run(case)
        except Skip as skip:
            return _listed([*case.untested, str(skip)])
        except Exception as error:
            seen = "The layer raised an error."
            failure = error if isinstance(error, Failure) else Failure.from_error(error, seen)
            failure.breaks = check.tests if failure.breaks is None else failure.breaks
            _explain_xla_size(case, failure)
            return failure
        self._notes[check] = _listed(case.notes)
        return _listed(case.untested) or None


def _explain_xla_size(case: Case, failure: Failure) -> None:
    """XLA refuses a size long after the Python has run, so its error has no line of the user's."""
    error = failure.__cause__
    if (
        error
        and re.search("compile-time constant|dynamic_padder", str(error))
        and not cause_of(error)
    ):
        # The check has failed already. This only says more.
        with contextlib.suppress(Exception), isolated(case.seed):
            layer, example = case.built_layer(), case.example
            call = functools.partial(example.flat_call, layer, training=True)
            if place := harness().find_data_dependent_size(layer, call, example.tensors()):
                failure.advice, failure.place = DATA_DEPENDENT_SIZE, place


def _listed(remarks: list[str]) -> str:
    return "; ".join(dict.fromkeys(remarks))


def suite_for_layer(make_layer: Any, example: Any, **options: Any) -> CheckSuite:
    """`options` are the keyword arguments of `check_layer`."""
    keys = [key for key in ("checks", "also", "expected_failures", "skip") if key in options]
    plan = plan_checks(**{key: options.pop(key) for key in keys})
    return CheckSuite(Case(make_layer, example, **options), plan)


class PlaceholderSuite(CheckSuite):
    """Stands for a layer that could not be made. One check fails, and says why."""

    def __init__(self, name: str, check: str, seen: str, error: BaseException | None) -> None:
        self.name, self.plan, self.checks, self.inner = name, Plan([check], set(), {}), CHECKS, ()
        self._outcomes, self._seen, self._error = {}, seen, error

    def _run(self, check: Check) -> Failure | str:
        if self._error is None:
            return self._seen
        return Failure.from_error(self._error, self._seen, breaks=Needs.CONFIG)


def suites_for_cases(cases: Iterable[Sequence[Any]], **options: Any) -> list[CheckSuite]:
    """Read a list of cases. A case that cannot be made fails by itself."""
    found = []
    for position, entry in enumerate(cases):
        if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
            raise TypeError(
                "Each case must be `(make_layer, example)` or `(make_layer, example, options)`. "
                f"Received: {summarize(entry)}."
            )
        own: dict[str, Any] = dict(*entry[2:])
        own |= {
            key: [*check_names(own.get(key, ())), *options.get(key, ())] for key in ("also", "skip")
        }
        own |= {"checks": options["checks"]} if options.get("checks") else {}
        try:
            found.append(suite_for_layer(entry[0], entry[1], **own))
        except Exception as error:
            name = entry[0].__name__ if isinstance(entry[0], type) else f"case{position}"
            found.append(PlaceholderSuite(name, "outputs", "The layer could not be made.", error))
    return found
