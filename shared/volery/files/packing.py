"""Turns files into a parcel: their listing, and then their bytes, one file after another."""

import asyncio
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files.listing import Entry, encode_listing
from volery.files.parcels import Parcel, Progress, digest_of, off_loop, unwatched
from volery.units import Size

_CHUNKS_PER_CUT = 4
_CHUNKS_PER_STEP = 16
_THREADS = 4


class Found(NamedTuple):
    """An entry, and where it lies on this machine."""

    entry: Entry
    source: str


class _Piece(NamedTuple):
    source: str | bytes
    offset: int
    size: int


def describe(source: str, path: str, status: os.stat_result) -> Found | None:
    """None for what cannot travel, such as a socket or a device."""
    if stat.S_ISDIR(status.st_mode):
        return Found(Entry(path, "folder"), source)
    if stat.S_ISLNK(status.st_mode):
        return Found(Entry(path, "link", target=os.readlink(source)), source)
    if not stat.S_ISREG(status.st_mode):
        return None
    is_program = status.st_mode & stat.S_IXUSR
    return Found(Entry(path, "program" if is_program else "file", status.st_size), source)


def children(folder: str, path: str) -> Iterator[Found]:
    """What lies directly in a folder that is to be known as `path`."""
    with os.scandir(folder) as items:
        for item in items:
            inner = f"{path}/{item.name}" if path else item.name
            if found := describe(item.path, inner, item.stat(follow_symlinks=False)):
                yield found


def everything_in(folder: Path) -> Iterator[Found]:
    """Follows no link, not even one that has taken the place of the folder."""
    if not stat.S_ISDIR(folder.lstat().st_mode):
        raise VoleryError("invalid", "the folder was replaced by a link or a file")
    folders = [(str(folder), "")]
    while folders:
        for found in children(*folders.pop()):
            yield found
            if found.entry.kind == "folder":
                folders.append((found.source, found.entry.path))


class Stream:
    """Files as a parcel's chunks. Nothing is held in memory: each is read when it is wanted."""

    def __init__(self, files: Iterable[Found], most_bytes: int | None) -> None:
        self._cuts = list(_cut(_within_limits(files, most_bytes)))
        self.sizes = [sum(piece.size for piece in pieces) for pieces in self._cuts]

    def read(self, number: int) -> bytes:
        return b"".join(map(_read, self._cuts[number]))

    def digests(self, numbers: range) -> list[tuple[str, int]]:
        return [(digest_of(self.read(number)), self.sizes[number]) for number in numbers]


async def pack(files: Iterable[Found], progress: Progress = unwatched) -> Parcel:
    def begin() -> tuple[Stream, list[tuple[str, int]]]:
        """Most parcels have one chunk, and then need no second trip to a thread."""
        if len((stream := Stream(files, limits.PARCEL_BYTES)).sizes) > limits.PARCEL_CHUNKS:
            raise VoleryError("too_large", f"over the limit of {limits.PARCEL_CHUNKS:,} chunks")
        return stream, stream.digests(range(1))

    stream, chunks = await off_loop(begin)
    total = sum(stream.sizes)
    while rest := range(len(chunks), len(stream.sizes))[: _THREADS * _CHUNKS_PER_STEP]:
        steps = (rest[n : n + _CHUNKS_PER_STEP] for n in range(0, len(rest), _CHUNKS_PER_STEP))
        for digests in await asyncio.gather(*(off_loop(stream.digests, s) for s in steps)):
            chunks += digests
        progress("reading", sum(stream.sizes[: len(chunks)]), total)
    return Parcel(chunks, stream.read)


def _within_limits(files: Iterable[Found], most_bytes: int | None) -> list[Found]:
    taken: dict[str, Found] = {}
    size = 0
    for found in files:
        earlier = taken.get(found.entry.path)
        taken[found.entry.path] = kept = _one_of(earlier, found) if earlier else found
        size += kept.entry.size - (earlier.entry.size if earlier else 0)
        if len(taken) > limits.PARCEL_FILES:
            raise VoleryError("too_large", f"over the limit of {limits.PARCEL_FILES:,} files")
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

    So a change to one file leaves the chunks of nearly all others as they were.
    """
    listing = encode_listing([found.entry for found in files])
    if len(listing) > limits.LISTING_BYTES:
        cause = f"the files' names take over {Size(limits.LISTING_BYTES)}"
        raise VoleryError("too_large", cause)
    wholes: list[tuple[str | bytes, int, bool]] = [(listing, len(listing), False)]
    for entry, source in files:
        pick = zlib.crc32(os.fsencode(entry.path)) % (_CHUNKS_PER_CUT * limits.CHUNK_BYTES)
        wholes.append((source, entry.size, pick < entry.size))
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
