"""Sends a job's short tasks ahead, so that a node need not wait a round trip for each.

Such a task takes no room. It waits in the node's **line** for a **seat**: the room of a task of the
same job, which passes straight on when that one ends. A line is only fed while its job would win
that room anyway, and holds so little work that whoever comes to stand before it soon has its turn.
"""

import itertools
import statistics
from collections import defaultdict

from volery import limits
from volery_services.scheduler.placement.placer import Placement
from volery_services.scheduler.placement.queue import Turn
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Node

HORIZON_S = 0.1
"""The work that a line holds for each seat."""

_MOST_PER_SEAT = 128
_RIVALS_COMPARED = 8


class Lookahead:
    def __init__(self, ledger: Ledger, placement: Placement) -> None:
        self._ledger = ledger
        self._state = ledger.state
        self._placement = placement
        self._took_s: defaultdict[tuple[int, str], list[float]] = defaultdict(list)
        self._turned_down: set[tuple[int, str]] = set()

    def note_end(self, job: int, node: str, took_s: float) -> None:
        self._took_s[job, node].append(took_s)

    def note_return(self, job: int, node: str) -> None:
        self._turned_down.add((job, node))

    def run(self) -> None:
        """Feed the lines of the nodes that have just shown a job's tasks to be short."""
        took_s, self._took_s = self._took_s, defaultdict(list)
        turned_down, self._turned_down = self._turned_down, set()
        turns: list[Turn] | None = None
        for (job_id, name), samples in took_s.items():
            job, node = self._state.jobs.get(job_id), self._state.nodes.get(name)
            if not (job and node and node.takes_work) or (job_id, name) in turned_down:
                continue
            if count := self._shortfall(job, node, statistics.fmean(samples)):
                turns = self._placement.turns() if turns is None else turns
                if self._is_next(job, node, turns):
                    self._send(job, node, count)

    def _shortfall(self, job: Job, node: Node, pace_s: float) -> int:
        if pace_s > HORIZON_S or not (job.startable > 0 and job.seats and _may_be_sent_ahead(job)):
            return 0
        load = self._state.loads[node.name]
        lined_up = len(load.lines.get(job.id, ()))
        its_ranks = (a.ranks[number] for a, number in load.ranks.values() if a.job == job.id)
        seats = sum(not rank.has_exited for rank in its_ranks) - lined_up
        # Lines shrink as the job runs out, so that its seats all finish together.
        fair_part = (job.startable + job.lined_up) // (2 * job.seats)
        per_seat = int(min(HORIZON_S / pace_s, _MOST_PER_SEAT, fair_part))
        return max(min(seats * per_seat - lined_up, limits.RANKS_PER_NODE - len(load.ranks)), 0)

    def _is_next(self, job: Job, node: Node, turns: list[Turn]) -> bool:
        """Whether nothing that stands before the job's fresh tasks could use this node."""
        finder = self._placement.latest.finder
        feasible = (turn for turn in turns if finder.could_fit(turn.job))
        for turn in itertools.islice(feasible, 1 + _RIVALS_COMPARED):
            if turn.job is job and turn.task not in job.setbacks:
                return True
            if finder.fit_for(turn.job, turn.task).once_drained(node):
                break
        return False

    def _send(self, job: Job, node: Node, count: int) -> None:
        ledger = self._ledger
        if tasks := {task: ledger.new_token() for task in itertools.islice(job.fresh(), count)}:
            grace = ledger.rules.timing.grace(job.fixed_grace_s)
            ledger.record(facts.SentAhead(job=job.id, node=node.name, tokens=tasks, grace=grace))


def _may_be_sent_ahead(job: Job) -> bool:
    """Not if the scheduler must have a say between any two tasks, or know which have begun."""
    spec = job.spec
    is_watched = spec.max_running or spec.max_fails is not None or spec.preemptible
    is_plain = job.goes_anywhere and not (spec.service or spec.gpus or spec.is_gang)
    return is_plain and not is_watched and spec.requeues > 0
