"""Which checks to run, and which of them are expected to fail."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import keras

from kerasutils._core.arguments import summarize
from kerasutils.backends import FRAMEWORKS
from kerasutils.testing._checks import CHECKS, DEFAULT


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
