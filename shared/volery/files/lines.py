"""Reads text files, and packs the lines of `--each-line` as a blob.

Chunk 0 is an index of the first line in each other chunk, and no line spans two chunks, so a task
finds its line by reading two chunks. A NUL ends each line, because a line may contain a newline.
"""

import bisect
import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import Blob, digest_of
from volery.files.listing import damaged, decode_versioned
from volery.units import Size

_FORMAT = 1
_LINES_PER_BLOCK = 1000
_MAX_CHARACTER_BYTES = 4


def read_lines(path: os.PathLike[str]) -> Iterator[str]:
    """Yield a text file's lines. Raise at one that is not UTF-8, has a NUL or is too long."""
    for number, line in enumerate(itertools.chain.from_iterable(_read_blocks(path)), start=1):
        _check_line(line, path, number)
        yield line


def _read_blocks(path: os.PathLike[str]) -> Iterator[list[str]]:
    """Yield a file's lines in lists, unchecked. A BOM and any line ending are accepted."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as text:
            # `readline` truncates only a line that is over the limit, and `_check_line` rejects it.
            while block := text.read(limits.CHUNK_BYTES) + text.readline(limits.LINE_BYTES + 1):
                yield block.removesuffix("\n").split("\n")
    except OSError as error:
        raise VoleryError("invalid", f"{path}: {error.strerror}") from None


def chunks_of(given: Iterable[str] | os.PathLike[str]) -> Iterator[bytes]:
    """Yield a list's lines, or a file's non-blank lines, in chunks of up to `CHUNK_BYTES`."""
    if isinstance(given, str | bytes):
        raise VoleryError("invalid", "each_line: expected a list of lines, or a Path")
    is_file = isinstance(given, os.PathLike)
    blocks = _read_blocks(given) if isinstance(given, os.PathLike) else _in_blocks(iter(given))
    source, seen, count, pending = given if is_file else "each_line", 0, 0, bytearray()
    for block in blocks:
        _check_block(block, source, seen + 1)
        kept = list(filter(str.strip, block)) if is_file else block
        seen, count = seen + len(block), count + len(kept)
        if count > limits.TASKS_PER_JOB:
            cause = f"{source}: over the limit of {limits.TASKS_PER_JOB:,} lines"
            raise VoleryError("too_large", cause)
        pending += "\0".join([*kept, ""]).encode()
        while len(pending) > limits.CHUNK_BYTES:
            yield (chunk := bytes(pending[: pending.rindex(0, 0, limits.CHUNK_BYTES) + 1]))
            del pending[: len(chunk)]
    if not count:
        raise VoleryError("invalid", f"{source}: there are no lines")
    yield bytes(pending)


def _in_blocks(lines: Iterator[str]) -> Iterator[list[str]]:
    while block := list(itertools.islice(lines, _LINES_PER_BLOCK)):
        yield block


def _check_block(block: list[str], source: object, first: int) -> None:
    """Check a block of lines. Test it as a whole first, because testing each line is slow."""
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        has_nul = b"\0" in "".join(block).encode()
        if not has_nul and max(map(len, block)) * _MAX_CHARACTER_BYTES <= limits.LINE_BYTES:
            return
    for number, line in enumerate(block, first):
        _check_line(line, source, number)


def _check_line(line: object, source: object, number: int) -> None:
    """Raise if `line` could not be passed to a process as an argument."""
    try:
        if not isinstance(line, str):
            problem = f"is {type(line).__name__}, not text"
        elif b"\0" in (data := line.encode()):
            problem = "has a NUL character; if the text is UTF-16, save it as UTF-8"
        elif len(data) > limits.LINE_BYTES:
            problem = f"is over the limit of {Size(limits.LINE_BYTES)}"
        else:
            return
    except UnicodeEncodeError:
        problem = "is not valid UTF-8; save the text as UTF-8"
    raise VoleryError("invalid", f"{source}: line {number} {problem}")


def pack_lines(pieces: Iterable[bytes], spool: IO[bytes]) -> tuple[Blob, int]:
    """Write the chunks to `spool`. Return a blob that reads from it, and the number of lines."""
    starts, chunks = [0], []
    for data in pieces:
        spool.write(data)
        chunks.append((digest_of(data), len(data)))
        starts.append(starts[-1] + data.count(0))
        if spool.tell() > limits.LINES_BYTES:
            cause = f"the lines are over the limit of {Size(limits.LINES_BYTES)}"
            raise VoleryError("too_large", cause)
    spool.flush()
    index = json.dumps([_FORMAT, starts]).encode()
    offsets = [0, *itertools.accumulate(size for _, size in chunks)]

    def read(number: int) -> bytes:
        if not number:
            return index
        return os.pread(spool.fileno(), chunks[number - 1][1], offsets[number - 1])

    return Blob([(digest_of(index), len(index)), *chunks], read), starts[-1]


class LineIndex:
    """Parses chunk 0 of a blob of lines, which says where each line is."""

    def __init__(self, chunk: bytes) -> None:
        try:
            self._starts = [int(start) for start in decode_versioned(chunk, _FORMAT)]
        except (ValueError, TypeError, OverflowError):
            raise damaged("it is not a list of lines") from None

    def find(self, line: int) -> tuple[int, int]:
        """Return the number of the chunk that holds a line, and the line's position in it."""
        number = bisect.bisect_right(self._starts, line)
        if not 0 < number < len(self._starts):
            raise damaged(f"it has no line {line}")
        return number, line - self._starts[number - 1]


def is_index(chunk: bytes, chunk_count: int) -> bool:
    """Return whether this could be chunk 0 of a blob of lines with so many chunks."""
    found = re.fullmatch(rb"\[%d, ?\[0((?:, ?[0-9]+)+)\]\]" % _FORMAT, chunk)
    return found is not None and found[1].count(b",") == chunk_count - 1


def split(chunk: bytes) -> list[str]:
    return chunk.decode(errors="replace").split("\0")[:-1]
