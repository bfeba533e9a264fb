"""Writes a backup while the cluster runs. It needs the bus, but no scheduler and no store.

The scheduler's state is read first, and fixes the moment of the backup. Nodes store output and
files before the scheduler logs them, so all that this state names is there to be copied.
Checkpoints come first, since running tasks keep replacing them.
"""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import IO

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import digest_of, off_loop
from volery.messages.files import BlobKind
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery_services.backup import archive, checkpoints
from volery_services.backup.archive import Entry, Tag
from volery_services.backup.checking import OUTPUT
from volery_services.backup.inventory import Inventory
from volery_services.backup.report import Report
from volery_services.backup.streams import BATCH_BYTES, all_streams, patiently, scan
from volery_services.scheduler.shell import backup as scheduler
from volery_services.scheduler.shell.log import Log
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.store.asking import gather
from volery_services.store.streams import BLOBS, CHUNKS, Record, chunk_subject, record_subject

_CHUNKS_AT_ONCE = 8
_CHECKPOINT_TRIES = 10
_ROUNDS = 3


async def save(bus: Bus, file: IO[bytes], scratch: Path | None = None) -> Report:
    """Write a backup to `file`. A checkpoint that is soon replaced may pass through `scratch`."""
    journal = await scheduler.read(bus)
    state = await off_loop(lambda: snapshot.load(snapshot.dump(journal.state)))
    state.head.lineage = ""
    report, sink = Report(len(state.jobs), len(state.nodes)), _Sink(file)
    with contextlib.closing(Inventory()) as held:
        if (streams := await all_streams(bus)).keys() >= {CHUNKS, BLOBS}:
            files = _Files(streams[CHUNKS], streams[BLOBS], sink, held, report)
            await files.begin()
            await _Checkpoints(files, journal, scratch).copy_latest(state)
            await files.copy_the_rest()
        # Listed again, since the output must reach as far as the checkpoints do.
        for name, stream in (await all_streams(bus)).items():
            if name.startswith(OUTPUT):
                await sink.add(await _configuration(stream))
                async for _, subject, payload in scan(stream):
                    await sink.add(Entry.of_message(Tag.OUTPUT, subject, payload))
                    held.add_output(subject)
                    report.output_bytes += len(payload)
        data = await off_loop(snapshot.dump, state)
        for start in range(0, len(data), limits.MIB):
            await sink.add(Entry(Tag.STATE, data[start : start + limits.MIB]))
        await sink.finish()
        report.gaps = list(held.gaps(state))
    return report


class _Sink:
    """Writes entries in a thread, since a slow pipe must not keep the bus from its pings."""

    def __init__(self, file: IO[bytes]) -> None:
        self._writer = archive.Writer(file)
        self._batch: list[Entry] = []
        self._size = 0

    async def add(self, entry: Entry) -> None:
        self._batch.append(entry)
        self._size += len(entry.data)
        if self._size >= BATCH_BYTES:
            await self._flush()

    async def finish(self) -> None:
        await self._flush()
        await off_loop(self._writer.finish)

    async def _flush(self) -> None:
        batch, self._batch, self._size = self._batch, [], 0
        await off_loop(self._writer.write, batch)


class _Files:
    """Copies blobs, and each of their chunks once."""

    def __init__(
        self, chunks: Stream, records: Stream, sink: _Sink, held: Inventory, report: Report
    ) -> None:
        self.records = records
        self._held = held
        self._chunks = chunks
        self._sink = sink
        self._report = report
        self._copied_chunks: set[str] = set()
        self._copied_checkpoints: set[str] = set()
        self._end = 0

    async def begin(self) -> None:
        self._end = (await patiently(self.records.bounds)).stop
        await self._sink.add(await _configuration(self._chunks))
        await self._sink.add(await _configuration(self.records))

    async def copy(self, stored: bytes) -> bool:
        """Copy the blob of this record, and return False if a chunk of it is gone."""
        claim = (record := Record.decode(stored)).claim
        if claim.kind is BlobKind.CHECKPOINT and claim.name in self._copied_checkpoints:
            return True
        places = {chunk_subject(claim, digest): at for digest, _, at in record.chunks}
        wanted = [place for place in places.items() if place[0] not in self._copied_chunks]
        for first in range(0, len(wanted), _CHUNKS_AT_ONCE):
            some = wanted[first : first + _CHUNKS_AT_ONCE]
            found = await gather(patiently(partial(self._read_chunk, *place)) for place in some)
            for (subject, _), data in zip(some, found, strict=True):
                if data is None:
                    return False
                await self._sink.add(Entry.of_message(Tag.CHUNK, subject, data))
                self._copied_chunks.add(subject)
        await self._sink.add(Entry(Tag.BLOB, stored))
        self._held.add_blob(claim)
        self._report.blobs[claim.kind] += 1
        if claim.kind is BlobKind.CHECKPOINT:
            self._copied_checkpoints.add(claim.name)
        return True

    async def copy_the_rest(self) -> None:
        """A record that is replaced meanwhile comes again at the stream's end, hence the rounds."""
        start = 1
        for _ in range(_ROUNDS):
            bounds = await patiently(self.records.bounds)
            async for stored in scan(self.records, range(max(start, bounds.start), bounds.stop)):
                is_checkpoint = stored.subject == record_subject(BlobKind.CHECKPOINT)
                is_unnamed = is_checkpoint and stored.sequence >= self._end
                if stored.data and not is_unnamed:  # The store's barriers have no data.
                    await self.copy(stored.data)
            start = bounds.stop

    @contextlib.asynccontextmanager
    async def through_a_file(self, folder: Path | None) -> AsyncIterator[None]:
        """Copy at the speed of the local disk during the block, however slow the backup's file."""
        with tempfile.TemporaryFile(dir=folder) as file:
            sink, self._sink = self._sink, _Sink(file)
            yield
            await self._sink.finish()
            self._sink = sink
            file.seek(len(archive.FIRST_LINE))
            for entry in archive.read(file):
                await sink.add(entry)

    async def _read_chunk(self, subject: str, sequence: int) -> bytes | None:
        """A chunk that was lost and sent again is no longer where an older record says."""
        stored = await self._chunks.get_quickly(sequence)
        if not stored or stored.subject != subject:
            stored = await self._chunks.last(subject)
        return stored.data if stored and subject.endswith(digest_of(stored.data)) else None


class _Checkpoints:
    """Copies each task's latest checkpoint, or a later one if that is removed first."""

    def __init__(self, files: _Files, journal: Log, scratch: Path | None) -> None:
        self._files = files
        self._journal = journal
        self._scratch = scratch
        self._sequences: dict[str, int] = {}
        self._indexed_to = 1

    async def copy_latest(self, state: State) -> None:
        await self._index()
        for job in sorted(state.jobs.values(), key=lambda job: job.ended_at is not None):
            for task, kept in () if job.spec.checkpoint_dir else list(job.checkpoints.items()):
                if not await self._copy(kept[-1]):
                    await self._copy_a_later_one(job, task)

    async def _copy_a_later_one(self, job: Job, task: int) -> None:
        failed = job.checkpoints[task][-1]
        for _ in range(_CHECKPOINT_TRIES):
            await scheduler.catch_up(self._journal)
            refs = checkpoints.latest_in(self._journal.state, job, task)
            if not refs or refs == failed:
                return  # It was not replaced but has expired or is lost, which the report says.
            await self._index()
            async with self._files.through_a_file(self._scratch):
                is_copied = await self._copy(refs)
            if is_copied:
                checkpoints.adopt(self._journal.state, job, task)
                return
            failed = refs
        cause = f"job {job.id} replaces its checkpoints faster than they can be read from the bus"
        raise VoleryError("failed", f"{cause}; take the backup on the bus's machine")

    async def _copy(self, refs: list[str]) -> bool:
        for ref in refs:
            if not (sequence := self._sequences.get(ref)):
                return False
            stored = await patiently(partial(self._files.records.get, sequence))
            if not stored or not await self._files.copy(stored.data):
                return False
        return True

    async def _index(self) -> None:
        """Note where the records are of the checkpoints that were stored since the last call."""
        records, subject = self._files.records, record_subject(BlobKind.CHECKPOINT)
        end = (await patiently(records.bounds)).stop
        while self._indexed_to < end:
            if not (stored := await patiently(partial(records.next, subject, self._indexed_to))):
                self._indexed_to = end
                return
            self._sequences[Record.decode(stored.data).claim.name] = stored.sequence
            self._indexed_to = stored.sequence + 1


async def _configuration(stream: Stream) -> Entry:
    """Leave out what the server has added, which another version of it may refuse."""
    config = (await patiently(stream.describe)).config
    own = {key: text for key, text in (config.metadata or {}).items() if key[:5] != "_nats"}
    config = dataclasses.replace(config, metadata=own or None, placement=None)
    return Entry(Tag.STREAM, json.dumps(config.as_dict()).encode())
