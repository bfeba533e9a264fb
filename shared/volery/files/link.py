"""Sends a user's or a node's requests to the store, with retries and flow control."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from volery.files.blobs import Progress, unwatched
from volery.files.direct import Reachability
from volery.files.heap import share_one_heap
from volery.messages import subjects
from volery.messages.verbs import Q, Verb
from volery.transport.bus import Bus
from volery.transport.channel import Call, Channel
from volery.transport.connection import Connection
from volery.wire import M, Request, build, decode_reply, encode

_SLOTS = 8


class ChunkSlots:
    """Limits the chunks that all the transfers of a link hold in memory."""

    def __init__(self) -> None:
        self.large_upload_lock = asyncio.Lock()
        self.free = asyncio.Semaphore(_SLOTS)
        self._transfers = 0

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1

    @property
    def per_transfer(self) -> int:
        """How many chunks one transfer may hold, whether on their way or waiting to be written."""
        return max(_SLOTS // self._transfers, 1)


@dataclasses.dataclass(frozen=True)
class StoreLink:
    """A client of the store. Requests are idempotent, so each is retried for `retry_for_s`.

    That time counts from the last byte that got through.
    """

    channel: Channel
    subject_of: Callable[[str], str]
    retry_for_s: float
    slots: ChunkSlots = dataclasses.field(default_factory=ChunkSlots)
    bucket: Reachability = dataclasses.field(default_factory=Reachability)
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of `ForRank`, which are added to each request that is made for a rank."""
    progress: Progress = unwatched
    """Called as each blob is sent or fetched through this link."""

    @classmethod
    def of_user(cls, bus: Bus, retry_for_s: float) -> Self:
        return cls(Channel(bus), partial(subjects.api, bus.credential.user), retry_for_s)

    @classmethod
    async def over(cls, connection: Connection) -> Self:
        subject_of = partial(subjects.api, connection.credential.user)
        return cls(await connection.channel(), subject_of, connection.retry_for_s)

    @classmethod
    def of_node(cls, bus: Bus, retry_for_s: float, node: str) -> Self:
        """Return a link over a connection that carries nothing else."""
        # If the link slows down under a large window, only closing it makes room for heartbeats.
        bus.waits_out_queues = False
        share_one_heap()
        return cls(Channel(bus), partial(subjects.from_node, node), retry_for_s)

    @property
    def bus(self) -> Bus:
        return self.channel.bus

    def for_rank(self, token: str, rank: int) -> Self:
        return dataclasses.replace(self, identity={"token": token, "rank": rank})

    def request(self, model: type[Request], /, **fields: object) -> bytes:
        request = build(model, **self.identity, **fields)
        return request.model_dump_json(exclude_defaults=True).encode()

    def is_away(self, verb: Verb[Any, Any]) -> bool:
        """Return whether the latest request with this verb found the store unavailable."""
        return self.channel.outages[self.subject_of(verb.name)].error is not None

    async def ask(self, verb: Verb[Q, M], request: Q | bytes, **options: Any) -> M:
        return decode_reply(verb.reply, await self.exchange(verb, request, **options))

    async def exchange(self, verb: Verb[Q, Any], request: Q | bytes, **options: Any) -> bytes:
        """Return the undecoded reply, or raise if it is an error. `options` are those of `Call`."""
        payload = request if isinstance(request, bytes) else encode(request)
        call = Call(self.subject_of(verb.name), payload, self.retry_for_s, **options)
        send = self.channel.exchange if verb.takes_pieces else self.channel.exchange_whole
        return await send(call)
