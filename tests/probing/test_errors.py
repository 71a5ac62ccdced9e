"""Finding the reason, the line and the layer of an error that libraries have wrapped."""

import json

import keras
import pytest

from kerasutils._probing.errors import layer_of, place_of, reason_of
from tests.helpers import Fn, randn


def caught(function):
    with pytest.raises(Exception) as info:  # noqa: PT011
        function()
    return info.value


def test_it_sees_through_keras():
    def call(x):
        raise NotImplementedError("no kernel")

    inner = Fn(call)
    error = caught(lambda: Fn(inner, inner)(randn(2, 3)))
    assert reason_of(error) == "NotImplementedError: no kernel"
    assert place_of(error) == (__file__, call.__code__.co_firstlineno + 1)
    assert layer_of(error) is inner


def test_it_finds_the_words_that_keras_lost_in_rewording():
    class Guarded(RuntimeError):
        def __init__(self, condition, *words):
            super().__init__(*words)

    def call(x):
        raise Guarded("x > 0", "cannot decide")

    assert reason_of(caught(lambda: Fn(call)(randn(2, 3)))) == "Guarded: cannot decide"


def test_an_error_that_was_being_handled_is_no_cause():
    def call():
        try:
            {}["bookkeeping"]
        except KeyError:
            keras.backend.standardize_dtype("bogus")

    assert "bogus" in reason_of(caught(call))


def test_the_users_own_words_go_before_their_cause():
    def call():
        try:
            json.loads("{")
        except ValueError as error:
            raise ValueError("the settings are cut short") from error

    assert reason_of(caught(call)) == "ValueError: the settings are cut short"


def test_a_long_message_keeps_its_start_and_its_end():
    reason = reason_of(ValueError(f"start {'graph ' * 1000}end"))
    assert (reason[:17], reason[-3:], len(reason) < 1600) == ("ValueError: start", "end", True)
