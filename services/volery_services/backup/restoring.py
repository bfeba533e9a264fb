"""Restores a validated backup into a cluster.

Files and output are only added to what the store has, and the log is replaced last, in one step. So
an interrupted restore has destroyed nothing, and running it again skips what is already there.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial

from volery import limits
from volery.errors import VoleryError
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery_services.backup import checkpoints
from volery_services.backup.archive import ArchiveEntry, Tag
from volery_services.backup.blob_restorer import BlobRestorer
from volery_services.backup.checking import Backup, config_in
from volery_services.backup.inventory import Gap, Inventory, Report
from volery_services.backup.output_merge import OutputMerge
from volery_services.backup.store_lease import StoreLease
from volery_services.backup.streams import RestoreTarget, all_streams, batches, scan, with_retries
from volery_services.scheduler.shell import backup as scheduler
from volery_services.scheduler.state.cluster import State
from volery_services.store.bucket import Bucket
from volery_services.store.loading import INDEX
from volery_services.store.output import OUTPUT
from volery_services.store.records import BlobRecord
from volery_services.store.streams import BLOBS, CHUNKS

_Entries = Iterable[ArchiveEntry]
_TRIES = 4
_UNREADABLE = "any later checkpoints in {}, which cannot be read from here"


async def restore(
    bus: Bus, backup: Backup, *, replace: bool, bucket: Bucket | None = None
) -> Report:
    if backup.largest_chunk > limits.CHUNK_BYTES and not bucket:
        remedy = "set `file_store` to restore it"
        raise VoleryError("invalid", f"the backup has files from an object store; {remedy}")
    state, report = backup.state, Report()

    async def prepare(replaced: State) -> None:
        nonlocal report
        with contextlib.closing(Inventory()) as inventory:
            if bucket and backup.largest_chunk:
                await bucket.open(may_be_gone=True)
            if backup.file:
                lease = await stack.enter_async_context(StoreLease.taken(bus))
                report = await _add_with_retries(bus, backup, bucket, lease, inventory)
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
    bus: Bus, backup: Backup, bucket: Bucket | None, lease: StoreLease, inventory: Inventory
) -> Report:
    # A write that failed may have been stored, so each try first looks at what is there.
    tries_left = _TRIES
    while True:
        try:
            return await _add(bus, backup, bucket, lease, inventory)
        except VoleryError as error:
            if not (tries_left := tries_left - 1):
                message = f"{error}; the log is as it was, and the restore can be run again"
                raise VoleryError(error.code, message) from None
            if error.code != "unavailable":
                raise


async def _add(
    bus: Bus, backup: Backup, bucket: Bucket | None, lease: StoreLease, inventory: Inventory
) -> Report:
    report = Report()
    async with lease.exclusive():
        unsaved = await all_streams(bus)
        if INDEX in unsaved and not await _has_messages(unsaved.get(BLOBS)):
            await unsaved.pop(INDEX).delete()  # It would describe records that are gone.
        targets: dict[str, RestoreTarget] = {}
        for configuration, entries in _by_stream(backup.entries()):
            target = RestoreTarget(bus, config_in(configuration))
            await target.open()
            targets[name := target.stream.name] = target
            unsaved.pop(name, None)
            if name == BLOBS:
                await BlobRestorer(targets[CHUNKS], target, bucket, inventory, report).add(entries)
            elif name != CHUNKS:
                await _add_output(target, entries, inventory, report)
        await _take_inventory(unsaved, inventory)
    return report


async def _has_messages(stream: Stream | None) -> bool:
    return bool(stream and (await stream.bounds_and_count())[1])


async def _take_inventory(streams: dict[str, Stream], inventory: Inventory) -> None:
    """Add to the inventory the blobs and output of streams that the backup does not cover."""
    for name, stream in streams.items():
        if name == BLOBS or name.startswith(OUTPUT):
            async for _, subject, data in scan(stream):
                if name != BLOBS:
                    inventory.add_output(subject)
                elif data:
                    inventory.add_blob(BlobRecord.decode(data).owner)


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
