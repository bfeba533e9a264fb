"""How much of the cluster each user holds, and has held lately."""

from dataclasses import dataclass


@dataclass(slots=True)
class Usage:
    """In CPUs, with other resources counted as the CPUs that they leave idle."""

    held: float = 0
    average: float = 0
    """Of `held` up to `at`, with the weight of the past halving in each half-life."""
    at: float = 0

    def average_at(self, now: float, half_life_s: float) -> float:
        kept: float = 0.5 ** ((now - self.at) / half_life_s)
        return kept * self.average + (1 - kept) * self.held

    def change(self, by: float, now: float, half_life_s: float) -> None:
        self.average, self.at = self.average_at(now, half_life_s), now
        self.held = round(self.held + by, 6)
