"""Encodes the list of a blob that has too many chunks to name in one message.

The list travels as further chunks, which are numbered before the blob's own. Each of its lines is a
chunk's digest and size, with a space between them, and no line spans two chunks.
"""

import re

from volery import limits
from volery.files.blobs import Blob, digest_of
from volery.files.listing import damaged

LINE_BYTES = 73
"""The length of the longest line."""

_LINES_PER_CHUNK = limits.CHUNK_BYTES // LINE_BYTES
_LINE = re.compile(r"([0-9a-f]{64}) ([1-9][0-9]{0,6})")


def with_list(blob: Blob) -> tuple[Blob, int]:
    """Return the blob with the chunks of its list in front, and how many those are."""
    starts = range(0, len(blob.chunks), _LINES_PER_CHUNK)

    def read(number: int) -> bytes:
        if number >= len(starts):
            return blob.read(number - len(starts))
        listed = blob.chunks[starts[number] : starts[number] + _LINES_PER_CHUNK]
        return "".join(f"{digest} {size}\n" for digest, size in listed).encode()

    own = [(digest_of(data), len(data)) for data in map(read, range(len(starts)))]
    return Blob(own + blob.chunks, read), len(own)


def parse(chunk: bytes) -> list[tuple[str, int]]:
    """Return the digests and sizes that one chunk of a list names."""
    *lines, rest = chunk.decode(errors="replace").split("\n")
    listed = [(found[1], int(found[2])) for found in map(_LINE.fullmatch, lines) if found]
    if rest or len(listed) < len(lines) or any(size > limits.OBJECT_BYTES for _, size in listed):
        raise damaged("its list of chunks has a line that is not a digest and a size")
    return listed
