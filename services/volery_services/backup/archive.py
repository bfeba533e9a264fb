"""The backup file: one line that names the format, and then entries that each have a checksum.

Each checksum continues the one before, so a missing, repeated or moved entry is detected, as a
changed one is. A file is written and read in one pass, so it can be a pipe.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import IO, NamedTuple, Self

from volery import limits
from volery.errors import VoleryError

NAME = b"volery backup "
FORMAT = 2
"""Format 1 is a bare snapshot of the scheduler's state, which `--jobs-only` still writes."""
FIRST_LINE = b"%s%d\n" % (NAME, FORMAT)

_HEAD = struct.Struct("<BI")
_CHECKSUM = struct.Struct("<I")
_LARGEST_ENTRY = limits.OBJECT_BYTES + limits.MIB


class Tag(IntEnum):
    STREAM = 1
    """The configuration of a stream, as JSON."""
    CHUNK = 2
    """A subject, a newline and a chunk. It comes before any blob that names it."""
    BLOB = 3
    """A blob's record, as the store keeps it."""
    OUTPUT = 4
    """A subject, a newline and a message of the stream that the last `STREAM` entry describes."""
    STATE = 5
    """A part of the scheduler's snapshot."""
    END = 6
    CONTINUATION = 7
    """More references of the next `BLOB` entry, which did not fit in its record."""


class ArchiveEntry(NamedTuple):
    tag: Tag
    data: bytes

    @classmethod
    def of_message(cls, tag: Tag, subject: str, payload: bytes) -> Self:
        return cls(tag, b"%s\n%s" % (subject.encode(), payload))

    def message(self) -> tuple[str, bytes]:
        """Return the subject and the payload."""
        subject, _, payload = self.data.partition(b"\n")
        return subject.decode(), payload


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        file.write(FIRST_LINE)
        self._file = file
        self._checksum = 0

    def write(self, entries: Iterable[ArchiveEntry]) -> None:
        for tag, data in entries:
            head = _HEAD.pack(tag, len(data))
            self._checksum = zlib.crc32(data, zlib.crc32(head, self._checksum))
            self._file.writelines((head, data, _CHECKSUM.pack(self._checksum)))

    def finish(self) -> None:
        self.write([ArchiveEntry(Tag.END, b"")])
        self._file.flush()


def read(file: IO[bytes]) -> Iterator[ArchiveEntry]:
    """Yield the entries of a file whose first line has been read. Any fault raises `damaged`."""
    checksum, offset = 0, len(FIRST_LINE)

    def exactly(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise damaged("it ends early")
        return data

    while True:
        tag, size = _HEAD.unpack(head := exactly(_HEAD.size))
        if size > _LARGEST_ENTRY or not min(Tag) <= tag <= max(Tag):
            raise damaged(f"the entry at byte {offset:,} is malformed")
        checksum = zlib.crc32(data := exactly(size), zlib.crc32(head, checksum))
        if exactly(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
            raise damaged(f"the entry at byte {offset:,} does not match its checksum")
        offset += len(head) + size + _CHECKSUM.size
        if tag == Tag.END:
            if file.read(1):
                raise damaged(f"other data follows its end at byte {offset:,}")
            return
        yield ArchiveEntry(Tag(tag), data)


def damaged(cause: str) -> VoleryError:
    return VoleryError("damaged", f"the backup is damaged: {cause}")
