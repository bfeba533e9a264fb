"""The asyncio client. It resends through a failover, and hides paging and long polls."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from volery import api, limits, subjects
from volery.bus import Bus
from volery.errors import VoleryError
from volery.home import CLIENT_CREDENTIAL, Credential, find_home
from volery.spec import JobSpec
from volery.status import Endpoint, JobState, JobStatus, LogChunk, NodeStatus
from volery.wire import M, Message, build

if TYPE_CHECKING:
    from volery.topology.snapshot import Topology

_FIRST_TRY_S, _LONGEST_TRY_S = 1.0, 3.0
_RESEND_PAUSE_S = 0.2
_POLL_S = 2.0
_OUTAGE_S = 900.0


class AsyncClient:
    """A connection to a cluster, made on first use. Refusals and failures raise `VoleryError`.

    `credential` is a credential file, by default the current user's. A request that nobody
    answers is sent again for `timeout_s`, which is long enough for a failover.
    """

    def __init__(
        self, credential: str | os.PathLike[str] | None = None, *, timeout_s: float = 20
    ) -> None:
        self._credential = Credential.load(Path(credential or find_home() / CLIENT_CREDENTIAL))
        self._timeout_s = timeout_s
        self._bus: Bus | None = None
        self._connecting = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._connected()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if bus := self._bus:
            self._bus = None
            await bus.close()

    async def submit(self, /, command: Sequence[str] | JobSpec = (), **fields: Any) -> int:
        """Submit a command with any fields of `JobSpec`, and return its id once it is stored.

        Unless told otherwise, the job starts in this folder and with this PATH, where it can.
        """
        given = dict(command) if isinstance(command, JobSpec) else {"command": command}
        given |= fields
        defaults = {
            "key": secrets.token_hex(12),  # Makes a resend safe.
            "submit_dir": os.getcwd(),
            "submit_path": os.environ.get("PATH"),
        }
        unset = {name: value for name, value in defaults.items() if given.get(name) is None}
        spec = build(JobSpec, **given | unset)
        payload = spec.model_dump_json(exclude_defaults=True).encode()
        limits.check_request_size(len(payload))
        return (await self._ask("submit", payload, api.Submitted)).id

    async def status(self, job: int) -> JobStatus:
        return await self._ask("status", build(api.AboutJob, id=job), JobStatus)

    async def wait(self, job: int, timeout_s: float | None = None) -> JobStatus:
        """The job's status once it has ended. After `timeout_s`, raises the code `timeout`."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        patience_s = self._timeout_s
        while True:
            left_s = max(deadline - time.monotonic(), 0)
            request = build(api.Wait, id=job, wait_s=min(left_s, _POLL_S))
            status = await self._ask("wait", request, JobStatus, request.wait_s, patience_s)
            if status.state.ended:
                return status
            if time.monotonic() >= deadline:
                raise VoleryError("timeout", f"job {job} is still {status.state}: {status.reason}")
            patience_s = max(self._timeout_s, min(left_s, _OUTAGE_S))

    async def logs(
        self,
        job: int,
        *,
        task: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        follow: bool = False,
    ) -> AsyncIterator[LogChunk]:
        """The output of each task's latest attempt. With `follow`, until the job has ended."""
        request = build(
            api.ReadLogs,
            id=job,
            task=task,
            rank=rank,
            attempt=attempt,
            follow=follow,
            wait_s=_POLL_S if follow else 0,
        )
        patience_s = self._timeout_s
        while True:
            page = await self._ask("logs", request, api.LogPage, request.wait_s + 1, patience_s)
            for chunk in page.chunks:
                yield chunk
            if page.cursor is None:
                return
            request = request.model_copy(update={"cursor": page.cursor})
            patience_s = max(self._timeout_s, _OUTAGE_S if follow else 0)

    async def cancel(self, job: int) -> JobStatus:
        """Have the job stopped. It ends once its processes are gone, which `wait` waits for."""
        return await self._ask("cancel", build(api.AboutJob, id=job), JobStatus)

    async def jobs(
        self,
        *,
        user: str | None = None,
        states: Iterable[JobState | str] = (),
        limit: int | None = None,
    ) -> list[JobStatus]:
        """The jobs that are kept, or the latest `limit` of them, oldest first."""
        request = build(
            api.ListJobs, user=user, states=[states] if isinstance(states, str) else list(states)
        )
        found: list[JobStatus] = []
        while True:
            page = await self._ask("jobs", request, api.JobPage)
            found += page.jobs
            if page.cursor is None or (limit is not None and len(found) >= limit):
                return found[:limit][::-1]
            request = request.model_copy(update={"cursor": page.cursor})

    async def scale(self, job: int, replicas: int) -> JobStatus:
        return await self._ask("scale", build(api.Scale, id=job, replicas=replicas), JobStatus)

    async def endpoints(self, job: int) -> list[Endpoint]:
        """The addresses of a service's healthy replicas."""
        return (await self._ask("endpoints", build(api.AboutJob, id=job), api.Endpoints)).endpoints

    async def nodes(self) -> list[NodeStatus]:
        found: list[NodeStatus] = []
        cursor = None
        while True:
            page = await self._ask("nodes", api.ListNodes(cursor=cursor), api.NodePage)
            found += page.nodes
            if (cursor := page.cursor) is None:
                return found

    async def drain(
        self,
        node: str,
        *,
        deadline: timedelta | float | str | None = None,
        reason: str | None = None,
    ) -> NodeStatus:
        """Give the node no new work, and evict what still runs there after `deadline`."""
        request = build(api.Drain, node=node, deadline=deadline, reason=reason)
        return await self._ask("drain", request, NodeStatus)

    async def resume(self, node: str) -> NodeStatus:
        return await self._ask("resume", build(api.AboutNode, node=node), NodeStatus)

    async def remove(self, node: str) -> None:
        """Forget a node that has failed."""
        await self._ask("remove", build(api.AboutNode, node=node), api.Done)

    async def topology(self) -> "Topology":
        from volery.topology.fetch import fetch  # It loads numpy.

        return await fetch(lambda request, reply: self._ask("topology", request, reply))

    async def _connected(self) -> Bus:
        async with self._connecting:
            self._bus = self._bus or await Bus.connect(self._credential, "client")
        return self._bus

    async def _ask(
        self,
        verb: str,
        request: Message | bytes,
        reply: type[M],
        wait_s: float = 0,
        patience_s: float | None = None,
    ) -> M:
        """`wait_s` is how long the service may hold the request before it answers."""
        bus = self._bus or await self._connected()
        subject = subjects.api(self._credential.user, verb)
        give_up_at = time.monotonic() + (patience_s or self._timeout_s)
        try_s = _FIRST_TRY_S
        while True:
            try:
                answer = await bus.request(subject, request, reply, wait_s + try_s)
            except VoleryError as error:
                if error.code != "unavailable" or time.monotonic() >= give_up_at:
                    raise
                bus.note_silence()
            else:
                bus.note_answer()
                return answer
            await asyncio.sleep(_RESEND_PAUSE_S)
            try_s = min(try_s + 0.1, _LONGEST_TRY_S)
