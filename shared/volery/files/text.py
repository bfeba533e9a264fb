"""Reads text files as people save them: with or without a BOM, and with any line ending."""

import itertools
import os
from collections.abc import Iterator

from volery import limits
from volery.errors import VoleryError


def blocks_of(path: os.PathLike[str]) -> Iterator[list[str]]:
    """Yield the file's lines in blocks. `lines.encoded` names a line that is not UTF-8."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as text:
            # A line that is cut short here is over the limit, and is refused for that.
            while block := text.read(limits.CHUNK_BYTES) + text.readline(limits.LINE_BYTES + 1):
                yield block.removesuffix("\n").split("\n")
    except OSError as error:
        raise VoleryError("invalid", f"{path}: {error.strerror}") from None


def lines_of(path: os.PathLike[str]) -> Iterator[str]:
    return itertools.chain.from_iterable(blocks_of(path))
