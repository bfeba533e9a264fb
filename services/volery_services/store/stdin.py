"""Passes standard input from a job's client to its tasks. The store keeps none of it.

Both sides repeat their requests, so a chunk that finds nobody waiting is simply sent again.
"""

import asyncio
import contextlib
from collections import OrderedDict
from dataclasses import dataclass, field

from volery.messages import stdin, store_queries, subjects
from volery.messages.stdin import AskInput, InputAnswer, InputChunk, InputWanted, SendInput
from volery.runtime import clock
from volery.transport.bus import Bus
from volery_services.store.scheduler_client import ask_scheduler, check_rank

_MAX_OFFSETS = 64


@dataclass
class _Channel:
    client_seen_at: float
    used_at: float = 0
    waiting: dict[asyncio.Future[InputChunk], int] = field(default_factory=dict)
    """The offset that each waiting task has asked for."""
    has_asked: asyncio.Event = field(default_factory=asyncio.Event)

    async def next_request(self) -> None:
        self.has_asked.clear()
        await self.has_asked.wait()


class InputRelay:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._channels: OrderedDict[str, _Channel] = OrderedDict()

    async def on_client(self, subject: str, request: SendInput) -> InputWanted:
        """Give a chunk to the tasks that wait for it, and return the offsets wanted next."""
        question = store_queries.FindJob(user=subjects.user_of(subject), job=request.id)
        job = await ask_scheduler(self._bus, question, store_queries.FoundJob)
        channel = self._channel(job.token)
        channel.client_seen_at = clock.now()
        chunk = request.chunk
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(stdin.HOLD_S):
                # Across a long link, a task is often between two requests when its chunk comes.
                while chunk and chunk.offset not in channel.waiting.values():
                    await channel.next_request()
                for future, offset in list(channel.waiting.items()):
                    if chunk and chunk.offset == offset:
                        del channel.waiting[future]
                        future.set_result(chunk)
                if not channel.waiting:
                    await channel.next_request()
        return InputWanted(offsets=sorted(set(channel.waiting.values()))[:_MAX_OFFSETS])

    async def on_node(self, subject: str, request: AskInput) -> InputAnswer:
        """Wait briefly for the chunk that a task asks for. Report it lost if the client is gone."""
        grant = await check_rank(self._bus, subjects.node_of(subject), request.token, request.rank)
        channel = self._channel(grant.job_token)
        if clock.now() - channel.client_seen_at > stdin.CLIENT_GONE_S:
            return InputAnswer(chunk=InputChunk(offset=request.offset, state="lost"))
        future: asyncio.Future[InputChunk] = asyncio.Future()
        channel.waiting[future] = request.offset
        channel.has_asked.set()
        try:
            await asyncio.wait([future], timeout=stdin.HOLD_S)
        finally:
            channel.waiting.pop(future, None)
        return InputAnswer(chunk=future.result() if future.done() else None)

    def _channel(self, job_token: str) -> _Channel:
        """Return the job's channel, and create it if it is new."""
        # Idle channels are dropped, so that a bus outage does not count as a client's silence.
        now, channels = clock.now(), self._channels
        while channels and now - next(iter(channels.values())).used_at > stdin.CLIENT_GONE_S / 4:
            channels.popitem(last=False)
        channels[job_token] = channel = channels.pop(job_token, None) or _Channel(now)
        channel.used_at = now
        return channel
