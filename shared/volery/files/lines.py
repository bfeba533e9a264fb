"""A list of lines as a parcel. Chunks end with a line, and the first says where each begins.

So line N takes two chunks to find, however long the list is.
"""

import bisect
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import IO

from volery import limits
from volery.errors import VoleryError
from volery.files.listing import damaged, versioned
from volery.files.parcels import Parcel, digest_of
from volery.files.text import lines_of
from volery.units import Size

_FORMAT = 1


def checked(given: Iterable[str] | os.PathLike[str]) -> Iterator[bytes]:
    """Each line in UTF-8. A file's blank lines are left out."""
    if isinstance(given, str | bytes):
        raise VoleryError("invalid", "each_line: expected a list of lines, or a Path")
    is_file = isinstance(given, os.PathLike)
    lines = lines_of(given, limits.LINE_BYTES) if isinstance(given, os.PathLike) else given
    source, count = given if is_file else "each_line", 0
    for number, line in enumerate(lines, start=1):
        data = encoded(line, source, number)
        if not is_file or data.strip():
            if (count := count + 1) > limits.TASKS_PER_JOB:
                cause = f"{source}: over the limit of {limits.TASKS_PER_JOB:,} lines"
                raise VoleryError("too_large", cause)
            yield data
    if not count:
        raise VoleryError("invalid", f"{source}: there are no lines")


def encoded(line: object, source: object, number: int) -> bytes:
    """Refuses what a process could not be given."""
    try:
        if not isinstance(line, str):
            fault = f"is {type(line).__name__}, not text"
        elif "\0" in line:
            fault = "has a NUL character"
        elif len(data := line.encode()) > limits.LINE_BYTES:
            fault = f"is over the limit of {Size(limits.LINE_BYTES)}"
        else:
            return data
    except UnicodeEncodeError:
        fault = "is not valid UTF-8"
    raise VoleryError("invalid", f"{source}: line {number} {fault}")


def pack_lines(lines: Iterable[bytes], spool: IO[bytes]) -> tuple[Parcel, int]:
    """Also gives their number. A NUL ends each, since a line from a program may hold a newline."""
    starts, chunks = [0], []
    for group in _groups(lines):
        spool.write(data := b"\0".join([*group, b""]))
        chunks.append((digest_of(data), len(data)))
        starts.append(starts[-1] + len(group))
        if spool.tell() > limits.PARCEL_BYTES:
            cause = f"the lines are over the limit of {Size(limits.PARCEL_BYTES)}"
            raise VoleryError("too_large", cause)
    spool.flush()
    guide = json.dumps([_FORMAT, starts]).encode()
    offsets = [0, *itertools.accumulate(size for _, size in chunks)]

    def read(number: int) -> bytes:
        if not number:
            return guide
        return os.pread(spool.fileno(), chunks[number - 1][1], offsets[number - 1])

    return Parcel([(digest_of(guide), len(guide)), *chunks], read), starts[-1]


def _groups(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    group: list[bytes] = []
    room = limits.CHUNK_BYTES
    for line in lines:
        if len(line) >= room:
            yield group
            group, room = [], limits.CHUNK_BYTES
        group.append(line)
        room -= len(line) + 1
    yield group


class Guide:
    """The first chunk."""

    def __init__(self, chunk: bytes) -> None:
        try:
            self._starts = [int(start) for start in versioned(chunk, _FORMAT)]
        except (ValueError, TypeError, OverflowError):
            raise damaged("it is not a list of lines") from None

    def find(self, line: int) -> tuple[int, int]:
        """The number of the chunk that holds a line, and the line's place in it."""
        number = bisect.bisect_right(self._starts, line)
        if not 0 < number < len(self._starts):
            raise damaged(f"it has no line {line}")
        return number, line - self._starts[number - 1]


def split(chunk: bytes) -> list[str]:
    return chunk.decode(errors="replace").split("\0")[:-1]
