"""The one way in which a leader changes the state: by recording a fact."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from volery.messages.protocol import rank_key
from volery.messages.status import JobState, NodeState
from volery_services.scheduler.state import facts, fold, views
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt, Job
from volery_services.scheduler.state.rules import Rules


@dataclass
class Changes:
    """What has been recorded since the last batch, and what it touched."""

    facts: list["facts.Fact"] = field(default_factory=list)
    ranks: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """By node, the keys of the ranks whose assignment has changed, in order."""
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
        if isinstance(fact, facts.JobFact):
            job = state.jobs.get(fact.job)
            if fact.job not in changes.jobs:
                changes.jobs[fact.job] = job.state if job else None
            if job:
                self._touch_ranks(job, fact)
        elif isinstance(fact, facts.NodeFact):
            self._touch_node(fact.node)
        fold.apply(state, fact, self.now)
        changes.facts.append(fact)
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

    def _touch_ranks(self, job: Job, fact: facts.JobFact) -> None:
        changed = self.changes.ranks
        match fact:
            case facts.RankEnded() | facts.RankExited():
                self._touch_leaving(job.running[fact.task], fact.rank)
            case facts.Placed():
                for number, node in enumerate(fact.nodes):
                    changed[node][rank_key(fact.token, number)] = None
            case facts.SentAhead():
                changed[fact.node] |= {rank_key(token, 0): None for token in fact.tokens.values()}
            case facts.GivenBack():
                self._touch_leaving(job.running[fact.task], 0)
            case facts.Abandoned() | facts.TasksCancelled():
                for task in job.storing:  # Their results may be waiting for room.
                    self._touch_attempt(job.running[task])
            case facts.Mustered() | facts.Stopping():
                self._touch_attempt(job.running[fact.task])

    def _touch_leaving(self, attempt: Attempt, number: int) -> None:
        self._touch_node(node := attempt.ranks[number].node)
        if attempt.departed is None:  # Only the first end is news to the other ranks.
            self._touch_attempt(attempt)
        else:
            self.changes.ranks[node][attempt.key(number)] = None
        if heir := self.state.next_in_line(attempt):
            self.changes.ranks[node][heir.key(0)] = None

    def _touch_attempt(self, attempt: Attempt) -> None:
        for number, rank in enumerate(attempt.ranks):
            self.changes.ranks[rank.node][attempt.key(number)] = None

    def _touch_node(self, name: str) -> None:
        if name not in self.changes.nodes:
            node = self.state.nodes.get(name)
            self.changes.nodes[name] = views.service_state(self.state, node)[0] if node else None
