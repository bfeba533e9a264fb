"""What the store holds, for whom, and until when. Pure.

A chunk belongs to a scope: a user's sent files, or one task's results and checkpoints. Blobs
share chunks only within a scope, so a hash opens no door and tells nobody what others hold.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from volery import limits
from volery.errors import VoleryError
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery.units import Size

OLD_AFTER_S = 7 * 86_400.0
"""What no job has needed for this long is among the first to go when room is needed."""

_LEAST_BYTES = limits.SMALL_BLOB_BYTES
_BYTES_PER_MENTION = 64
_LONGEST_REVIEW_S = 3600.0
_TO_SUBMIT_S = 600.0
_TO_RESUME_S = 3600.0
_TO_REMIND_S = 60.0


@dataclass(frozen=True)
class Terms:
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
    sequence: int = 0
    """0 until it is stored, and again if it is lost."""
    mentions: int = 0
    wanted_at: float | None = None
    """When an unfinished upload last asked about it."""


@dataclass(slots=True, eq=False)
class Holding:
    """A blob. A small one has no chunks: it lies in its record."""

    claim: BlobOwner
    chunks: tuple[Chunk, ...]
    size: int
    kept_at: float
    recorded: int
    """The sum of its chunks' sequences in its record. It tells if one was sent again since."""
    sequence: int = 0
    review_at: float = 0
    safe_until: float = 0
    """Time for its sender to submit the job that needs it."""

    @property
    def is_recorded(self) -> bool:
        return self.recorded == sum(chunk.sequence for chunk in self.chunks)

    def is_spare(self, needed_until: float | None, now: float) -> bool:
        """No job needs it, and the one that it was sent for has ended or never came."""
        return needed_until is not None and (needed_until > self.kept_at or self.safe_until <= now)

    @property
    def own_size(self) -> int:
        """About the room that dropping it would free. A shared chunk counts in part."""
        return self.cost + sum(
            max(it.size, _LEAST_BYTES) // max(it.mentions, 1) for it in self.chunks
        )

    def is_the_same_as(self, chunks: list[tuple[str, int]], data: bytes) -> bool:
        """A rank's results keep their name when more of its files are added."""
        listed = [(chunk.digest, chunk.size) for chunk in self.chunks]
        return (listed, self.size) == ([], len(data)) if data else listed == chunks

    @property
    def cost(self) -> int:
        return _LEAST_BYTES + _BYTES_PER_MENTION * len(self.chunks)


def scope_of(claim: BlobOwner) -> str:
    if claim.kind is BlobKind.SENT:
        return f"user.{claim.user}"
    return f"task.{claim.job_token}-{claim.task}"


class Catalogue:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.used: Counter[str] = Counter()
        self.results_size: Counter[str] = Counter()
        """By the token of the job."""
        self.dead_records: list[int] = []
        self.dead_chunks: list[int] = []
        """Sequences that nothing refers to any more, for the shell to remove."""
        self._holdings: dict[tuple[str, BlobKind, str], Holding] = {}
        self._chunks: dict[tuple[str, str], Chunk] = {}
        self._loose: set[Chunk] = set()

    @property
    def holdings(self) -> Iterable[Holding]:
        return self._holdings.values()

    @property
    def chunks(self) -> Iterable[Chunk]:
        return self._chunks.values()

    def find(self, user: str, kind: BlobKind, name: str) -> Holding | None:
        return self._holdings.get((user, kind, name))

    def find_anyones(self, kind: BlobKind, name: str) -> Holding | None:
        return next(filter(None, (self.find(user, kind, name) for user in self.used)), None)

    def missing(self, claim: BlobOwner, chunks: list[tuple[str, int]], now: float) -> list[int]:
        """The places of the chunks to send, each once. The others are held for the sender."""
        scope = scope_of(claim)
        places: dict[str, int] = {}
        for place, (digest, size) in enumerate(chunks):
            if chunk := self._chunks.get((scope, digest)):
                if chunk.size != size:
                    raise VoleryError("invalid", f"chunk {place} has {chunk.size:,} bytes")
                chunk.wanted_at = now
            if not chunk or not chunk.sequence:
                places.setdefault(digest, place)
        return list(places.values())

    def cost_of(self, claim: BlobOwner, chunks: Iterable[tuple[str, int]]) -> int:
        """Of those of these chunks that are not counted yet."""
        scope = scope_of(claim)
        new = {digest: size for digest, size in chunks if (scope, digest) not in self._chunks}
        return sum(max(size, _LEAST_BYTES) for size in new.values())

    def refusal(self, user: str, size: int, quota: int) -> VoleryError | None:
        if (used := self.used[user]) + size > quota:
            cause = f"you have {Size(used)} in the store, and a quota of {Size(quota)}"
            remedy = "an admin can raise your `storage` limit"
        elif (total := self.used.total()) + size > self.terms.size:
            cause = f"the store is full: it holds {Size(total)} of {Size(self.terms.size)}"
            remedy = "an admin can raise `file_store_size`"
        else:
            return None
        if used and size <= min(quota, self.terms.size):
            remedy = f"`volery discard ID` frees an ended job's results, or {remedy}"
        return VoleryError("too_large", f"no room for {Size(size)} more: {cause} ({remedy})")

    def chunk(self, claim: BlobOwner, digest: str, size: int) -> Chunk:
        """It counts from now on, so that uploads under way cannot overrun a quota together."""
        if not (chunk := self._chunks.get(key := (scope_of(claim), digest))):
            chunk = self._chunks[key] = Chunk(claim.user, *key, size)
            self.used[claim.user] += max(size, _LEAST_BYTES)
            self._loose.add(chunk)
        return chunk

    def expect(self, claim: BlobOwner, digest: str, size: int, now: float) -> Chunk:
        """Set room aside for a chunk, for as long as its sender goes on asking about it."""
        if (chunk := self.chunk(claim, digest, size)).size != size:
            raise VoleryError("invalid", f"chunk {digest} was said to have {chunk.size:,} bytes")
        chunk.wanted_at = now
        return chunk

    def place(self, chunk: Chunk, sequence: int) -> None:
        """Of two copies of a chunk the first stays, since a record may name it already."""
        if chunk.sequence or self._chunks.get((chunk.scope, chunk.digest)) is not chunk:
            self.dead_chunks.append(sequence)
        else:
            chunk.sequence = sequence

    def begin(self, claim: BlobOwner, chunks: list[Chunk], size: int, kept_at: float) -> Holding:
        """Hold the chunks while the blob's record is written. `file` or `abandon` follows."""
        holding = Holding(
            claim, tuple(chunks), size, kept_at, sum(chunk.sequence for chunk in chunks)
        )
        self.used[claim.user] += holding.cost
        for chunk in holding.chunks:
            chunk.mentions += 1
            self._loose.discard(chunk)
        return holding

    def file(self, holding: Holding, sequence: int, now: float) -> None:
        """Of two records under one name, the later stays."""
        holding.sequence = sequence
        if other := self._holdings.get(holding.claim.key):
            if other.sequence > sequence:
                self.abandon(holding)
                return
            self.drop(other)
        self._holdings[holding.claim.key] = holding
        if holding.claim.kind is BlobKind.RESULTS:
            self.results_size[holding.claim.job_token] += holding.size
        self.renew(holding, now)
        self._put_off(holding, holding.kept_at + self.terms.keep_s, now)

    def renew(self, holding: Holding, now: float) -> None:
        for chunk in holding.chunks:
            chunk.wanted_at = None
        if holding.claim.kind is BlobKind.SENT:
            holding.safe_until = now + min(_TO_SUBMIT_S, self.terms.keep_s)

    def abandon(self, holding: Holding) -> None:
        self.dead_records += [holding.sequence] if holding.sequence else []
        self.used[holding.claim.user] -= holding.cost
        for chunk in holding.chunks:
            chunk.mentions -= 1
            if not chunk.mentions:
                self._loose.add(chunk)
                if chunk.wanted_at is None:
                    self._drop_chunk(chunk)

    def drop(self, holding: Holding) -> None:
        if self._holdings.get(holding.claim.key) is holding:
            del self._holdings[holding.claim.key]
            if holding.claim.kind is BlobKind.RESULTS:
                self.results_size[job := holding.claim.job_token] -= holding.size
                if not self.results_size[job]:
                    del self.results_size[job]
            self.abandon(holding)

    def due(self, now: float) -> list[Holding]:
        return [holding for holding in self.holdings if holding.review_at <= now]

    def judge(self, holding: Holding, needed_until: float | None, now: float) -> None:
        """Act on the scheduler's word. What a job still needs stays, whatever its age."""
        if needed_until is None:
            self._put_off(holding, now + self.terms.keep_s, now)
            return
        if holding.claim.kind is BlobKind.SENT:
            expires_at = max(needed_until, holding.kept_at) + self.terms.keep_s
        else:
            expires_at = needed_until + self.terms.keep_s if needed_until else now
        expires_at = max(expires_at, holding.safe_until)
        if expires_at <= now:
            self.drop(holding)
        else:
            holding.review_at = min(expires_at, now + _LONGEST_REVIEW_S)

    def drop_loose(self, now: float, *, is_short_of_room: bool) -> None:
        """What an interrupted upload left is kept for a while, so that it can be resumed."""
        patience_s = _TO_REMIND_S if is_short_of_room else _TO_RESUME_S
        for chunk in [c for c in self._loose if now - (c.wanted_at or 0) > patience_s]:
            self._drop_chunk(chunk)

    def _drop_chunk(self, chunk: Chunk) -> None:
        del self._chunks[chunk.scope, chunk.digest]
        self._loose.remove(chunk)
        self.used[chunk.user] -= max(chunk.size, _LEAST_BYTES)
        self.dead_chunks += [chunk.sequence] if chunk.sequence else []

    def _put_off(self, holding: Holding, until: float, now: float) -> None:
        """A running job keeps superseding its checkpoints, so every sweep asks about them."""
        is_checkpoint = holding.claim.kind is BlobKind.CHECKPOINT
        holding.review_at = now if is_checkpoint else min(until, now + _LONGEST_REVIEW_S)
