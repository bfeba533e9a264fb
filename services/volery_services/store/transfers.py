"""Answers the requests that upload and download blobs, on the bus or through signed addresses."""

import asyncio
import itertools

from volery import limits
from volery.errors import VoleryError
from volery.files import chunk_lists
from volery.files.blobs import digest_of, name_of, off_loop, recycle_buffers
from volery.files.routing import changed_error
from volery.messages import api, files
from volery.messages.files import BlobKind, is_small
from volery.messages.store_queries import BlobOwner
from volery.runtime.fairness import FairCapacity, sender_of
from volery.wire import decode
from volery_services.store import contents
from volery_services.store.blob_store import BlobStore, NewBlob
from volery_services.store.callers import Callers
from volery_services.store.catalogue import FIRST_OBJECT, Chunk, StoredBlob
from volery_services.store.contents import BlobReader

_CHUNKS_AT_ONCE, _OBJECTS_AT_ONCE = 32, 8
_MISSING_PER_REPLY = 50_000
_LEAST_MEAN_CHUNK_BYTES = limits.CHUNK_BYTES // 4
"""This bounds a list of chunks by the quota. Only the ends of files give smaller chunks."""


class TransferHandlers:
    def __init__(self, store: BlobStore, callers: Callers) -> None:
        self._store = store
        self._callers = callers
        self._bucket = store.chunks.bucket
        self._chunk_reads = asyncio.Semaphore(_CHUNKS_AT_ONCE)
        self._object_reads = asyncio.Semaphore(_OBJECTS_AT_ONCE)
        self._puts = FairCapacity(limits.OPEN_PUTS, "chunks on their way to the store")
        recycle_buffers()

    async def keep(self, subject: str, request: files.Keep) -> files.Missing:
        access, chunks = await self._callers.writer(subject, request), request.chunks
        if (is_small(chunks) and not request.is_list) != (request.data is not None):
            raise VoleryError("invalid", "data: give it for a small blob, and only for one")
        if request.data is not None and [_describe(request.data)] != chunks:
            raise changed_error()
        list_chunks = len(chunks) if request.is_list else 0
        owner = access.owner_for(request.kind, request.number, name_of(chunks))
        self._check_sizes(chunks)
        if list_chunks:
            await self._check_list_size(owner, chunks)
            if missing := await self._store.reserve(owner, chunks):
                return self._missing(chunks, missing)
            listed = await self._read_list(owner, chunks)
            owner = access.owner_for(request.kind, request.number, await off_loop(name_of, listed))
            chunks = chunks + listed
        owner = owner._replace(unasked=request.unasked and owner.kind is BlobKind.RESULTS)

        async def check(blob: StoredBlob) -> None:
            if owner.kind is BlobKind.SENT:
                await contents.check_upload(self.reader(blob, request.data))

        new = NewBlob(owner, chunks, list_chunks, request.data or b"")
        return self._missing(chunks, await self._store.keep(new, request.unasked_bytes, check))

    def _missing(self, chunks: list[tuple[str, int]], indices: list[int]) -> files.Missing:
        return files.Missing(
            chunks=indices[:_MISSING_PER_REPLY],
            more_bytes=sum(chunks[index][1] for index in indices[_MISSING_PER_REPLY:]),
            has_bucket=bool(self._bucket),
        )

    def _check_sizes(self, chunks: list[tuple[str, int]]) -> None:
        if not self._bucket and any(size > limits.CHUNK_BYTES for _, size in chunks):
            cause = f"without an object store, a chunk has up to {limits.CHUNK_BYTES:,} bytes"
            raise VoleryError("invalid", cause)

    async def _check_list_size(self, owner: BlobOwner, chunks: list[tuple[str, int]]) -> None:
        lines = sum(size for _, size in chunks) // chunk_lists.LINE_BYTES
        least_bytes = (lines - 2 * limits.BLOB_FILES) * _LEAST_MEAN_CHUNK_BYTES
        await self._store.retention.check_could_fit(owner.user, least_bytes)

    async def _read_list(
        self, owner: BlobOwner, chunks: list[tuple[str, int]]
    ) -> list[tuple[str, int]]:
        listed: list[tuple[str, int]] = []
        for digest, _ in chunks:
            if not (chunk := self._store.catalogue.chunk(owner, digest)):
                raise VoleryError("unavailable", "the list of chunks had to make room")
            data = await self._read(chunk)
            with contents.refusing_damage("this is no list of chunks"):
                self._check_sizes(part := chunk_lists.parse(data))
            listed += part
        return listed

    async def put(self, subject: str, payload: bytes) -> api.Done:
        line, _, data = payload.partition(b"\n")
        request = decode(files.Put, line)
        if not 0 < len(data) <= limits.CHUNK_BYTES:
            raise VoleryError("invalid", f"a chunk has from 1 to {limits.CHUNK_BYTES:,} bytes")
        # Refuse rather than queue, since waiting chunks would fill the memory.
        self._puts.take(sender := sender_of(subject))
        try:
            access = await self._callers.writer(subject, request)
            if digest_of(data) != request.digest:
                raise changed_error()
            await self._store.put(access.write_owner, request.digest, data)
        finally:
            self._puts.leave(sender)
        return api.Done()

    async def open(self, subject: str, request: files.Open) -> files.Contents:
        if not (blob := await self._callers.readable(subject, request)).chunks:
            data = await self._store.read_small(blob)
            return files.Contents(chunks=[_describe(data)], data=data)
        named, has_objects = blob.chunks[: blob.list_chunks or None], blob.has_objects
        in_stream = () if has_objects or blob.list_chunks else named
        places = itertools.pairwise([0, *(chunk.place for chunk in in_stream)])
        return files.Contents(
            chunks=[(chunk.digest, chunk.size) for chunk in named],
            places=[b - a for a, b in places],
            is_list=bool(blob.list_chunks),
            has_bucket=has_objects,
        )

    async def get(self, subject: str, request: files.Get) -> bytes:
        chunk = await self._chunk_for(subject, request)
        if not (span := range(chunk.size)[request.offset :][: limits.CHUNK_BYTES]):
            raise VoleryError("invalid", f"offset: the chunk has {chunk.size:,} bytes")
        if span.start:
            return b"\n" + await self._read(chunk, span)
        # Reading all of it once shows the store if it is damaged, and must be sent again.
        return b"\n" + (await self._read(chunk))[: span.stop]

    async def route(self, subject: str, request: files.AskRoute) -> files.Route:
        access = await self._callers.access_of(subject, request)
        if request.size:
            await self._store.retention.check_could_fit(access.user, request.size)
        return files.Route(probe=await self._bucket.sign_probe() if self._bucket else None)

    async def sign_put(self, subject: str, request: files.SignPut) -> files.Address:
        owner = (await self._callers.writer(subject, request)).write_owner
        if not self._bucket:
            raise VoleryError("invalid", "this cluster has no object store; use `put`")
        if (chunk := await self._store.reserve_one(owner, request.digest, request.size)).is_stored:
            return files.Address()
        place = chunk.signed_place = chunk.signed_place or self._store.chunks.new_object()
        url, headers = await self._bucket.sign_put(place, chunk.digest, chunk.size)
        return files.Address(url=url, headers=headers, receipt=f"{place:016x}")

    async def put_done(self, subject: str, request: files.PutDone) -> api.Done:
        """Take the sender's word, since only blobs of the sender's own scope can use the chunk."""
        owner = (await self._callers.writer(subject, request)).write_owner
        chunk, place = self._store.catalogue.chunk(owner, request.digest), int(request.receipt, 16)
        if chunk and place and chunk.signed_place == place:  # Otherwise `keep` asks for it again.
            chunk.signed_place = 0
            self._store.catalogue.on_chunk_stored(chunk, place)
        return api.Done()

    async def sign_get(self, subject: str, request: files.AboutChunk) -> files.Address:
        place = (await self._chunk_for(subject, request)).place
        if not self._bucket or place < FIRST_OBJECT:
            return files.Address()
        return files.Address(url=await self._bucket.sign_get(place))

    def reader(self, blob: StoredBlob, small: bytes | None) -> BlobReader:
        chunks = blob.chunks[blob.list_chunks :]

        async def read_chunk(number: int) -> bytes:
            return small or await self._read(chunks[number])

        return BlobReader([len(small)] if small else [chunk.size for chunk in chunks], read_chunk)

    async def _chunk_for(self, subject: str, request: files.AboutChunk) -> Chunk:
        chunks = (await self._callers.readable(subject, request)).chunks
        if request.number >= len(chunks):
            raise VoleryError("invalid", f"number: the blob has {len(chunks):,} chunks to get")
        return chunks[request.number]

    async def _read(self, chunk: Chunk, span: range | None = None) -> bytes:
        # Objects are larger, and an object store that hangs must not hold up the bus's chunks.
        async with self._object_reads if chunk.place >= FIRST_OBJECT else self._chunk_reads:
            return await self._store.chunks.read(chunk, span)


def _describe(data: bytes) -> tuple[str, int]:
    return digest_of(data), len(data)
