"""The answers to "is this a number?" differ only where they are meant to."""

import enum

import jax.numpy as jnp
import numpy as np
import pytest

from sapwood._rules import leaves

Metres = type("Metres", (float,), {})
Scale = enum.Enum("Scale", {"HALF": 0.5}, type=float)
QUESTIONS = ["is_host_scalar", "is_plain_data", "is_scalar", "is_numeric", "can_stack"]


@pytest.mark.parametrize(
    ("value", "answers"),
    [
        (1.0, "yyyyy"),
        (1j, "yyyyy"),
        (np.int8(1), "yyyyy"),
        (jnp.bfloat16.dtype.type(1), "yyyyy"),
        (1, "yyyyy"),
        (True, "yyyyy"),
        (Metres(1), "-yyyy"),
        (Scale.HALF, "---yy"),
        (np.ones(2), "-y-yy"),
        (np.datetime64("2000-01-01"), "----y"),
        ("1", "-y---"),
        (None, "-y---"),
        (enum.IntEnum("Level", "LOW").LOW, "--yyy"),
        (object(), "-----"),
    ],
)
def test_each_question_has_its_own_answer(value, answers):
    assert "".join("y" if getattr(leaves, name)(value) else "-" for name in QUESTIONS) == answers
