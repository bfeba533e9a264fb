"""Stands in for `scheduler.log`, with the real encoding, fold and snapshots."""

import contextlib
from typing import NamedTuple

from tests.simulation.jetstream import Unavailable
from volery.wire import encode
from volery_services.scheduler.state import fold, snapshot
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.facts import Batch

_RETRY_S = 0.1


class Deposed(Exception):
    pass


class Record(NamedTuple):
    writer: str
    is_snapshot: bool
    payload: bytes


class Log:
    def __init__(self, process, stream):
        self._process = process
        self._stream = stream
        self.forget()

    def forget(self):
        self.state = State()
        self.batches_since_snapshot = 0
        self._sequence = 0

    def catch_up(self):
        start, records = yield from self._insist(self._stream.following, self._sequence)
        if start > self._sequence + 1:
            self.forget()
        for record in records:
            if not record.is_snapshot:
                fold.replay(self.state, Batch.model_validate_json(record.payload))
            elif not self.state.head.position:
                self._process.world.count(self._process.name, "snapshots loaded")
                self.state = snapshot.load(record.payload)
            self._account_for(record)
        self._sequence = start + len(records) - 1

    def append(self, batch):
        yield from self._put(Record(self._process.candidate.name, False, encode(batch)))

    def compact(self):
        yield from self._put(Record(self._process.candidate.name, True, snapshot.dump(self.state)))
        with contextlib.suppress(Unavailable):
            yield from self._process.call(self._stream.purge_before, self._sequence)

    def _put(self, record):
        sequence = yield from self._insist(self._stream.append, record, self._sequence)
        if sequence is None:
            sequence, found = yield from self._insist(self._stream.following, self._sequence)
            if sequence != self._sequence + 1 or found[0] != record:
                raise Deposed
            self._process.world.count(self._process.name, "writes that timed out yet landed")
        self._sequence = sequence
        self._account_for(record)

    def _insist(self, operation, *args):
        while True:
            with contextlib.suppress(Unavailable):
                return (yield from self._process.call(operation, *args))
            yield _RETRY_S

    def _account_for(self, record):
        self.batches_since_snapshot = 0 if record.is_snapshot else self.batches_since_snapshot + 1
