"""A list of lines as a blob. Chunks end with a line, and the first says where each begins.

So line N takes two chunks to find, however long the list is. A NUL ends each line, since one that
comes from a program may hold a newline.
"""

import bisect
import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import IO

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import Blob, digest_of
from volery.files.listing import damaged, versioned
from volery.files.text import blocks_of
from volery.units import Size

_FORMAT = 1
_LINES_PER_BLOCK = 1000
_WIDEST_CHARACTER = 4


def chunks_of(given: Iterable[str] | os.PathLike[str]) -> Iterator[bytes]:
    """All but the last are nearly full. A file's blank lines are left out."""
    if isinstance(given, str | bytes):
        raise VoleryError("invalid", "each_line: expected a list of lines, or a Path")
    is_file = isinstance(given, os.PathLike)
    blocks = blocks_of(given) if isinstance(given, os.PathLike) else _in_blocks(iter(given))
    source, seen, count, rest = given if is_file else "each_line", 0, 0, bytearray()
    for block in blocks:
        _check(block, source, seen + 1)
        kept = list(filter(str.strip, block)) if is_file else block
        seen, count = seen + len(block), count + len(kept)
        if count > limits.TASKS_PER_JOB:
            cause = f"{source}: over the limit of {limits.TASKS_PER_JOB:,} lines"
            raise VoleryError("too_large", cause)
        rest += "\0".join([*kept, ""]).encode()
        while len(rest) > limits.CHUNK_BYTES:
            yield (chunk := bytes(rest[: rest.rindex(0, 0, limits.CHUNK_BYTES) + 1]))
            del rest[: len(chunk)]
    if not count:
        raise VoleryError("invalid", f"{source}: there are no lines")
    yield bytes(rest)


def _in_blocks(lines: Iterator[str]) -> Iterator[list[str]]:
    while block := list(itertools.islice(lines, _LINES_PER_BLOCK)):
        yield block


def _check(block: list[str], source: object, first: int) -> None:
    """All at once, and line by line only if that leaves a doubt."""
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        has_nul = b"\0" in "".join(block).encode()
        if not has_nul and max(map(len, block)) * _WIDEST_CHARACTER <= limits.LINE_BYTES:
            return
    for number, line in enumerate(block, first):
        encoded(line, source, number)


def encoded(line: object, source: object, number: int) -> bytes:
    """Refuses what a process could not be given."""
    try:
        if not isinstance(line, str):
            fault = f"is {type(line).__name__}, not text"
        elif b"\0" in (data := line.encode()):
            fault = "has a NUL character"
        elif len(data) > limits.LINE_BYTES:
            fault = f"is over the limit of {Size(limits.LINE_BYTES)}"
        else:
            return data
    except UnicodeEncodeError:
        fault = "is not valid UTF-8; save the text as UTF-8"
    raise VoleryError("invalid", f"{source}: line {number} {fault}")


def pack_lines(pieces: Iterable[bytes], spool: IO[bytes]) -> tuple[Blob, int]:
    """Also gives the number of lines."""
    starts, chunks = [0], []
    for data in pieces:
        spool.write(data)
        chunks.append((digest_of(data), len(data)))
        starts.append(starts[-1] + data.count(0))
        if spool.tell() > limits.BLOB_BYTES:
            cause = f"the lines are over the limit of {Size(limits.BLOB_BYTES)}"
            raise VoleryError("too_large", cause)
    spool.flush()
    guide = json.dumps([_FORMAT, starts]).encode()
    offsets = [0, *itertools.accumulate(size for _, size in chunks)]

    def read(number: int) -> bytes:
        if not number:
            return guide
        return os.pread(spool.fileno(), chunks[number - 1][1], offsets[number - 1])

    return Blob([(digest_of(guide), len(guide)), *chunks], read), starts[-1]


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
