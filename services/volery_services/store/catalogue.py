"""The in-memory index of blobs and chunks, with each user's usage and expiry. This module is pure.

A chunk belongs to a scope: a user's sent files, or one task's results and checkpoints. Blobs share
chunks only within a scope, so knowing a hash neither grants access nor reveals what others store.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from volery import limits
from volery.errors import VoleryError
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.units import Size

OLD_AFTER_S = 7 * 86_400.0
"""Data that no job has needed for this long is among the first to be evicted."""

PAGE_SEQUENCES = 1024
"""The records of this many sequences share a page of the index."""
FIRST_OBJECT = 1 << 63
"""A chunk's place is the number of an object from here on, and else a sequence in a stream."""
ADDRESS_S = 300
"""How long a signed address lasts. Each is signed just before its one use."""

_MIN_BYTES = limits.SMALL_BLOB_BYTES
_BYTES_PER_REFERENCE = 64
_LONGEST_REVIEW_S = 3600.0
_SUBMIT_WITHIN_S = 600.0
_RESUME_WITHIN_S = 3600.0
_RESUME_WHEN_FULL_S = 60.0


@dataclass(frozen=True)
class RetentionSettings:
    size: int
    quota: int
    keep_s: float
    min_free_disk: int = 0


@dataclass(slots=True, eq=False)
class Chunk:
    user: str
    scope: str
    digest: str
    size: int
    place: int = 0
    """Where it is stored, or 0 until it is."""
    is_lost: bool = False
    """The latest read found nothing sound in its place, so the next upload sends it again."""
    signed_place: int = 0
    """The object that a sender has been told to upload it to."""
    references: int = 0
    wanted_at: float | None = None
    """The time at which an unfinished upload last asked about this chunk."""

    @property
    def is_stored(self) -> bool:
        return bool(self.place) and not self.is_lost


@dataclass(slots=True, eq=False)
class StoredBlob:
    """The catalogue's entry for one blob. A small blob has no chunks: its record holds the data."""

    owner: BlobOwner
    chunks: tuple[Chunk, ...]
    """The first `list_chunks` of them hold the list of the others."""
    size: int
    kept_at: float
    place_sum: int = 0
    """The sum of the chunks' places in its record, which shows if a chunk has moved since."""
    list_chunks: int = 0
    continued: tuple[int, ...] = ()
    """The sequences in the chunk stream at which a long record goes on."""
    sequence: int = 0
    review_at: float = 0
    safe_until: float = 0
    """A sent blob is kept until this time, so that its sender can submit the job that uses it."""

    @property
    def is_record_current(self) -> bool:
        """Return whether the stored record still gives the right place for every chunk."""
        return self.place_sum == sum(chunk.place for chunk in self.chunks)

    @property
    def has_objects(self) -> bool:
        return any(chunk.place >= FIRST_OBJECT for chunk in self.chunks)

    @property
    def full_size(self) -> int:
        """The bytes that the blob would count against the quota if it shared no chunk."""
        return self.cost + sum(max(chunk.size, _MIN_BYTES) for chunk in self.chunks)

    def is_spare(self, needed_until: float | None, now: float) -> bool:
        """Return whether no job needs this sent blob, and none is about to be submitted for it."""
        return needed_until is not None and (needed_until > self.kept_at or self.safe_until <= now)

    @property
    def own_size(self) -> int:
        """Estimate the bytes that dropping the blob would free. A shared chunk counts in part."""
        return self.cost + sum(max(c.size, _MIN_BYTES) // max(c.references, 1) for c in self.chunks)

    def has_contents(self, chunks: list[tuple[str, int]], data: bytes) -> bool:
        """Compare contents, which can differ under one name when a rank adds result files."""
        listed = [(chunk.digest, chunk.size) for chunk in self.chunks]
        return (listed, self.size) == ([], len(data)) if data else listed == chunks

    @property
    def cost(self) -> int:
        """Return the bytes that the blob's record counts against the quota, without its chunks."""
        return record_cost(len(self.chunks))


def record_cost(chunks: int) -> int:
    return _MIN_BYTES + _BYTES_PER_REFERENCE * chunks


def scope_of(owner: BlobOwner) -> str:
    if owner.kind is BlobKind.SENT:
        return sys.intern(f"user.{owner.user}")
    return sys.intern(f"task.{owner.job_token}-{owner.task}")


class Catalogue:
    def __init__(self, config: RetentionSettings) -> None:
        self.config = config
        self.used: Counter[str] = Counter()
        self.results_size: Counter[str] = Counter()
        """The total size of each job's results, by job token."""
        self.dead_records: list[int] = []
        self.dead_chunks: list[int] = []
        """These two lists hold the sequences and the places that have yet to be deleted."""
        self.pages: defaultdict[int, set[StoredBlob]] = defaultdict(set)
        """The blobs, by their page of the index."""
        self.changed_pages: set[int] = set()
        self._blobs: dict[tuple[str, BlobKind, str], StoredBlob] = {}
        self._chunks: dict[tuple[str, str], Chunk] = {}
        self._unreferenced: set[Chunk] = set()

    @property
    def blobs(self) -> Iterable[StoredBlob]:
        return self._blobs.values()

    def places(self) -> Iterator[int]:
        """Yield every place that holds something in use, or soon will."""
        for chunk in self._chunks.values():
            yield from filter(None, (chunk.place, chunk.signed_place))
        for blob in self.blobs:
            yield from blob.continued

    def find(self, user: str, kind: BlobKind, name: str) -> StoredBlob | None:
        return self._blobs.get((user, kind, name))

    def find_for_any_user(self, kind: BlobKind, name: str) -> StoredBlob | None:
        return next(filter(None, (self.find(user, kind, name) for user in self.used)), None)

    def missing(self, owner: BlobOwner, chunks: list[tuple[str, int]], now: float) -> list[int]:
        """Return the index of each distinct chunk to upload, and mark the known ones as wanted."""
        scope = scope_of(owner)
        indices: dict[str, int] = {}
        for index, (digest, size) in enumerate(chunks):
            if chunk := self._chunks.get((scope, digest)):
                if chunk.size != size:
                    raise VoleryError("invalid", f"chunk {index} has {chunk.size:,} bytes")
                chunk.wanted_at = now
            if not chunk or not chunk.is_stored:
                indices.setdefault(digest, index)
        return list(indices.values())

    def chunk(self, owner: BlobOwner, digest: str) -> Chunk | None:
        return self._chunks.get((scope_of(owner), digest))

    def cost_of(self, owner: BlobOwner, chunks: Iterable[tuple[str, int]]) -> int:
        """Return the bytes that these chunks would add to the user's usage."""
        scope = scope_of(owner)
        new = {digest: size for digest, size in chunks if (scope, digest) not in self._chunks}
        return sum(max(size, _MIN_BYTES) for size in new.values())

    def no_room_error(self, user: str, size: int, quota: int) -> VoleryError | None:
        if (used := self.used[user]) + size > quota:
            cause = f"you have {Size(used)} in the store, and a quota of {Size(quota)}"
            remedy = "an admin can raise your `storage` limit"
        elif (total := self.used.total()) + size > self.config.size:
            cause = f"the store is full: it holds {Size(total)} of {Size(self.config.size)}"
            remedy = "an admin can raise `file_store_size`"
        else:
            return None
        if used and size <= min(quota, self.config.size):
            remedy = f"`volery discard ID` frees an ended job's results, or {remedy}"
        return VoleryError("too_large", f"no room for {Size(size)} more: {cause} ({remedy})")

    def add_chunk(self, owner: BlobOwner, digest: str, size: int) -> Chunk:
        """Return the chunk's entry, and create it if it is new."""
        # It counts as used at once, so that concurrent uploads cannot overrun a quota together.
        if not (chunk := self._chunks.get(key := (scope_of(owner), digest))):
            chunk = self._chunks[key] = Chunk(owner.user, *key, size)
            self.used[owner.user] += max(size, _MIN_BYTES)
            self._unreferenced.add(chunk)
        return chunk

    def reserve_chunk(self, owner: BlobOwner, digest: str, size: int, now: float) -> Chunk:
        """Reserve room for a chunk, for as long as its sender keeps asking about it."""
        if (chunk := self.add_chunk(owner, digest, size)).size != size:
            raise VoleryError("invalid", f"chunk {digest} was said to have {chunk.size:,} bytes")
        chunk.wanted_at = now
        return chunk

    def on_chunk_stored(self, chunk: Chunk, place: int) -> None:
        """Record a chunk's place, or mark this copy dead if the chunk is stored or dropped."""
        if chunk.is_stored or self._chunks.get((chunk.scope, chunk.digest)) is not chunk:
            self.dead_chunks.append(place)
        else:
            chunk.place, chunk.is_lost = place, False

    def begin(self, owner: BlobOwner, size: int, kept_at: float) -> StoredBlob:
        """Start a blob whose record is yet to be written. `attach`, then `commit` or `release`."""
        self.used[owner.user] += record_cost(0)
        return StoredBlob(owner, (), size, kept_at)

    def attach(self, blob: StoredBlob, chunks: list[Chunk]) -> None:
        """Add chunks to a blob that has been begun, which keeps them from being dropped."""
        blob.chunks += tuple(chunks)
        self.used[blob.owner.user] += _BYTES_PER_REFERENCE * len(chunks)
        for chunk in chunks:
            blob.place_sum += chunk.place
            chunk.references += 1
            self._unreferenced.discard(chunk)

    def commit(self, blob: StoredBlob, sequence: int, now: float) -> None:
        """Add a blob whose record is at `sequence`. Of two with one name, the later stays."""
        blob.sequence = sequence
        if other := self._blobs.get(blob.owner.key):
            if other.sequence > sequence:
                self.release(blob)
                return
            self.drop(other)
        self._blobs[blob.owner.key] = blob
        self._changing_page(blob).add(blob)
        if blob.owner.kind is BlobKind.RESULTS:
            self.results_size[blob.owner.job_token] += blob.size
        self.renew(blob, now)
        self._schedule_review(blob, blob.kept_at + self.config.keep_s, now)

    def renew(self, blob: StoredBlob, now: float) -> None:
        """Note that the blob's upload has finished, or has been repeated."""
        for chunk in blob.chunks:
            chunk.wanted_at = None
        if blob.owner.kind is BlobKind.SENT:
            blob.safe_until = now + min(_SUBMIT_WITHIN_S, self.config.keep_s)

    def release(self, blob: StoredBlob) -> None:
        """Give back the room of a blob that is not indexed, and of chunks that only it used."""
        self.dead_records += [blob.sequence] if blob.sequence else []
        self.dead_chunks += blob.continued
        self.used[blob.owner.user] -= blob.cost
        for chunk in blob.chunks:
            chunk.references -= 1
            if not chunk.references:
                self._unreferenced.add(chunk)
                if chunk.wanted_at is None:
                    self._drop_chunk(chunk)

    def drop(self, blob: StoredBlob) -> None:
        if self._blobs.get(blob.owner.key) is blob:
            del self._blobs[blob.owner.key]
            self._changing_page(blob).remove(blob)
            if blob.owner.kind is BlobKind.RESULTS:
                self.results_size[job := blob.owner.job_token] -= blob.size
                if not self.results_size[job]:
                    del self.results_size[job]
            self.release(blob)

    def due_for_review(self, now: float) -> list[StoredBlob]:
        return [blob for blob in self.blobs if blob.review_at <= now]

    def apply_review(self, blob: StoredBlob, needed_until: float | None, now: float) -> None:
        """Drop the blob if it has expired, or else set when to ask the scheduler about it again."""
        # `needed_until` is None while a job needs the blob, which then stays whatever its age.
        if needed_until is None:
            self._schedule_review(blob, now + self.config.keep_s, now)
            return
        if blob.owner.kind is BlobKind.SENT:
            expires_at = max(needed_until, blob.kept_at) + self.config.keep_s
        else:
            expires_at = needed_until + self.config.keep_s if needed_until else now
        expires_at = max(expires_at, blob.safe_until)
        if expires_at <= now:
            self.drop(blob)
        else:
            blob.review_at = min(expires_at, now + _LONGEST_REVIEW_S)

    def drop_unreferenced(self, now: float, *, is_short_of_room: bool) -> None:
        """Drop the chunks of interrupted uploads, once those have had time to resume."""
        timeout_s = _RESUME_WHEN_FULL_S if is_short_of_room else _RESUME_WITHIN_S
        for chunk in list(self._unreferenced):
            # An object counts against the quota for as long as its address could write it again.
            least_s = ADDRESS_S if chunk.signed_place or chunk.place >= FIRST_OBJECT else 0
            if now - (chunk.wanted_at or 0) > max(timeout_s, least_s):
                self._drop_chunk(chunk)

    def _drop_chunk(self, chunk: Chunk) -> None:
        del self._chunks[chunk.scope, chunk.digest]
        self._unreferenced.remove(chunk)
        self.used[chunk.user] -= max(chunk.size, _MIN_BYTES)
        self.dead_chunks += filter(None, (chunk.is_stored and chunk.place, chunk.signed_place))

    def _changing_page(self, blob: StoredBlob) -> set[StoredBlob]:
        self.changed_pages.add(page := blob.sequence // PAGE_SEQUENCES)
        return self.pages[page]

    def _schedule_review(self, blob: StoredBlob, until: float, now: float) -> None:
        # A running job keeps superseding its checkpoints, so every sweep asks about them.
        is_checkpoint = blob.owner.kind is BlobKind.CHECKPOINT
        blob.review_at = now if is_checkpoint else min(until, now + _LONGEST_REVIEW_S)
