"""Divides something that users compete for, such as room in a store. Pure."""

import math
from collections.abc import Iterable


def fair_share(amounts: Iterable[float], capacity: float) -> float:
    """The most that any one user may keep if all must fit. Those who have less keep all they have.

    What they leave unused goes to the others, so it is never below an equal part of the capacity.
    """
    ascending = sorted(amounts)
    for done, amount in enumerate(ascending):
        if amount > (equal := capacity / (len(ascending) - done)):
            return equal
        capacity -= amount
    return math.inf
