"""Lets a node report only for the host that the scheduler has accepted from it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.messages import api, subjects
from volery.messages.directory_snapshot import CheckHost
from volery.messages.topology import RttReport
from volery.runtime import clock
from volery.transport.bus import Bus

log = structlog.get_logger()

_ANSWER_S = 1.0
_TRUSTED_S = 60.0
_Accept = Callable[[str, RttReport], Awaitable[None]]


class _Verdict(NamedTuple):
    host: str | None
    """The accepted host, or None if the scheduler refused it."""
    at: float


class HostVerifier:
    """Passes verified reports to `accept`. While no scheduler answers, a node keeps its host."""

    def __init__(self, bus: Bus, group: asyncio.TaskGroup, accept: _Accept) -> None:
        self._bus = bus
        self._group = group
        self._accept = accept
        self._verdicts: dict[str, _Verdict] = {}
        """The scheduler's latest answer for each node, oldest first."""
        self._waiting: dict[str, RttReport] = {}

    async def on_report(self, subject: str, report: RttReport) -> None:
        verdict = self._verdicts.get(node := subjects.node_of(subject))
        if verdict and verdict.host == report.host and clock.now() - verdict.at < _TRUSTED_S:
            await self._accept(node, report)
        elif node in self._waiting:
            self._waiting[node] = report
        elif len(self._waiting) < limits.TOPOLOGY_NODES:
            self._waiting[node] = report
            self._group.create_task(self._verify(node, report.host))

    async def _verify(self, node: str, host: str) -> None:
        is_accepted = await self._ask(node, host)
        if (latest := self._waiting.pop(node)).host == host and is_accepted:
            await self._accept(node, latest)

    async def _ask(self, node: str, host: str) -> bool:
        question, earlier = CheckHost(node=node, host=host), self._verdicts.get(node)
        try:
            await self._bus.request(question.subject, question, api.Done, _ANSWER_S)
        except VoleryError as error:
            if error.code != "denied":
                return earlier is None or earlier.host == host
            if earlier is None or earlier.host:
                log.warning("ignoring a node's distances", node=node, cause=error.message)
            self._note(node, None)
            return False
        self._note(node, host)
        return True

    def _note(self, node: str, host: str | None) -> None:
        self._verdicts.pop(node, None)
        self._verdicts[node] = _Verdict(host, clock.now())
        if len(self._verdicts) > 2 * limits.TOPOLOGY_NODES:
            del self._verdicts[next(iter(self._verdicts))]
