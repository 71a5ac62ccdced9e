"""Calls written for a release still bind. Each file here holds the signatures of one release."""

import inspect
from pathlib import Path

import pytest

from tests.public_api import signatures

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


def parsed(parameters):
    return inspect.signature(eval(f"lambda {parameters[1:-1]}: None"))


def calls(signature):
    """Give the calls with the fewest arguments, the most by position and the most by name.

    The value of each argument is its name, so that binding shows where it went.
    """
    kind, parameters = inspect.Parameter, signature.parameters.values()

    def names(*kinds, only_required=False):
        wanted = (p for p in parameters if p.default is p.empty or not only_required)
        return [p.name for p in wanted if p.kind in kinds]

    def named(*kinds, **options):
        return {name: name for name in names(*kinds, **options)}

    positional, more = (kind.POSITIONAL_ONLY, kind.POSITIONAL_OR_KEYWORD), kind.VAR_KEYWORD
    yield names(*positional, only_required=True), named(kind.KEYWORD_ONLY, only_required=True)
    yield names(*positional, kind.VAR_POSITIONAL), named(kind.KEYWORD_ONLY, more)
    yield names(kind.POSITIONAL_ONLY), named(kind.POSITIONAL_OR_KEYWORD, kind.KEYWORD_ONLY)


def still_binds(old, new):
    """Whether each parameter of `old` gets the same value, given or by default, from `new`."""
    for args, kwargs in calls(old):
        try:
            before, after = old.bind(*args, **kwargs), new.bind(*args, **kwargs)
        except TypeError:
            return False
        before.apply_defaults()
        after.apply_defaults()
        if not before.arguments.items() <= after.arguments.items():
            return False
    return True


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_call_written_for_a_release_still_binds(release):
    current, broken = signatures(), []
    for line in release.read_text().splitlines():
        name, bracket, rest = line.partition("(")
        if name not in current or not still_binds(parsed(bracket + rest), current[name]):
            broken.append(f"{line} is now {current.get(name)}")
    assert broken == []


@pytest.mark.parametrize(
    ("new", "binds"),
    [
        ("(x, axis=0, keep=False, *, mask=None, **kwargs)", True),
        ("(x, keep=False, axis=0, **kwargs)", False),
        ("(x, dim=0, **kwargs)", False),
        ("(x, axis=-1, **kwargs)", False),
        ("(x, *, axis=0, **kwargs)", False),
        ("(x, /, axis=0, **kwargs)", False),
        ("(x, axis=0, *, mask, **kwargs)", False),
        ("(x, axis=0)", False),
    ],
)
def test_each_way_to_break_a_call_is_seen(new, binds):
    assert still_binds(parsed("(x, axis=0, **kwargs)"), parsed(new)) is binds
