"""Fair share: how each user's use compares with what is due to them."""

from collections.abc import Iterable, Mapping

from volery_services.scheduler.state.cluster import State

_ROUNDING = 1e-9


class Shares:
    """Among the users who wait or run. Use is in CPUs for each unit of a user's weight."""

    def __init__(
        self, state: State, weights: Mapping[str, float], now: float, waiting: Iterable[str]
    ) -> None:
        self._state = state
        usage, half_life_s = state.head.usage, state.head.usage_half_life_s
        users = {*waiting, *(user for user, own in usage.items() if own.held)}
        self._weights = {user: weights.get(user, 1) for user in sorted(users)}
        self._total_weight = sum(self._weights.values()) or 1
        self._past = {
            u: usage[u].average_at(now, half_life_s) if u in usage else 0 for u in self._weights
        }
        self._fair_past = sum(self._past.values()) / self._total_weight
        self._held = {user: state.usage_of(user).held for user in self._weights}
        self._fair_held = sum(self._held.values()) / self._total_weight

    def recount(self, user: str) -> None:
        """Call once a task of theirs has been placed."""
        self._held[user] = self._state.usage_of(user).held
        self._fair_held = sum(self._held.values()) / self._total_weight

    def use_by(self, user: str) -> float:
        """What is held now counts too, or two floods would take turns of hours."""
        return (self._past[user] + self._held[user]) / self._weights[user]

    def is_over(self, user: str) -> bool:
        weight = self._weights[user] * (1 + _ROUNDING)
        return (
            self._past[user] > weight * self._fair_past
            or self._held[user] > weight * self._fair_held
        )

    def part_due_to(self, user: str) -> float:
        return self._weights[user] / self._total_weight
