"""The one way in which a leader changes the state: by recording a fact."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from volery.status import JobState, NodeState
from volery_services.scheduler import facts, fold, views
from volery_services.scheduler.rules import Rules
from volery_services.scheduler.state import State


@dataclass
class Changes:
    """What has been recorded since the last batch, and what it touched."""

    facts: list["facts.Fact"] = field(default_factory=list)
    ranks: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By node, the keys of the ranks whose assignment has changed."""
    jobs: dict[int, JobState | None] = field(default_factory=dict)
    """The state that each touched job had before; None for a new one."""
    nodes: dict[str, NodeState | None] = field(default_factory=dict)


class Ledger:
    def __init__(self, state: State, rules: Rules, new_token: Callable[[], str]) -> None:
        self.state = state
        self.rules = rules
        self.new_token = new_token
        self.now = state.head.at
        self.changes = Changes()
        self.observers: list[Callable[[facts.Fact], None]] = []

    def record(self, fact: facts.Fact) -> None:
        state, changes = self.state, self.changes
        if isinstance(fact, facts.JobFact) and fact.job not in changes.jobs:
            changes.jobs[fact.job] = job.state if (job := state.jobs.get(fact.job)) else None
        if isinstance(fact, facts.NodeFact):
            self._touch_node(fact.node)
        if isinstance(fact, facts.RankEnded):
            self._touch_node(state.jobs[fact.job].running[fact.task].ranks[fact.rank].node)
        fold.apply(state, fact, self.now)
        changes.facts.append(fact)
        if isinstance(fact, facts.Placed | facts.Mustered | facts.Stopping | facts.RankEnded):
            attempt = state.jobs[fact.job].running[fact.task]
            numbers: Iterable[int] = range(len(attempt.ranks))
            if isinstance(fact, facts.RankEnded) and fact.rank != attempt.departed:
                numbers = [fact.rank]  # Only the first end is news to the other ranks.
            for number in numbers:
                changes.ranks[attempt.ranks[number].node].add(attempt.key(number))
        for observe in self.observers:
            observe(fact)

    def seal(self) -> tuple[facts.Batch | None, Changes]:
        """Close the batch. Nothing that depends on it may be sent until it is stored."""
        changes, self.changes = self.changes, Changes()
        if not changes.facts:
            return None, changes
        head = self.state.head
        head.position, head.at = head.position + 1, self.now
        batch = facts.Batch.model_construct(position=head.position, at=head.at, facts=changes.facts)
        return batch, changes

    def _touch_node(self, name: str) -> None:
        if name not in self.changes.nodes:
            node = self.state.nodes.get(name)
            self.changes.nodes[name] = views.service_state(self.state, node)[0] if node else None
