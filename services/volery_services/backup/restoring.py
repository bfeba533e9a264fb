"""Puts a checked backup into a cluster.

Files and output are only added to what the store has, and the log is replaced last, in one step.
So a restore that is interrupted has destroyed nothing, and running it again skips what is there.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

from volery.errors import VoleryError
from volery.files.blobs import digest_of
from volery.messages.files import BlobKind
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery_services.backup import checkpoints
from volery_services.backup.archive import Entry, Tag
from volery_services.backup.checking import OUTPUT, Backup, config_in
from volery_services.backup.inventory import Gap, Inventory
from volery_services.backup.output_merge import OutputMerge
from volery_services.backup.report import Report
from volery_services.backup.store_lease import StoreLease
from volery_services.backup.streams import (
    BATCH_BYTES,
    BATCH_MESSAGES,
    Target,
    all_streams,
    patiently,
    scan,
)
from volery_services.scheduler.shell import backup as scheduler
from volery_services.scheduler.state.cluster import State
from volery_services.store.asking import gather
from volery_services.store.streams import BLOBS, CHUNKS, Record, chunk_subject, record_subject

_TRIES = 4
_UNSEEN = "any later checkpoints in {}, which cannot be read from here"


async def restore(bus: Bus, backup: Backup, *, replace: bool) -> Report:
    state, report = backup.state, Report()

    async def prepare(replaced: State) -> None:
        nonlocal report
        with contextlib.closing(Inventory()) as held:
            if backup.file:
                lease = await stack.enter_async_context(StoreLease.taken(bus))
                report = await _add_with_retries(bus, backup, lease, held)
            else:
                await _survey(await all_streams(bus), held)
            checkpoints.adopt_survivors(state, replaced, held)
            for job in await asyncio.to_thread(checkpoints.find_in_shared_folders, state):
                what = _UNSEEN.format(job.spec.checkpoint_dir)
                report.gaps.append(Gap(job.id, job.user, what, 1))
            report.gaps += await asyncio.to_thread(list, held.gaps(state))

    # The store leads again only after the new log is there to tell it which files are needed.
    async with contextlib.AsyncExitStack() as stack:
        await scheduler.restore(bus, state, replace=replace, prepare=prepare)
    report.jobs, report.nodes = len(state.jobs), len(state.nodes)
    return report


async def _add_with_retries(bus: Bus, backup: Backup, lease: StoreLease, held: Inventory) -> Report:
    """A write that failed may have been stored, so each try begins by looking at what is there."""
    for _ in range(_TRIES - 1):
        try:
            return await _add(bus, backup, lease, held)
        except VoleryError as error:
            if error.code != "unavailable":
                raise
    try:
        return await _add(bus, backup, lease, held)
    except VoleryError as error:
        message = f"{error}; the log is as it was, and the restore can be run again"
        raise VoleryError(error.code, message) from None


async def _add(bus: Bus, backup: Backup, lease: StoreLease, held: Inventory) -> Report:
    report = Report()
    async with lease.undisturbed():
        unsaved = await all_streams(bus)
        targets: dict[str, Target] = {}
        for configuration, entries in _by_stream(backup.entries()):
            target = Target(bus, config_in(configuration))
            await target.open()
            targets[name := target.stream.name] = target
            unsaved.pop(name, None)
            if name == BLOBS:
                await _Files(targets[CHUNKS], target, held, report).add(entries)
            elif name != CHUNKS:
                await _add_output(target, entries, held, report)
        await _survey(unsaved, held)
    return report


async def _survey(streams: dict[str, Stream], held: Inventory) -> None:
    """Note what these streams hold, for which the backup has nothing."""
    for name, stream in streams.items():
        if name == BLOBS or name.startswith(OUTPUT):
            async for _, subject, data in scan(stream):
                if name != BLOBS:
                    held.add_output(subject)
                elif data:
                    held.add_blob(Record.decode(data).claim)


class _Files:
    """Adds the chunks and blobs that the store lacks. Records get their chunks' new sequences."""

    def __init__(self, chunks: Target, records: Target, held: Inventory, report: Report) -> None:
        self._chunks = chunks
        self._records = records
        self._held = held
        self._report = report
        self._sequences: dict[str, int] = {}
        """Where each chunk is, by its subject."""
        self._present: dict[tuple[str, BlobKind, str], tuple[float, str]] = {}
        """When each blob that the store had was kept, and the digest of its record."""

    async def add(self, entries: Iterable[Entry]) -> None:
        async for stored in scan(self._records.stream):
            if stored.data:  # The store's barriers have no data.
                self._note_present(Record.decode(stored.data))
        async for batch in _batches(entries):
            await self._add_chunks([entry.message() for entry in batch if entry.tag is Tag.CHUNK])
            saved = (Record.decode(entry.data) for entry in batch if entry.tag is Tag.BLOB)
            await self._records.append(list(filter(None, map(self._message_for, saved))))

    def _note_present(self, record: Record) -> None:
        self._held.add_blob(record.claim)
        self._present[record.claim.key] = record.at, digest_of(record.encode())
        for digest, _, sequence in record.chunks:
            subject = chunk_subject(record.claim, digest)
            self._sequences[subject] = max(sequence, self._sequences.get(subject, 0))

    async def _add_chunks(self, chunks: list[tuple[str, bytes]]) -> None:
        if not self._chunks.was_empty:
            found = await gather(patiently(partial(self._find, *chunk)) for chunk in chunks)
            chunks = [chunk for chunk, is_there in zip(chunks, found, strict=True) if not is_there]
        for (subject, _), sequence in zip(chunks, await self._chunks.append(chunks), strict=True):
            self._sequences[subject] = sequence

    async def _find(self, subject: str, data: bytes) -> bool:
        """Prefer the copy that a record names, since the store keeps only one of each chunk."""
        stream, sequence = self._chunks.stream, self._sequences.get(subject)
        stored = await stream.get_quickly(sequence) if sequence else None
        if not stored or (stored.subject, stored.data) != (subject, data):
            stored = await stream.last(subject)
        if stored and stored.data == data:
            self._sequences[subject] = stored.sequence
            return True
        return False

    def _message_for(self, saved: Record) -> tuple[str, bytes] | None:
        """Return the record to store, or None if the store has it or a later one of its name."""
        claim = saved.claim
        self._held.add_blob(claim)
        self._report.blobs[claim.kind] += 1
        chunks = [
            (d, size, self._sequences[chunk_subject(claim, d)]) for d, size, _ in saved.chunks
        ]
        record = saved._replace(chunks=chunks)
        if present := self._present.get(claim.key):
            at, digest = present
            # Only results can differ under one name. The other names hold the content's hash.
            is_superseded = at > saved.at and claim.kind is BlobKind.RESULTS
            if is_superseded or digest == digest_of(record._replace(at=at).encode()):
                return None
        return record_subject(claim.kind), record.encode()


async def _add_output(
    target: Target, entries: Iterable[Entry], held: Inventory, report: Report
) -> None:
    stream = target.stream
    with contextlib.closing(OutputMerge()) as merge:
        async for stored in scan(stream):
            merge.note_present(*stored)
            held.add_output(stored.subject)
        async for batch in _batches(entries):
            messages = [entry.message() for entry in batch]
            for subject, payload in messages:
                held.add_output(subject)
                report.output_bytes += len(payload)
            await target.append([message for message in messages if merge.must_append(*message)])
        for sequence in merge.to_copy():
            if moved := await patiently(partial(stream.get, sequence)):
                await target.append([(moved.subject, moved.data)])
        for sequence in merge.to_remove():
            await patiently(partial(stream.remove, sequence))


def _by_stream(entries: Iterable[Entry]) -> Iterator[tuple[Entry, Iterator[Entry]]]:
    """Yield each stream's configuration with the entries that follow it, up to the next one."""
    count = 0

    def number(entry: Entry) -> int:
        nonlocal count
        count += entry.tag is Tag.STREAM
        return count

    for _, group in itertools.groupby((e for e in entries if e.tag is not Tag.STATE), number):
        rest = iter(group)
        yield next(rest), rest


async def _batches(entries: Iterable[Entry]) -> AsyncIterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.data)
        if size >= BATCH_BYTES or len(batch) >= BATCH_MESSAGES:
            yield batch
            batch, size = [], 0
            await asyncio.sleep(0)  # A long run that needs no write must let the leases be renewed.
    if batch:
        yield batch
