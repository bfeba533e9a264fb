"""Writes a backup while the cluster runs. It needs the bus, but no scheduler and no store.

The scheduler's state is read first, and fixes the moment of the backup. Nodes store output and
files before the scheduler logs them, so everything that this state names can be copied. Checkpoints
are copied first, since running tasks keep replacing them.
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
from volery.files.blobs import off_loop
from volery.messages.files import BlobKind
from volery.runtime.streams import Stream, gather
from volery.transport.bus import Bus
from volery_services.backup import archive, checkpoints
from volery_services.backup.archive import ArchiveEntry, Tag
from volery_services.backup.chunks import ChunkReader
from volery_services.backup.inventory import Inventory, Report
from volery_services.backup.streams import BATCH_BYTES, all_streams, scan, with_retries
from volery_services.scheduler.shell import backup as scheduler
from volery_services.scheduler.shell.log import Log
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job
from volery_services.store.bucket import Bucket
from volery_services.store.output import OUTPUT
from volery_services.store.records import BlobRecord
from volery_services.store.streams import BLOBS, CHUNKS, chunk_subject, record_subject

_CHUNKS_AT_ONCE = 8
_CHECKPOINT_TRIES = 10
_ROUNDS = 3


async def save(
    bus: Bus, file: IO[bytes], scratch: Path | None = None, bucket: Bucket | None = None
) -> Report:
    """Write a backup to `file`. Short-lived checkpoints may be buffered in the folder `scratch`."""
    journal, state = await scheduler.read(bus)
    report, writer = Report(len(state.jobs), len(state.nodes)), _ThreadedWriter(file)
    with contextlib.closing(Inventory()) as inventory:
        if (streams := await all_streams(bus)).keys() >= {CHUNKS, BLOBS}:
            chunks = ChunkReader(streams[CHUNKS], bucket)
            files = _BlobCopier(chunks, streams[BLOBS], writer, inventory, report)
            await files.begin()
            await _CheckpointCopier(files, journal, scratch).copy_latest(state)
            await files.copy_the_rest()
        # List the streams again, since the output must be as recent as the checkpoints.
        for name, stream in (await all_streams(bus)).items():
            if name.startswith(OUTPUT):
                await writer.add(await _configuration(stream))
                async for _, subject, payload in scan(stream):
                    await writer.add(ArchiveEntry.of_message(Tag.OUTPUT, subject, payload))
                    inventory.add_output(subject)
                    report.output_bytes += len(payload)
        data = await off_loop(snapshot.dump, state)
        for start in range(0, len(data), limits.MIB):
            await writer.add(ArchiveEntry(Tag.STATE, data[start : start + limits.MIB]))
        await writer.finish()
        report.gaps = list(inventory.gaps(state))
    return report


class _ThreadedWriter:
    """Writes entries in a thread, so that a slow pipe does not make the bus miss its pings."""

    def __init__(self, file: IO[bytes]) -> None:
        self._writer = archive.Writer(file)
        self._batch: list[ArchiveEntry] = []
        self._size = 0

    async def add(self, entry: ArchiveEntry) -> None:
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


class _BlobCopier:
    """Copies blobs into the backup. A chunk that several blobs share is copied once."""

    def __init__(
        self,
        chunks: ChunkReader,
        records: Stream,
        writer: _ThreadedWriter,
        inventory: Inventory,
        report: Report,
    ) -> None:
        self.records = records
        self._inventory = inventory
        self._chunks = chunks
        self._writer = writer
        self._report = report
        self._copied_chunks: set[str] = set()
        self._copied_checkpoints: set[str] = set()
        self._end = 0

    async def begin(self) -> None:
        self._end = (await with_retries(self.records.bounds)).stop
        await self._writer.add(await _configuration(self._chunks.stream))
        await self._writer.add(await _configuration(self.records))

    async def copy(self, stored: bytes) -> bool:
        """Copy the blob of this record, and return False if a chunk of it is gone."""
        if not (record := await self._chunks.whole(stored)):
            return False
        owner = record.owner
        if owner.kind is BlobKind.CHECKPOINT and owner.name in self._copied_checkpoints:
            return True
        places = {chunk_subject(owner, digest): at for digest, _, at in record.chunks}
        wanted = [chunk for chunk in places.items() if chunk[0] not in self._copied_chunks]
        for first in range(0, len(wanted), _CHUNKS_AT_ONCE):
            batch = wanted[first : first + _CHUNKS_AT_ONCE]
            found = await gather(self._chunks.find(*chunk) for chunk in batch)
            for (subject, _), copy in zip(batch, found, strict=True):
                if not copy:
                    return False
                await self._writer.add(ArchiveEntry.of_message(Tag.CHUNK, subject, copy[1]))
                self._copied_chunks.add(subject)
            found.clear()  # Or two batches would be in memory at once.
        for part in record.continuations():
            await self._writer.add(ArchiveEntry(Tag.CONTINUATION, part))
        await self._writer.add(ArchiveEntry(Tag.BLOB, stored))
        self._inventory.add_blob(owner)
        self._report.blobs[owner.kind] += 1
        if owner.kind is BlobKind.CHECKPOINT:
            self._copied_checkpoints.add(owner.name)
        return True

    async def copy_the_rest(self) -> None:
        """Copy all other blobs, in several passes, as a replaced record moves to the end."""
        start = 1
        for _ in range(_ROUNDS):
            bounds = await with_retries(self.records.bounds)
            async for stored in scan(self.records, range(max(start, bounds.start), bounds.stop)):
                is_checkpoint = stored.subject == record_subject(BlobKind.CHECKPOINT)
                is_unnamed = is_checkpoint and stored.sequence >= self._end
                if stored.data and not is_unnamed:  # The store's barrier messages are empty.
                    await self.copy(stored.data)
            start = bounds.stop

    @contextlib.asynccontextmanager
    async def buffered(self, folder: Path | None) -> AsyncIterator[None]:
        """Buffer the block's entries in a temporary file, so that a slow pipe does not delay it."""
        with tempfile.TemporaryFile(dir=folder) as file:
            writer, self._writer = self._writer, _ThreadedWriter(file)
            yield
            await self._writer.finish()
            self._writer = writer
            file.seek(len(archive.FIRST_LINE))
            for entry in archive.read(file):
                await writer.add(entry)


class _CheckpointCopier:
    """Copies each task's latest checkpoint, or a later one if that is removed first."""

    def __init__(self, files: _BlobCopier, journal: Log, scratch: Path | None) -> None:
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
                return  # It has expired or is lost, and the report will list it.
            await self._index()
            async with self._files.buffered(self._scratch):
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
            stored = await with_retries(partial(self._files.records.get, sequence))
            if not stored or not await self._files.copy(stored.data):
                return False
        return True

    async def _index(self) -> None:
        """Record the sequences of the checkpoint records stored since the last call."""
        records, subject = self._files.records, record_subject(BlobKind.CHECKPOINT)
        end = (await with_retries(records.bounds)).stop
        while self._indexed_to < end:
            if not (stored := await with_retries(partial(records.next, subject, self._indexed_to))):
                self._indexed_to = end
                return
            self._sequences[BlobRecord.decode(stored.data).owner.name] = stored.sequence
            self._indexed_to = stored.sequence + 1


async def _configuration(stream: Stream) -> ArchiveEntry:
    """Return a stream's configuration without server-added fields, which others may refuse."""
    config = (await with_retries(stream.describe)).config
    own = {key: text for key, text in (config.metadata or {}).items() if key[:5] != "_nats"}
    config = dataclasses.replace(config, metadata=own or None, placement=None)
    return ArchiveEntry(Tag.STREAM, json.dumps(config.as_dict()).encode())
