"""Provides measured and generated round-trip matrices for tests."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.paths import DATA


def outside_data(name: str) -> Path:
    path = DATA / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is not here")
    return path


def racks(*sizes: int, inside: float = 50, across: float = 1000, seed: int = 0) -> np.ndarray:
    """Return round trips for racks of these sizes, each up to 20% over `inside` or `across`."""
    rack = np.repeat(np.arange(len(sizes)), sizes)
    base = np.where(rack[:, None] == rack, inside, across)
    upper = np.triu(base * np.random.default_rng(seed).uniform(1, 1.2, base.shape), 1)
    return (upper + upper.T).round(1)
