"""Restores a validated backup into a cluster.

Files and output are only added to what the store has, and the log is replaced last, in one step. So
an interrupted restore has destroyed nothing, and running it again skips what is already there.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial

from volery.errors import VoleryError
from volery.files.blobs import digest_of
from volery.messages.files import BlobKind
from volery.runtime.streams import Stream, gather
from volery.transport.bus import Bus
from volery_services.backup import checkpoints
from volery_services.backup.archive import ArchiveEntry, Tag
from volery_services.backup.checking import Backup, config_in
from volery_services.backup.inventory import Gap, Inventory, Report
from volery_services.backup.output_merge import OutputMerge
from volery_services.backup.store_lease import StoreLease
from volery_services.backup.streams import RestoreTarget, all_streams, batches, scan, with_retries
from volery_services.scheduler.shell import backup as scheduler
from volery_services.scheduler.state.cluster import State
from volery_services.store.output import OUTPUT
from volery_services.store.streams import BLOBS, CHUNKS, BlobRecord, chunk_subject, record_subject

_Entries = Iterable[ArchiveEntry]
_TRIES = 4
_UNREADABLE = "any later checkpoints in {}, which cannot be read from here"


async def restore(bus: Bus, backup: Backup, *, replace: bool) -> Report:
    state, report = backup.state, Report()

    async def prepare(replaced: State) -> None:
        nonlocal report
        with contextlib.closing(Inventory()) as inventory:
            if backup.file:
                lease = await stack.enter_async_context(StoreLease.taken(bus))
                report = await _add_with_retries(bus, backup, lease, inventory)
            else:
                await _take_inventory(await all_streams(bus), inventory)
            checkpoints.adopt_survivors(state, replaced, inventory)
            for job in await asyncio.to_thread(checkpoints.find_in_shared_folders, state):
                what = _UNREADABLE.format(job.spec.checkpoint_dir)
                report.gaps.append(Gap(job.id, job.user, what, 1))
            report.gaps += await asyncio.to_thread(list, inventory.gaps(state))

    # The store leads again only after the new log is there to tell it which files are needed.
    async with contextlib.AsyncExitStack() as stack:
        await scheduler.restore(bus, state, replace=replace, prepare=prepare)
    report.jobs, report.nodes = len(state.jobs), len(state.nodes)
    return report


async def _add_with_retries(
    bus: Bus, backup: Backup, lease: StoreLease, inventory: Inventory
) -> Report:
    # A write that failed may have been stored, so each try first looks at what is there.
    tries_left = _TRIES
    while True:
        try:
            return await _add(bus, backup, lease, inventory)
        except VoleryError as error:
            if not (tries_left := tries_left - 1):
                message = f"{error}; the log is as it was, and the restore can be run again"
                raise VoleryError(error.code, message) from None
            if error.code != "unavailable":
                raise


async def _add(bus: Bus, backup: Backup, lease: StoreLease, inventory: Inventory) -> Report:
    report = Report()
    async with lease.exclusive():
        unsaved = await all_streams(bus)
        targets: dict[str, RestoreTarget] = {}
        for configuration, entries in _by_stream(backup.entries()):
            target = RestoreTarget(bus, config_in(configuration))
            await target.open()
            targets[name := target.stream.name] = target
            unsaved.pop(name, None)
            if name == BLOBS:
                await _BlobRestorer(targets[CHUNKS], target, inventory, report).add(entries)
            elif name != CHUNKS:
                await _add_output(target, entries, inventory, report)
        await _take_inventory(unsaved, inventory)
    return report


async def _take_inventory(streams: dict[str, Stream], inventory: Inventory) -> None:
    """Add to the inventory the blobs and output of streams that the backup does not cover."""
    for name, stream in streams.items():
        if name == BLOBS or name.startswith(OUTPUT):
            async for _, subject, data in scan(stream):
                if name != BLOBS:
                    inventory.add_output(subject)
                elif data:
                    inventory.add_blob(BlobRecord.decode(data).owner)


class _BlobRestorer:
    """Adds the chunks and blobs that the store lacks. Records get their chunks' new sequences."""

    def __init__(
        self, chunks: RestoreTarget, records: RestoreTarget, inventory: Inventory, report: Report
    ) -> None:
        self._chunks = chunks
        self._records = records
        self._inventory = inventory
        self._report = report
        self._sequences: dict[str, int] = {}
        """The sequence of each stored chunk, by its subject."""
        self._present: dict[tuple[str, BlobKind, str], tuple[float, str]] = {}
        """For each blob that the store already had, its time and the digest of its record."""

    async def add(self, entries: _Entries) -> None:
        async for stored in scan(self._records.stream):
            if stored.data:  # The store's barrier messages are empty.
                self._note_present(BlobRecord.decode(stored.data))
        async for batch in batches(entries):
            await self._add_chunks([entry.message() for entry in batch if entry.tag is Tag.CHUNK])
            saved = (BlobRecord.decode(entry.data) for entry in batch if entry.tag is Tag.BLOB)
            await self._records.append(list(filter(None, map(self._message_for, saved))))

    def _note_present(self, record: BlobRecord) -> None:
        self._inventory.add_blob(record.owner)
        self._present[record.owner.key] = record.at, digest_of(record.encode())
        for digest, _, sequence in record.chunks:
            subject = chunk_subject(record.owner, digest)
            self._sequences[subject] = max(sequence, self._sequences.get(subject, 0))

    async def _add_chunks(self, chunks: list[tuple[str, bytes]]) -> None:
        if not self._chunks.was_empty:
            found = await gather(with_retries(partial(self._find, *chunk)) for chunk in chunks)
            chunks = [chunk for chunk, is_there in zip(chunks, found, strict=True) if not is_there]
        for (subject, _), sequence in zip(chunks, await self._chunks.append(chunks), strict=True):
            self._sequences[subject] = sequence

    async def _find(self, subject: str, data: bytes) -> bool:
        """Return whether the store has this chunk, and if so note its sequence."""
        # Prefer the copy that a record names, since the store keeps only one of each chunk.
        stream, sequence = self._chunks.stream, self._sequences.get(subject)
        stored = await stream.get_quickly(sequence) if sequence else None
        if not stored or (stored.subject, stored.data) != (subject, data):
            stored = await stream.last(subject)
        if stored and stored.data == data:
            self._sequences[subject] = stored.sequence
            return True
        return False

    def _message_for(self, saved: BlobRecord) -> tuple[str, bytes] | None:
        """Return the record to store, or None if the store has it or a later one of its name."""
        owner = saved.owner
        self._inventory.add_blob(owner)
        self._report.blobs[owner.kind] += 1
        chunks = [(d, n, self._sequences[chunk_subject(owner, d)]) for d, n, _ in saved.chunks]
        record = saved._replace(chunks=chunks)
        if present := self._present.get(owner.key):
            at, digest = present
            # Only results can differ under one name. The other names hold the content's hash.
            is_superseded = at > saved.at and owner.kind is BlobKind.RESULTS
            if is_superseded or digest == digest_of(record._replace(at=at).encode()):
                return None
        return record_subject(owner.kind), record.encode()


async def _add_output(
    target: RestoreTarget, entries: _Entries, inventory: Inventory, report: Report
) -> None:
    stream = target.stream
    with contextlib.closing(OutputMerge()) as merge:
        async for stored in scan(stream):
            merge.note_present(*stored)
            inventory.add_output(stored.subject)
        async for batch in batches(entries):
            messages = [entry.message() for entry in batch]
            for subject, payload in messages:
                inventory.add_output(subject)
                report.output_bytes += len(payload)
            await target.append([message for message in messages if merge.must_append(*message)])
        for sequence in merge.to_copy():
            if moved := await with_retries(partial(stream.get, sequence)):
                await target.append([(moved.subject, moved.data)])
        for sequence in merge.to_remove():
            await with_retries(partial(stream.remove, sequence))


def _by_stream(entries: _Entries) -> Iterator[tuple[ArchiveEntry, _Entries]]:
    """Yield each stream's configuration with the entries that follow it, up to the next one."""
    count = 0

    def number(entry: ArchiveEntry) -> int:
        nonlocal count
        count += entry.tag is Tag.STREAM
        return count

    for _, group in itertools.groupby((e for e in entries if e.tag is not Tag.STATE), number):
        rest = iter(group)
        yield next(rest), rest
