"""The leader changes the state only by recording facts here, which collects them into batches."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import assert_never

from volery.messages.protocol import rank_key
from volery.messages.status import JobState
from volery_services.scheduler.state import facts, fold
from volery_services.scheduler.state.attempt import Attempt
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.rules import Rules


@dataclass
class Changes:
    """The facts recorded since the last batch, and the ranks, jobs and nodes that they touched."""

    facts: list["facts.Fact"] = field(default_factory=list)
    ranks: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """For each node, the keys of the ranks whose assignment has changed, in order."""
    jobs: dict[int, JobState | None] = field(default_factory=dict)
    """The state that each touched job last had in its user's feed, or None for a new job."""
    nodes: dict[str, None] = field(default_factory=dict)
    refused_users: dict[str, None] = field(default_factory=dict)


class Ledger:
    def __init__(self, state: State, rules: Rules, new_token: Callable[[], str]) -> None:
        self.state = state
        self.rules = rules
        self.new_token = new_token
        self.now = state.head.at
        self.changes = Changes()
        self.observers: list[Callable[[facts.Fact], None]] = []

    def record(self, fact: facts.Fact) -> None:
        """Apply the fact to the state, add it to the open batch, and tell the observers."""
        state, changes = self.state, self.changes
        if isinstance(fact, facts.JobFact):
            job = state.jobs.get(fact.job)
            if fact.job not in changes.jobs:
                changes.jobs[fact.job] = job.state if job else None
            if job:
                self._touch_ranks(job, fact)
        elif isinstance(fact, facts.NodeFact):
            changes.nodes[fact.node] = None
        elif isinstance(fact, facts.JobRefused):
            changes.refused_users[fact.user] = None
        elif isinstance(fact, facts.CommitteeChosen):
            for name in state.nodes:
                changes.ranks.setdefault(name, {})
        fold.apply(state, fact, self.now)
        changes.facts.append(fact)
        for observe in self.observers:
            observe(fact)

    def seal(self) -> tuple[facts.Batch | None, Changes]:
        """Close and return the open batch. Send nothing that depends on it until it is stored."""
        changes, self.changes = self.changes, Changes()
        if not changes.facts:
            return None, changes
        head = self.state.head
        head.position, head.at = head.position + 1, self.now
        batch = facts.Batch.model_construct(position=head.position, at=head.at, facts=changes.facts)
        return batch, changes

    def _touch_ranks(self, job: Job, fact: facts.AnyFactOfAJob) -> None:
        """Mark the ranks whose assignments the fact is about to change."""
        changed = self.changes.ranks
        match fact:
            case facts.RankEnded() | facts.RankExited():
                self._touch_leaving(job.running[fact.task], fact.rank)
            case facts.Placed():
                for number, node in enumerate(fact.nodes):
                    changed[node][rank_key(fact.token, number)] = None
            case facts.AttemptEnded() | facts.RankStarted() | facts.JobSubmitted():
                pass  # These are frequent, so they come early.
            case facts.Prefetched():
                changed[fact.node] |= {rank_key(token, 0): None for token in fact.tokens.values()}
            case facts.TaskReturned():
                self._touch_leaving(job.running[fact.task], 0)
            case facts.Abandoned() | facts.TasksCancelled():
                for task in job.storing:  # Their results may be waiting for room.
                    self._touch_attempt(job.running[task])
            case facts.Updated():
                for attempt in job.running.values():
                    self._touch_attempt(attempt)
            case facts.RendezvousSet() | facts.Stopping():
                self._touch_attempt(job.running[fact.task])
            case facts.ParentEnded() | facts.GatesUpdated() | facts.Reopened() | facts.Scaled():
                pass
            case (
                facts.JobForgotten()
                | facts.RankPrepared()
                | facts.HealthChanged()
                | facts.CheckpointCommitted()
                | facts.HoldSet()
                | facts.RolledOut()
                | facts.ImagePinned()
                | facts.RankProgressed()
                | facts.Began()
                | facts.InputsDropped()
                | facts.LossExplained()
            ):
                pass
            case _:
                assert_never(fact)

    def _touch_leaving(self, attempt: Attempt, number: int) -> None:
        self.changes.nodes[node := attempt.ranks[number].node] = None
        if attempt.departed is None:  # The other ranks are told only of the first exit.
            self._touch_attempt(attempt)
        else:
            self.changes.ranks[node][attempt.key(number)] = None
        if successor := self.state.next_prefetched(attempt):
            self.changes.ranks[node][successor.key(0)] = None

    def _touch_attempt(self, attempt: Attempt) -> None:
        for number, rank in enumerate(attempt.ranks):
            self.changes.ranks[rank.node][attempt.key(number)] = None
