"""In one line, why a task that is ready to run has no node."""

from collections import defaultdict
from collections.abc import Hashable

from volery.messages.status import NodeGroup
from volery_services.scheduler.placement.fit import Fit
from volery_services.scheduler.placement.passes import Pass
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job

_CAUSES_SHOWN = 5
_NAMES_SHOWN = 8


class Reasons:
    """After one pass. Jobs that are alike share an answer, which keeps a list of jobs cheap."""

    def __init__(self, state: State, during: Pass) -> None:
        self._state = state
        self._during = during
        self._known: dict[Hashable, str] = {}

    def of(self, job: Job) -> str:
        kept = self._during.kept_from(job)
        if (key := (job.needs, next(iter(kept), None))) not in self._known:
            self._known[key] = self.against(Fit(self._state, job, kept))
        return self._known[key]

    def against(self, fit: Fit) -> str:
        if not self._state.nodes:
            return "no node has joined the cluster"
        if waiting := len(self._state.head.unaccounted):
            return f"the log was restored, and {waiting} node(s) have yet to rejoin"
        finder = self._during.finder
        if shortfall := finder.shortfall(fit.job):
            return shortfall.reason
        verdict = "waiting for room" if finder.could_fit(fit.job) else self._misfit(fit.job)
        census = (f"{group.count} {group.cause}" for group in self.groups(fit)[:_CAUSES_SHOWN])
        return f"{verdict} (nodes: {', '.join(census)})"

    def groups(self, fit: Fit) -> list[NodeGroup]:
        """The largest first."""
        by_cause = defaultdict(list)
        for name, node in self._state.nodes.items():
            by_cause[fit.obstacle(node)].append(name)
        return [
            NodeGroup(cause=cause, count=len(names), names=sorted(names)[:_NAMES_SHOWN])
            for cause, names in sorted(by_cause.items(), key=lambda group: -len(group[1]))
        ]

    def _misfit(self, job: Job) -> str:
        fit, spec = Fit(self._state, job), job.spec
        verdict = "no room even if all other jobs ended"
        if not (offers := fit.offers(self._state.nodes.values(), fit.once_drained)):
            return verdict
        if spec.nodes:
            return f"{verdict}: it needs {spec.nodes} hosts, and {len(offers)} would do"
        room = (max if spec.single_host else sum)([offer.slots for offer in offers])
        return f"{verdict}: {room} of its {spec.rank_count} ranks would fit"
