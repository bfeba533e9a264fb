"""Tasks' output in JetStream: chunks under the token of their attempt, oldest dropped first."""

import math

from nats.js.api import DiscardPolicy, StreamConfig

from volery.bus import Bus
from volery.protocol import OutputChunk
from volery.runtime.streams import Stream
from volery.wire import decode, encode

_MOST_CHUNKS = 5_000_000  # Each subject costs the server memory, however small its chunks.


class Output:
    def __init__(self, bus: Bus, max_bytes: int, max_age_s: float) -> None:
        config = StreamConfig(
            "VOLERY_OUTPUT",
            subjects=["volery.output.>"],
            max_bytes=max_bytes,
            max_msgs=_MOST_CHUNKS,
            max_age=max_age_s if max_age_s < math.inf else 0,
            duplicate_window=min(max_age_s, 1),
            discard=DiscardPolicy.OLD,
        )
        self._stream = Stream(bus, config)

    async def open(self) -> None:
        await self._stream.open()

    async def put(self, chunk: OutputChunk) -> None:
        """A resent chunk is stored twice. Readers drop the repeat by its offset."""
        await self._stream.append(f"volery.output.{chunk.token}.{chunk.rank}", encode(chunk))

    async def confirm_leader(self) -> None:
        """A deposed server answers reads from its old copy for a while, but can store nothing."""
        if self._stream.is_replicated:
            await self._stream.append("volery.output.barrier", b"")

    async def next(
        self, token: str, rank: int | None, sequence: int
    ) -> tuple[int, OutputChunk] | None:
        subject = f"volery.output.{token}.{'*' if rank is None else rank}"
        stored = await self._stream.next(subject, max(sequence, 1))
        return (stored.sequence, decode(OutputChunk, stored.data)) if stored else None
