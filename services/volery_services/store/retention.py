"""Removes the blobs that have expired, and evicts others when a write needs their room."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner, BlobReview, FindQuotas, Quotas, ReviewBlobs
from volery.transport.bus import Bus
from volery.units import Size
from volery_services.store import eviction
from volery_services.store.catalogue import OLD_AFTER_S, Catalogue, StoredBlob
from volery_services.store.chunk_store import ChunkStore
from volery_services.store.disk_gauge import DiskGauge
from volery_services.store.loading import wait_briefly
from volery_services.store.quotas import Quota
from volery_services.store.scheduler_client import AnswerCache, ask_scheduler
from volery_services.store.streams import BlobStream

log = structlog.get_logger()

SWEEP_S = 10.0

_REVIEW_S = 5.0
_BLOBS_PER_REVIEW = 2_000


class Retention:
    """Nothing is removed before `is_loaded`, since a record that is not read yet may need it."""

    def __init__(
        self,
        bus: Bus,
        catalogue: Catalogue,
        records: BlobStream,
        chunks: ChunkStore,
        is_loaded: asyncio.Event,
        disk: DiskGauge,
        output_headroom: Callable[[], int],
    ) -> None:
        self.old_bytes = 0
        self._bus = bus
        self._catalogue = catalogue
        self._records = records
        self._chunks = chunks
        self._is_loaded = is_loaded
        self._disk = disk
        self._output_headroom = output_headroom
        self._quotas = AnswerCache[list[Quota]]()
        self._making_room = asyncio.Lock()
        self._removing = asyncio.Lock()
        self._failed_evictions: dict[tuple[str, bool], tuple[int, float]] = {}

    async def quotas_of(self, users: list[str]) -> list[Quota]:
        """Return each user's `storage` limit or else `file_quota`, with their team's limit."""
        answer = await ask_scheduler(self._bus, FindQuotas(users=users), Quotas)
        teams = {member: team for team in answer.teams for member in team.members}
        sizes = (self._catalogue.config.quota if size is None else size for size in answer.sizes)
        return [Quota(user, size, teams.get(user)) for user, size in zip(users, sizes, strict=True)]

    async def _quota_of(self, user: str) -> Quota:
        [quota] = await self._quotas.get(user, lambda: self.quotas_of([user]))
        return quota

    async def most_for(self, user: str) -> int:
        """Return the size of the largest blob that the user could store, if all else were gone."""
        quota = await self._quota_of(user)
        return min(
            quota.own, quota.team.size if quota.team else quota.own, self._catalogue.config.size
        )

    async def check_could_fit(self, user: str, size: int) -> None:
        if size > await self.most_for(user):
            quota = await self._quota_of(user)
            error = quota.team_error(self._catalogue.used, size)
            if error := error or self._catalogue.no_room_error(user, size, quota.own):
                raise error

    async def check_disk(self, size: int) -> None:
        """Raise unless the bus's disk has room for its part of a write of `size` bytes."""
        await self._measure_disk_if_short(size)
        if error := self._disk_full_error(size):
            raise error

    async def _iter_reviews(self, blobs: list[StoredBlob]) -> AsyncIterator[eviction.Review]:
        """Yield each blob with the time when a job last needed it, or None if one still does."""
        for first in range(0, len(blobs), _BLOBS_PER_REVIEW):
            batch = blobs[first : first + _BLOBS_PER_REVIEW]
            question = ReviewBlobs(claims=[blob.owner for blob in batch])
            answer = await ask_scheduler(self._bus, question, BlobReview, _REVIEW_S)
            for review in zip(batch, answer.needed_until, strict=True):
                yield review

    async def remove_dead(self) -> None:
        """Delete the dropped records, and begin to delete their chunks."""
        if not self._is_loaded.is_set():
            return
        # Records go first, so that a later leader never finds one whose chunks are gone.
        async with self._removing:
            records, chunks = self._catalogue.dead_records, self._catalogue.dead_chunks
            record_count, chunk_count = len(records), len(chunks)
            await self._records.remove(records[:record_count])
            del records[:record_count]
            self._chunks.remove(chunks[:chunk_count])
            del chunks[:chunk_count]

    async def sweep(self) -> None:
        await self._expire()
        cutoff = time.time() - OLD_AFTER_S
        self.old_bytes = sum(b.own_size for b in self._catalogue.blobs if b.kept_at < cutoff)
        self._catalogue.drop_unreferenced(time.time(), is_short_of_room=False)
        self._catalogue.dead_records += await self._records.orphans()
        self._catalogue.dead_chunks += await self._chunks.stream.orphans()
        await self.remove_dead()

    async def _expire(self) -> None:
        due = self._catalogue.due_for_review(time.time())
        async for blob, needed_until in self._iter_reviews(due):
            self._catalogue.apply_review(blob, needed_until, time.time())

    async def make_room(self, owner: BlobOwner, size: int) -> None:
        """Evict blobs until `size` more bytes fit for this owner, or raise `too_large`."""
        if not size:
            return
        quota = await self._quota_of(owner.user)
        no_room = partial(self._no_room_error, owner.user, size, quota)
        if no_room():
            await wait_briefly(self._is_loaded, "rate_limited")
            async with self._making_room:
                await self._measure_disk_if_short(size)
                if no_room() and not self._eviction_just_failed(owner, size):
                    await self._evict_for(owner, size, quota.size(self._catalogue.used))
                    await self._measure_disk_if_short(size)
                    if no_room() and owner.kind is BlobKind.RESULTS:
                        self._failed_evictions[owner.user, owner.unasked] = size, time.monotonic()
            if error := no_room():
                raise error

    def _eviction_just_failed(self, owner: BlobOwner, size: int) -> bool:
        """Return whether eviction recently failed to free this much room for the user's results."""
        # Results that wait for room keep asking, and each search goes through every blob.
        least, at = self._failed_evictions.get((owner.user, owner.unasked), (math.inf, 0))
        return owner.kind is BlobKind.RESULTS and size >= least and time.monotonic() - at < SWEEP_S

    async def _evict_for(self, owner: BlobOwner, size: int, quota: int) -> None:
        catalogue, user = self._catalogue, owner.user
        if size > min(quota, catalogue.config.size):
            return
        await self._expire()
        catalogue.drop_unreferenced(time.time(), is_short_of_room=True)
        if (excess := catalogue.used[user] + size - quota) > 0:
            own = await self._review([blob for blob in catalogue.blobs if blob.owner.user == user])
            self._drop(eviction.for_quota(owner, excess, quota, own, time.time()))
        fits_quota = catalogue.used[user] + size <= quota
        await self.remove_dead()
        await self._measure_disk_if_short(size)
        on_disk = catalogue.used.total() + self._disk_room() + size - self._on_disk(size)
        capacity = min(catalogue.config.size, on_disk)
        if fits_quota and catalogue.used.total() + size > capacity:
            # A disk that others have filled is no reason to take what a user wanted to keep.
            is_disk = capacity < catalogue.config.size
            blobs = [blob for blob in catalogue.blobs if not (is_disk and blob.has_objects)]
            reviewed, used, now = await self._review(blobs), catalogue.used, time.time()
            self._drop(eviction.for_store(owner, size, used, capacity, reviewed, now, is_disk))
            await self.remove_dead()

    async def _review(self, blobs: list[StoredBlob]) -> list[eviction.Review]:
        return [review async for review in self._iter_reviews(blobs)]

    def _drop(self, blobs: list[StoredBlob]) -> None:
        for blob in blobs:
            if (owner := blob.owner).kind is not BlobKind.SENT:
                log.info("dropped for room", kind=owner.kind, user=owner.user, job=owner.job)
            self._catalogue.drop(blob)

    def _no_room_error(self, user: str, size: int, quota: Quota) -> VoleryError | None:
        error = self._disk_full_error(size) or quota.team_error(self._catalogue.used, size)
        return error or self._catalogue.no_room_error(user, size, quota.own)

    async def _measure_disk_if_short(self, size: int) -> None:
        """Replace an estimate that leaves no room, since it does not know what has been freed."""
        if self._on_disk(size) > self._disk_room():
            await wait_briefly(self._chunks.is_tidy, "rate_limited", "deleting files to make room")
            await self._disk.refresh()

    def _on_disk(self, size: int) -> int:
        """Return about how much of a write goes to the bus's disk."""
        return min(size, limits.SMALL_BLOB_BYTES) if self._chunks.bucket else size

    def _disk_reserve(self) -> int:
        return self._catalogue.config.min_free_disk + self._output_headroom()

    def _disk_room(self) -> int:
        """Return how many bytes fit on the bus's disk, beside what the log and output need."""
        return self._disk.room.free - self._disk_reserve()

    def _disk_full_error(self, size: int) -> VoleryError | None:
        if self._on_disk(size) <= self._disk_room():
            return None
        cause = f"the bus's disk has {Size(self._disk.room.free)} free"
        kept = f"{Size(self._disk_reserve())} is kept for the log and output"
        return VoleryError("too_large", f"no room for {Size(size)} more: {cause}, and {kept}")
