"""Packs files into a blob, which holds their listing and then each file's bytes in turn."""

import asyncio
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files import routing
from volery.files.blobs import Blob, Progress, digest_of, off_loop, unwatched
from volery.files.link import StoreLink
from volery.files.listing import Entry, EntryKind, encode_listing
from volery.units import Size

_BOUNDARY_BYTES = 4 * limits.CHUNK_BYTES  # About how often a small file starts a new chunk.
_STEP_BYTES = 8 * limits.MIB
_CANDIDATE = re.compile(rb"\n.{24}", re.DOTALL)
"""A place to cut at. A newline is frequent enough in both text and binary data."""
_THREADS = 4


class SourceFile(NamedTuple):
    """A file, folder or link to pack: its entry in the listing, and its path on this machine."""

    entry: Entry
    source: str
    ctime_ns: int = 0


class _Piece(NamedTuple):
    source: str | bytes
    offset: int
    size: int


def describe(source: str, path: str, status: os.stat_result) -> SourceFile | None:
    """Describe the file at `source`, to be listed as `path`. Return None for a socket or device."""
    if stat.S_ISLNK(status.st_mode):
        return SourceFile(Entry(path, "link", target=os.readlink(source)), source)
    mode, mtime_ns = status.st_mode & 0o777, status.st_mtime_ns
    if stat.S_ISDIR(status.st_mode):
        return SourceFile(Entry(path, "folder", mode=mode, mtime_ns=mtime_ns), source)
    if not stat.S_ISREG(status.st_mode):
        return None
    kind: EntryKind = "program" if mode & stat.S_IXUSR else "file"
    entry = Entry(path, kind, status.st_size, mode=mode, mtime_ns=mtime_ns)
    return SourceFile(entry, source, status.st_ctime_ns)


def children(folder: str, path: str) -> Iterator[SourceFile]:
    """Yield the direct children of `folder`, listed under the relative path `path`."""
    with os.scandir(folder) as items:
        for item in items:
            inner = f"{path}/{item.name}" if path else item.name
            try:
                found = describe(item.path, inner, item.stat(follow_symlinks=False))
            except FileNotFoundError:  # A running program has just removed it.
                continue
            if found:
                yield found


def everything_in(
    folder: Path, path: str = "", skip: Callable[[SourceFile], bool] = lambda _: False
) -> Iterator[SourceFile]:
    """Yield all that lies below `folder`, listed under `path`, except where `skip` is true.

    No symbolic link is followed, not even one that has replaced `folder` itself.
    """
    if not stat.S_ISDIR(folder.lstat().st_mode):
        raise VoleryError("invalid", "the folder was replaced by a link or a file")
    folders = [(str(folder), path)]
    while folders:
        for found in children(*folders.pop()):
            if not skip(found):
                yield found
                if found.entry.kind == "folder":
                    folders.append((found.source, found.entry.path))


def without_attributes(files: Iterable[SourceFile]) -> Iterator[SourceFile]:
    """Drop the files' modes and times, so that equal contents give an equal digest."""
    return (it._replace(entry=it.entry._replace(mode=None, mtime_ns=None)) for it in files)


class ChunkSource:
    """Presents files as a blob's chunks. Each chunk is read from disk only when it is requested.

    `files` come from `within_limits`.
    """

    def __init__(
        self,
        files: list[SourceFile],
        chunk_bytes: int = limits.CHUNK_BYTES,
        by_content: bool = False,
    ) -> None:
        self._chunks = list(_split_into_chunks(files, chunk_bytes, by_content))
        self.sizes = [sum(piece.size for piece in pieces) for pieces in self._chunks]

    def read(self, number: int) -> bytes:
        return b"".join(map(_read, self._chunks[number]))

    def digests(self, numbers: range) -> list[tuple[str, int]]:
        return [(digest_of(self.read(number)), self.sizes[number]) for number in numbers]


async def pack(
    files: Iterable[SourceFile],
    store: StoreLink | None = None,
    progress: Progress = unwatched,
    *,
    by_content: bool = False,
) -> Blob:
    """Hash the files, in chunks that suit the way to `store`. Raise first if they cannot fit there.

    With `by_content`, most chunks stay the same even if bytes are inserted into a file.
    """

    def begin() -> tuple[list[SourceFile], int, Blob | None]:
        """List the files, and pack them in the same thread call if they are small, as most are."""
        listed = within_limits(files)
        if (size := sum(found.entry.size for found in listed)) > limits.CHUNK_BYTES:
            return listed, size, None
        packed = ChunkSource(listed)
        return listed, size, Blob(packed.digests(range(len(packed.sizes))), packed.read)

    listed, size, small = await off_loop(begin)
    if small:
        return small
    chunk_bytes = await routing.chunk_bytes_for(store, size) if store else limits.CHUNK_BYTES
    packed = await off_loop(ChunkSource, listed, chunk_bytes, by_content)
    chunks: list[tuple[str, int]] = []
    done, total, step = 0, sum(packed.sizes), _STEP_BYTES // chunk_bytes
    while rest := range(len(chunks), len(packed.sizes))[: _THREADS * step]:
        steps = (rest[n : n + step] for n in range(0, len(rest), step))
        for digests in await asyncio.gather(*(off_loop(packed.digests, s) for s in steps)):
            chunks += digests
        progress("reading", done := done + sum(packed.sizes[rest.start : rest.stop]), total)
    return Blob(chunks, packed.read)


def within_limits(files: Iterable[SourceFile]) -> list[SourceFile]:
    """Return the files sorted by path, without duplicates. Raise `too_large` if over a limit."""
    taken: dict[str, SourceFile] = {}
    for found in files:
        earlier = taken.get(found.entry.path)
        taken[found.entry.path] = _resolve_duplicate(earlier, found) if earlier else found
        if len(taken) > limits.BLOB_FILES:
            raise VoleryError("too_large", f"over the limit of {limits.BLOB_FILES:,} files")
    if len(encode_listing([found.entry for found in taken.values()])) > limits.LISTING_BYTES:
        cause = f"the files' names take over {Size(limits.LISTING_BYTES)}"
        raise VoleryError("too_large", cause)
    return sorted(taken.values())


def _resolve_duplicate(one: SourceFile, other: SourceFile) -> SourceFile:
    """Choose between two entries for one path. A link's target wins over the link itself."""
    if os.path.realpath(one.source) != os.path.realpath(other.source):
        clash = f"{one.source} and {other.source} would both be {one.entry.path}"
        raise VoleryError("invalid", clash)
    return other if one.entry.kind == "link" else one


def _split_into_chunks(
    files: list[SourceFile], chunk_bytes: int, by_content: bool
) -> Iterator[list[_Piece]]:
    """Yield the pieces of each chunk, cut so that changing one file leaves most chunks unchanged.

    Every large file starts a new chunk, as do some small ones, chosen by a hash of their names. A
    listing with times changes whenever a file is touched, so it shares a chunk only if everything
    fits.
    """
    listing = encode_listing([found.entry for found in files])
    sources: list[tuple[str | bytes, int, bool]] = [(listing, len(listing), False)]
    is_large = len(listing) + sum(found.entry.size for found in files) > limits.CHUNK_BYTES
    after_listing = is_large and any(found.entry.mtime_ns is not None for found in files)
    for entry, source, _ in files:
        name_hash = zlib.crc32(os.fsencode(entry.path)) % _BOUNDARY_BYTES
        sources.append((source, entry.size, after_listing or name_hash < entry.size))
        after_listing = after_listing and not entry.size
    pieces: list[_Piece] = []
    room = chunk_bytes
    for content, size, begins_chunk in sources:
        offset = 0
        while offset < size:
            if not room or (begins_chunk and not offset):
                yield pieces
                pieces, room = [], chunk_bytes
            piece = _Piece(content, offset, min(room, size - offset))
            room -= piece.size
            if by_content and piece.size == chunk_bytes < size - offset:
                piece = _cut_by_content(piece)
            pieces.append(piece)
            offset += piece.size
    yield pieces


def _cut_by_content(piece: _Piece) -> _Piece:
    """End the piece where its last quarter has the least hash, a place that moves with the data."""
    # A rolling hash of every place is the usual way, but far too slow in Python.
    kept = piece.size - piece.size // 4
    window = _read(_Piece(piece.source, piece.offset + kept, piece.size - kept))
    if not (candidates := _CANDIDATE.findall(window)):
        return piece
    return piece._replace(size=kept + window.index(min(candidates, key=zlib.crc32)))


def _read(piece: _Piece) -> bytes:
    if isinstance(piece.source, bytes):
        return piece.source[piece.offset : piece.offset + piece.size]
    file = os.open(piece.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        data = os.pread(file, piece.size, piece.offset)
    finally:
        os.close(file)
    if len(data) < piece.size:
        raise VoleryError("conflict", f"{piece.source} changed while it was being read")
    return data
