"""Generators in pickles that queued jobs still hold."""

import pickle
import random

import pytest


@pytest.mark.parametrize("name", ["_reseeded", "_reseeded_for_batch"])
def test_the_functions_that_stored_pickles_name_still_exist(name):
    reseed = pickle.loads(f"cvolery.functions.randomness\n{name}\n.".encode())

    generator = reseed(pickle.dumps(random.Random(0)), 1)

    assert generator.random() != random.Random(0).random()
