"""How much of the cluster each user holds and has held, and how long their tasks tend to run."""

from dataclasses import dataclass

_SHORTEST_RUN_S = 1.0


@dataclass(slots=True)
class Usage:
    """In CPUs, with other resources counted as the CPUs that they leave idle."""

    held: float = 0
    average: float = 0
    """Of `held` up to `at`, with the weight of the past halving in each half-life."""
    at: float = 0
    usual_s: float | None = None
    """How long a task with no time limit runs. Each one that ends has half the say."""
    usual_part: float | None = None
    """How much of its time limit a task uses, in the same way."""

    def average_at(self, now: float, half_life_s: float) -> float:
        kept: float = 0.5 ** ((now - self.at) / half_life_s)
        return kept * self.average + (1 - kept) * self.held

    def change(self, by: float, now: float, half_life_s: float) -> None:
        self.average, self.at = self.average_at(now, half_life_s), now
        self.held = round(self.held + by, 6)

    def note_run(self, ran_s: float, limit_s: float | None) -> None:
        ran_s = max(ran_s, _SHORTEST_RUN_S)
        if limit_s is None:
            self.usual_s = (ran_s + (self.usual_s or ran_s)) / 2
        else:
            part = min(ran_s / limit_s, 1)
            self.usual_part = (part + (self.usual_part or part)) / 2

    def expected_s(self, limit_s: float | None) -> float | None:
        return self.usual_s if limit_s is None else limit_s * (self.usual_part or 1)
