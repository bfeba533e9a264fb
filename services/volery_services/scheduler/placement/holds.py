"""What a claim means in one pass: when its nodes will be free, and who may have them meanwhile."""

from dataclasses import dataclass
from typing import Self

from volery_services.scheduler.placement.fit import Fit, Kept
from volery_services.scheduler.placement.free_resources import Basis, Rooms, Timeline
from volery_services.scheduler.placement.order import PATIENCE, PATIENCE_S
from volery_services.scheduler.placement.reservations import Claim
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger


@dataclass(frozen=True)
class Hold:
    job: int
    kept: dict[str, Kept]
    until: float
    basis: Basis
    leeway_s: float
    """How far past `until` the time limit of a task may reach that should end in time."""
    trusts_guesses: bool
    """Whether a task with no time limit may pass if it should end in time."""

    @classmethod
    def of(cls, ledger: Ledger, fit: Fit, claim: Claim) -> Self:
        state, job, policy = ledger.state, fit.job, ledger.rules.policy
        timeline = _until_it_fits(state, fit, claim, ledger.now)
        # Guesses may be wrong again and again, so a job that has waited on and on takes none.
        waited_s = ledger.now - job.queued.at
        overdue_by = (
            0 if claim.patient_since is None else state.head.turnovers - claim.patient_since
        )
        takes_risks, is_sure = (
            policy.short and waited_s < PATIENCE_S,
            timeline.basis is Basis.LIMITS,
        )
        trusts_guesses = takes_risks and not is_sure and overdue_by < PATIENCE
        leeway_s = waited_s if takes_risks and overdue_by < 1 else 0
        if policy.backfill:
            kept = _kept(
                state, job, claim, timeline.rooms if is_sure or trusts_guesses else Rooms(state)
            )
        else:
            usable = filter(fit.once_drained, state.open.values())
            kept = {node.name: Kept(job.id, user=job.user) for node in usable}
        return cls(job.id, kept, timeline.at, timeline.basis, leeway_s, trusts_guesses)

    def lets_pass(self, job: Job, expected_s: float | None, now: float) -> bool:
        """Whether a task of the job would be gone in time."""
        left_s = self.until - now
        should_end_in_time = expected_s is not None and expected_s <= left_s
        if job.limit_s is None:
            return should_end_in_time and self.trusts_guesses and not job.spec.service
        return job.limit_s <= left_s + (self.leeway_s if should_end_in_time else 0)


def _until_it_fits(state: State, fit: Fit, claim: Claim, now: float) -> Timeline:
    timeline = Timeline(state, claim.selection.ranks_on, now)
    slots = fit.given(timeline.rooms)
    for name, ranks in claim.nodes.items():
        while slots(state.nodes[name]) < ranks and next(timeline, None):
            pass
    timeline.settle()
    return timeline


def _kept(state: State, job: Job, claim: Claim, rooms: Rooms) -> dict[str, Kept]:
    """`rooms` is what can be counted on when the job is due to start."""
    if job.spec.exclusive:
        names = (name for host in claim.selection.ranks_on for name in state.hosts[host])
        return {name: Kept(job.id, user=job.user) for name in names}
    for name, ranks in claim.nodes.items():
        rooms.charge(job, name, ranks)
    return {name: Kept(job.id, dict(rooms.free(name)), job.user) for name in claim.nodes}
