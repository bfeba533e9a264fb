"""Decides which waiting job goes first. Each option of the policy sets one field of a sort key."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.rules import Rules

OVERDUE_AFTER_VIRTUAL, OVERDUE_AFTER_S = 8.0, 2 * 86400.0
"""A job goes first once it has waited this much `Head.virtual_time`, or this many seconds."""
_GUESS_EXPIRES_AFTER = 1.0
_MOST_OVERDUE_STARTS = 4
_ROUNDING = 1e-9


class Tier(IntEnum):
    OVERDUE = 0
    WITHIN_SHARE = 1
    OVER_SHARE = 2


class SortKey(NamedTuple):
    """The job with the lowest key goes first. Under first come, first served only `job` differs."""

    demotion: int
    """The steps by which the job's aged priority is below the highest that waits."""
    tier: Tier
    use: float
    work: float
    job: int

    @property
    def within_user(self) -> tuple[int, bool, float, int]:
        """The key without the parts that all jobs of one user share."""
        return self.demotion, self.tier is not Tier.OVERDUE, self.work, self.job

    def reason_before(self, other: "SortKey") -> str:
        """Say why this key's job goes before that of the higher key `other`."""
        if self.demotion != other.demotion:
            return "higher priority"
        if self.tier is Tier.OVERDUE and other.tier is not Tier.OVERDUE:
            return "passed over for too long"
        if (self.tier, self.use) != (other.tier, other.use):
            return "its user has used less recently"
        return "less work" if self.work != other.work else "submitted earlier"


class Order:
    """Gives sort keys to waiting jobs during one pass. Call `recount` after placing a task."""

    def __init__(
        self, state: State, rules: Rules, now: float, waiting: list[Job], overdue_starts: int
    ) -> None:
        self.overdue_starts = overdue_starts
        """How often users over their share went first as overdue, since others last had a turn."""
        self._state = state
        self._rules = rules
        self._policy = rules.policy
        self._now = now
        self._top = max((job.spec.priority for job in waiting), default=0)
        users = (job.user for job in waiting)
        self.shares = FairShares(state, rules.shares, now, users) if self._policy.fair else None

    def key(self, job: Job) -> SortKey:
        policy, shares = self._policy, self.shares
        demotion = self._demotion(job) if policy.priority else 0
        use = shares.use_by(job.user) if shares else 0
        is_over_share = shares is not None and shares.is_over(job.user)
        is_overdue = (policy.short or policy.fair) and self._has_waited(job, OVERDUE_AFTER_VIRTUAL)
        # All of a flood soon becomes overdue, which must not win its user every start.
        if is_overdue and not (is_over_share and self.overdue_starts >= _MOST_OVERDUE_STARTS):
            return SortKey(demotion, Tier.OVERDUE, 0, 0, job.id)
        work = self._work(job) if policy.short and not self.has_waited_long(job) else 0
        if is_over_share:
            return SortKey(demotion, Tier.OVER_SHARE, use, work, job.id)
        return SortKey(demotion, Tier.WITHIN_SHARE, 0 if policy.short else use, work, job.id)

    def has_waited_long(self, job: Job) -> bool:
        """Return whether the job's size no longer delays it. A guessed size expires sooner."""
        virtual_time = _GUESS_EXPIRES_AFTER if job.limit_s is None else OVERDUE_AFTER_VIRTUAL
        return self._has_waited(job, virtual_time)

    def recount(self, job: Job, key: SortKey) -> None:
        if not self.shares:
            return
        if self.shares.is_over(job.user):
            self.overdue_starts += key.tier is Tier.OVERDUE
        elif self.overdue_starts >= _MOST_OVERDUE_STARTS:
            self.overdue_starts = 0
        self.shares.recount(job.user)

    def _has_waited(self, job: Job, virtual_time: float) -> bool:
        waited = self._state.head.virtual_time - job.queued.virtual_time
        return waited >= virtual_time or self._now - job.queued.at >= OVERDUE_AFTER_S

    def _demotion(self, job: Job) -> int:
        """Return how far the job is below the top priority. Ageing closes the gap, but no more."""
        if job.spec.preemptible and self._policy.preempt:  # It would start only to be evicted.
            return self._top - job.spec.priority
        steps = int((self._now - job.queued.at) / self._rules.age_step_s)
        return max(self._top - job.spec.priority - steps, 0)

    def _work(self, job: Job) -> float:
        expected_s = self._state.usage_of(job.user).expected_s(job.limit_s)
        return job.width * job.idle_tasks * (expected_s or 1)


class FairShares:
    """Compares the use of each user who waits or runs with the share that their weight gives."""

    def __init__(
        self, state: State, weights: Mapping[str, float], now: float, waiting: Iterable[str]
    ) -> None:
        self._state = state
        usage, half_life_s = state.head.usage, state.head.usage_half_life_s
        users = sorted({*waiting, *(user for user, own in usage.items() if own.held)})
        self._weights = {user: weights.get(user, 1) for user in users}
        self._total_weight = sum(self._weights.values()) or 1
        self._past = {u: usage[u].average_at(now, half_life_s) if u in usage else 0 for u in users}
        self._fair_past = sum(self._past.values()) / self._total_weight
        self._held = {user: state.usage_of(user).held for user in users}
        self._fair_held = sum(self._held.values()) / self._total_weight

    def recount(self, user: str) -> None:
        self._held[user] = self._state.usage_of(user).held
        self._fair_held = sum(self._held.values()) / self._total_weight

    def use_by(self, user: str) -> float:
        """Return past plus current CPUs per weight. By the past alone, turns would last hours."""
        return (self._past[user] + self._held[user]) / self._weights[user]

    def is_over(self, user: str) -> bool:
        weight = self._weights[user] * (1 + _ROUNDING)
        was_over = self._past[user] > weight * self._fair_past
        return was_over or self._held[user] > weight * self._fair_held

    def fraction_due_to(self, user: str) -> float:
        return self._weights[user] / self._total_weight
