"""Turns files into a blob: their listing, and then their bytes, one file after another."""

import asyncio
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import Blob, Progress, digest_of, off_loop, unwatched
from volery.files.listing import Entry, EntryKind, encode_listing
from volery.units import Size

_CHUNKS_PER_CUT = 4
_CHUNKS_PER_STEP = 16
_THREADS = 4


class Found(NamedTuple):
    """An entry, and where it lies on this machine."""

    entry: Entry
    source: str
    ctime_ns: int = 0


class _Piece(NamedTuple):
    source: str | bytes
    offset: int
    size: int


def describe(source: str, path: str, status: os.stat_result) -> Found | None:
    """None for what cannot travel, such as a socket or a device."""
    if stat.S_ISLNK(status.st_mode):
        return Found(Entry(path, "link", target=os.readlink(source)), source)
    mode, mtime_ns = status.st_mode & 0o777, status.st_mtime_ns
    if stat.S_ISDIR(status.st_mode):
        return Found(Entry(path, "folder", mode=mode, mtime_ns=mtime_ns), source)
    if not stat.S_ISREG(status.st_mode):
        return None
    kind: EntryKind = "program" if mode & stat.S_IXUSR else "file"
    entry = Entry(path, kind, status.st_size, mode=mode, mtime_ns=mtime_ns)
    return Found(entry, source, status.st_ctime_ns)


def children(folder: str, path: str) -> Iterator[Found]:
    """What lies directly in a folder that is to be known as `path`."""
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
    folder: Path, path: str = "", skip: Callable[[Found], bool] = lambda _: False
) -> Iterator[Found]:
    """Yield what lies below a folder that is to be known as `path`, except what is to be skipped.

    No link is followed, not even one that has taken the place of the folder.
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


def without_attributes(files: Iterable[Found]) -> Iterator[Found]:
    return (found._replace(entry=found.entry.without_attributes()) for found in files)


class Stream:
    """Files as a blob's chunks. Nothing is held in memory: each is read when it is wanted."""

    def __init__(self, files: Iterable[Found], most_bytes: int | None) -> None:
        self._cuts = list(_cut(within_limits(files, most_bytes)))
        self.sizes = [sum(piece.size for piece in pieces) for pieces in self._cuts]

    def read(self, number: int) -> bytes:
        return b"".join(map(_read, self._cuts[number]))

    def digests(self, numbers: range) -> list[tuple[str, int]]:
        return [(digest_of(self.read(number)), self.sizes[number]) for number in numbers]


async def pack(files: Iterable[Found], progress: Progress = unwatched) -> Blob:
    def begin() -> tuple[Stream, list[tuple[str, int]]]:
        """Most blobs have one chunk, and then need no second trip to a thread."""
        if len((stream := Stream(files, limits.BLOB_BYTES)).sizes) > limits.BLOB_CHUNKS:
            raise VoleryError("too_large", f"over the limit of {limits.BLOB_CHUNKS:,} chunks")
        return stream, stream.digests(range(1))

    stream, chunks = await off_loop(begin)
    total = sum(stream.sizes)
    while rest := range(len(chunks), len(stream.sizes))[: _THREADS * _CHUNKS_PER_STEP]:
        steps = (rest[n : n + _CHUNKS_PER_STEP] for n in range(0, len(rest), _CHUNKS_PER_STEP))
        for digests in await asyncio.gather(*(off_loop(stream.digests, s) for s in steps)):
            chunks += digests
        progress("reading", sum(stream.sizes[: len(chunks)]), total)
    return Blob(chunks, stream.read)


def within_limits(files: Iterable[Found], most_bytes: int | None) -> list[Found]:
    """Return the files sorted by path, each once. Raises `too_large` if they do not fit."""
    taken: dict[str, Found] = {}
    size = 0
    for found in files:
        earlier = taken.get(found.entry.path)
        taken[found.entry.path] = kept = _one_of(earlier, found) if earlier else found
        size += kept.entry.size - (earlier.entry.size if earlier else 0)
        if len(taken) > limits.BLOB_FILES:
            raise VoleryError("too_large", f"over the limit of {limits.BLOB_FILES:,} files")
        if most_bytes is not None and size > most_bytes:
            cause = f"with {found.entry.path}, the files are over the limit of {Size(most_bytes)}"
            raise VoleryError("too_large", cause)
    return sorted(taken.values())


def _one_of(one: Found, other: Found) -> Found:
    """Of a link that was met in a folder and was also named, what it leads to is sent."""
    if os.path.realpath(one.source) != os.path.realpath(other.source):
        clash = f"{one.source} and {other.source} would both be {one.entry.path}"
        raise VoleryError("invalid", clash)
    return other if one.entry.kind == "link" else one


def _cut(files: list[Found]) -> Iterator[list[_Piece]]:
    """Every large file begins a chunk, as do some small ones, which their names pick.

    So a change to one file leaves the chunks of nearly all others as they were. A listing with
    times changes whenever a file is touched, so it shares a chunk only if all fits in one.
    """
    listing = encode_listing([found.entry for found in files])
    if len(listing) > limits.LISTING_BYTES:
        cause = f"the files' names take over {Size(limits.LISTING_BYTES)}"
        raise VoleryError("too_large", cause)
    wholes: list[tuple[str | bytes, int, bool]] = [(listing, len(listing), False)]
    is_large = len(listing) + sum(found.entry.size for found in files) > limits.CHUNK_BYTES
    follows_times = is_large and any(found.entry.mtime_ns is not None for found in files)
    for entry, source, _ in files:
        pick = zlib.crc32(os.fsencode(entry.path)) % (_CHUNKS_PER_CUT * limits.CHUNK_BYTES)
        wholes.append((source, entry.size, follows_times or pick < entry.size))
        follows_times = follows_times and not entry.size
    pieces: list[_Piece] = []
    room = limits.CHUNK_BYTES
    for whole, size, begins_chunk in wholes:
        offset = 0
        while offset < size:
            if not room or (begins_chunk and not offset):
                yield pieces
                pieces, room = [], limits.CHUNK_BYTES
            taken = min(room, size - offset)
            pieces.append(_Piece(whole, offset, taken))
            offset, room = offset + taken, room - taken
    yield pieces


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
