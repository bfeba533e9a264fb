"""Which waiting job goes first. Each part of the policy decides one column of a job's standing."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from volery_services.scheduler.placement.shares import Shares
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.rules import Rules

PATIENCE = 8.0
"""The turnovers of the cluster after which a job that has been passed over goes first."""
PATIENCE_S = 2 * 86400.0
_PATIENCE_WITH_A_GUESS = 1.0
_INDULGENCE = 4


class Tier(IntEnum):
    OVERDUE = 0
    WITHIN_SHARE = 1
    OVER_SHARE = 2


class Standing(NamedTuple):
    """The lowest goes first. Under first come, first served, all but `job` are equal."""

    demotion: int
    """The steps of priority by which it is behind the highest that waits."""
    tier: Tier
    use: float
    work: float
    job: int

    @property
    def among_own(self) -> tuple[int, bool, float, int]:
        """Without the columns that are alike for all of one user's jobs."""
        return self.demotion, self.tier is not Tier.OVERDUE, self.work, self.job

    def lead_over(self, other: "Standing") -> str:
        """In words, for one that is lower."""
        if self.demotion != other.demotion:
            return "higher priority"
        if self.tier is Tier.OVERDUE and other.tier is not Tier.OVERDUE:
            return "passed over for too long"
        if (self.tier, self.use) != (other.tier, other.use):
            return "its user has had less lately"
        return "less work" if self.work != other.work else "submitted earlier"


class Order:
    """Of some waiting jobs, at one moment. Call `recount` once a task has been placed."""

    def __init__(
        self, state: State, rules: Rules, now: float, waiting: Iterable[Job], indulged: int
    ) -> None:
        self.indulged = indulged
        """How many starts heavy users have had for being overdue, since they last gave way."""
        self._state = state
        self._head = state.head
        self._rules = rules
        self._policy = rules.policy
        self._now = now
        waiting = list(waiting)
        self._top = max((job.spec.priority for job in waiting), default=0)
        users = (job.user for job in waiting)
        self.shares = Shares(state, rules.shares, now, users) if self._policy.fair else None

    def standing(self, job: Job) -> Standing:
        policy, shares = self._policy, self.shares
        demotion = self._demotion(job) if policy.priority else 0
        use = shares.use_by(job.user) if shares else 0
        is_over_share = shares is not None and shares.is_over(job.user)
        is_overdue = (policy.short or policy.fair) and self._has_waited(job, PATIENCE)
        # A flood soon is all overdue, so that alone cannot win heavy users every start.
        if is_overdue and not (is_over_share and self.indulged >= _INDULGENCE):
            return Standing(demotion, Tier.OVERDUE, 0, 0, job.id)
        work = self._work(job) if policy.short and not self.has_been_patient(job) else 0
        if is_over_share:
            return Standing(demotion, Tier.OVER_SHARE, use, work, job.id)
        return Standing(demotion, Tier.WITHIN_SHARE, 0 if policy.short else use, work, job.id)

    def has_been_patient(self, job: Job) -> bool:
        """Its size no longer counts against it. With no time limit, that was only a guess."""
        return self._has_waited(job, _PATIENCE_WITH_A_GUESS if job.limit_s is None else PATIENCE)

    def recount(self, job: Job, standing: Standing) -> None:
        if not self.shares:
            return
        if self.shares.is_over(job.user):
            self.indulged += standing.tier is Tier.OVERDUE
        elif self.indulged >= _INDULGENCE:
            self.indulged = 0
        self.shares.recount(job.user)

    def _has_waited(self, job: Job, turnovers: float) -> bool:
        at, then = job.queued
        return self._head.turnovers - then >= turnovers or self._now - at >= PATIENCE_S

    def _demotion(self, job: Job) -> int:
        """Waiting lifts a job to the highest priority, not past it: among equals it is nothing."""
        if job.spec.preemptible and self._policy.preempt:  # It would start only to be evicted.
            return self._top - job.spec.priority
        steps = int((self._now - job.queued.at) / self._rules.age_step_s)
        return max(self._top - job.spec.priority - steps, 0)

    def _work(self, job: Job) -> float:
        expected_s = self._state.usage_of(job.user).expected_s(job.limit_s)
        return job.width * job.idle_tasks * (expected_s or 1)
