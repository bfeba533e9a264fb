"""Runs a randomised test on a few cases by default, and on many in its `slow` variant."""

import pytest
from hypothesis import given, settings


def for_examples(*strategies, quick, full):
    """Decorate a function as Hypothesis's `given` does."""

    def decorate(check):
        @pytest.mark.parametrize("examples", [quick, pytest.param(full, marks=pytest.mark.slow)])
        def test(examples):
            settings(max_examples=examples)(given(*strategies)(check))()

        return test

    return decorate


def for_seeds(*, quick, full):
    """Parametrise `seed`, and mark all but the first `quick` seeds as slow."""
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, full))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])
