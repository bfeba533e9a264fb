"""Opens and reads the intake stream. The store writes it, and the scheduler empties it."""

from collections.abc import AsyncIterator

from nats.js.api import DiscardPolicy, StreamConfig

from volery import limits
from volery.errors import VoleryError
from volery.messages import intake
from volery.messages.intake import EnqueuedBatch, StoredBatch
from volery.runtime.streams import Stream, gather
from volery.transport.bus import Bus
from volery.wire import decode

SUBJECT = "volery.intake"
DUPLICATE_WINDOW_S = 60

_READ_AHEAD = 16
_TIMEOUT_S = 2.0


def stream_on(bus: Bus) -> Stream:
    config = StreamConfig(
        intake.STREAM,
        subjects=[SUBJECT],
        max_bytes=2 * limits.BACKLOG_BYTES,  # Base64 makes each job a third larger.
        discard=DiscardPolicy.NEW,
        duplicate_window=DUPLICATE_WINDOW_S,
    )
    return Stream(bus, config, _TIMEOUT_S)


async def read(stream: Stream, sequences: range) -> AsyncIterator[StoredBatch]:
    """Yield the batches at these sequences in order, apart from those that have been purged."""
    while sequences:
        for stored in await gather(map(stream.get, sequences[:_READ_AHEAD])):
            # A server that lags has nothing after a missing message, so this skips none that exist.
            found = stored or await stream.next(SUBJECT, sequences.start)
            if not found and (await stream.bounds()).start < sequences.stop:
                raise VoleryError("unavailable", f"stream {stream.name} lags behind")
            if not found or found.sequence not in sequences:
                return
            yield StoredBatch(found.sequence, decode(EnqueuedBatch, found.data))
            sequences = range(found.sequence + 1, sequences.stop)
            if not stored:
                break
