"""Runs the scheduler's real `Log` on the simulated JetStream, in simulated time."""

import types

from tests.simulation.jetstream import Unavailable
from volery.errors import VoleryError
from volery.runtime.streams import Conflict, StoredMessage
from volery_services.scheduler.shell.log import Log
from volery_services.scheduler.state import snapshot


def run(coroutine):
    """Run one of the log's coroutines as part of a routine: `yield from run(log.compact())`."""
    return (yield from coroutine.__await__())


class SimulatedLog(Log):
    def __init__(self, process, stream, snapshot_bytes):
        self._process = process
        self._new_stream = lambda _bus, _config: _StreamClient(process, stream)
        super().__init__(None, snapshot_bytes)

    @types.coroutine
    def _sleep(self, seconds):
        yield seconds

    def _gather(self, *calls):
        """Make concurrent calls in one round trip."""
        return _Call(self._process, lambda: [call.operation() for call in calls])

    async def _to_thread(self, function, argument):
        if function is snapshot.load:
            self._process.world.count(self._process.name, "snapshots loaded")
        return function(argument)


class _Call:
    """An operation that the server runs when the call is awaited."""

    def __init__(self, process, operation):
        self.operation = operation
        self._process = process

    def __await__(self):
        try:
            return (yield from self._process.call(self.operation))
        except Unavailable:
            raise VoleryError("unavailable", "the stream does not answer") from None


class _StreamClient:
    """The part of `volery.runtime.streams.Stream` that the log uses."""

    is_replicated = False

    def __init__(self, process, stream):
        self._process = process
        self._stream = stream

    def bounds(self):
        return _Call(self._process, self._stream.bounds)

    def get(self, sequence):
        def get():
            data = self._stream.get(sequence)
            return data and StoredMessage(sequence, "", data)

        return _Call(self._process, get)

    def purge_before(self, sequence):
        return _Call(self._process, lambda: self._stream.purge_before(sequence))

    async def append(self, _subject, data, after):
        if sequence := await _Call(self._process, lambda: self._stream.append(data, after)):
            return sequence
        if self._stream.get(after + 1) == data:
            self._process.world.count(self._process.name, "writes that timed out yet landed")
        raise Conflict
