"""Serves `enqueue`: writes users' jobs to the intake stream, and acknowledges as JetStream does.

Users do not publish into the stream themselves. One header of theirs could stop it or drop another
user's message, and a write to disk for each job would be slow. So the jobs that arrive during one
write go into the next together.
"""

import asyncio
import contextlib
import heapq
import itertools
import secrets
from collections import deque
from typing import NamedTuple

from nats.aio.msg import Msg
from nats.js.api import Header

from volery import limits
from volery.errors import VoleryError
from volery.messages import subjects, verbs
from volery.messages.intake import (
    JOBS_PER_BATCH,
    STORED_TOPIC,
    STREAM,
    Enqueued,
    EnqueuedBatch,
    EnqueuedJob,
    seq_of,
)
from volery.runtime import clock, intake
from volery.runtime.fairness import FairCapacity
from volery.runtime.leadership import Leadership
from volery.runtime.request_gate import RequestGate
from volery.transport.bus import Bus
from volery.wire import encode, encode_jetstream_error

_BATCH_BYTES = 2 * limits.JOB_BYTES
_RETRY_S = 0.1
_RETRY_FOR_S = intake.DUPLICATE_WINDOW_S / 2
_CHECK_S = 0.25


class _Waiting(NamedTuple):
    job: EnqueuedJob
    reply: str


class _TermEnded(Exception):
    """The waiting jobs are dropped: another store may have stored them, or time is up."""


async def serve(bus: Bus, leadership: Leadership, gate: RequestGate) -> None:
    """Serve until cancelled. Start anew whenever another instance may have led."""
    while True:
        try:
            await _Term(bus, leadership, gate).run()
        except* (_TermEnded, VoleryError):
            await asyncio.sleep(_RETRY_S)


class _Term:
    def __init__(self, bus: Bus, leadership: Leadership, gate: RequestGate) -> None:
        self._bus = bus
        self._leadership = leadership
        self._term = leadership.term
        self._gate = gate
        self._stream = intake.stream_on(bus)
        self._token, self._numbers = secrets.token_hex(8), itertools.count(1)
        self._writers = asyncio.TaskGroup()
        self._waiting: dict[str, deque[_Waiting]] = {}
        self._room = FairCapacity(limits.BACKLOG_BYTES, "enqueued jobs waiting for a scheduler")
        self._stored: list[tuple[int, str, int]] = []
        """A heap with the sequence, user and weight of each batch in the stream."""

    async def run(self) -> None:
        await self._stream.open()
        async for sequence, batch in intake.read(self._stream, await self._stream.bounds()):
            self._room.hold(batch.user, weight := sum(job.weight for job in batch.jobs))
            self._stored.append((sequence, batch.user, weight))
        subject = subjects.api("*", verbs.ENQUEUE.name)
        async with self._writers, self._bus.subscribed(subject, self._on_message):
            while self._leadership.term == self._term:
                await asyncio.sleep(_CHECK_S)
                with contextlib.suppress(VoleryError):
                    await self._free_purged()
            raise _TermEnded

    async def _on_message(self, message: Msg) -> None:
        user = subjects.user_of(message.subject)
        message_id = (message.headers or {}).get(Header.MSG_ID, "")[: limits.NAME_CHARACTERS + 1]
        job = EnqueuedJob(message.data, message_id.encode(errors="replace").decode() or None)
        try:
            self._gate.check(user, verbs.ENQUEUE)
            limits.check_request_size(len(job.payload))
            self._room.take(user, job.weight)
        except VoleryError as error:
            return await self._bus.reply(message, encode_jetstream_error(error))
        if user not in self._waiting:
            self._waiting[user] = deque()
            self._writers.create_task(self._write_all(user))
        return self._waiting[user].append(_Waiting(job, message.reply))

    async def _write_all(self, user: str) -> None:
        """Write the user's jobs with one write in flight, which keeps their order."""
        waiting = self._waiting[user]
        while waiting:
            taken: list[_Waiting] = []
            weight = 0
            while waiting and len(taken) < JOBS_PER_BATCH:
                if weight + waiting[0].job.weight > _BATCH_BYTES:
                    break
                taken.append(waiting.popleft())
                weight += taken[-1].job.weight
            jobs = [it.job for it in taken]
            batch = EnqueuedBatch.model_construct(
                user=user, writer=self._token, number=next(self._numbers), jobs=jobs
            )
            sequence = await self._write(batch)
            heapq.heappush(self._stored, (sequence, user, weight))
            await self._bus.publish(subjects.internal(STORED_TOPIC), b"")
            for index, (_, reply) in enumerate(taken):
                if reply:
                    await self._bus.publish(
                        reply, Enqueued(stream=STREAM, seq=seq_of(sequence, index))
                    )
        del self._waiting[user]

    async def _write(self, batch: EnqueuedBatch) -> int:
        """Store the batch once, and return its sequence. An error leaves all senders to resend."""
        data, give_up_at = encode(batch), clock.now() + _RETRY_FOR_S
        while self._leadership.term == self._term and clock.now() < give_up_at:
            if self._leadership.leads():
                with contextlib.suppress(VoleryError):
                    return await self._stream.append(intake.SUBJECT, data, message_id=batch.id)
            await asyncio.sleep(_RETRY_S)
        raise _TermEnded

    async def _free_purged(self) -> None:
        first = (await self._stream.bounds()).start if self._stored else 0
        while self._stored and self._stored[0][0] < first:
            self._room.leave(*heapq.heappop(self._stored)[1:])
