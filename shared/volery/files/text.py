"""Reads text files as people save them: with or without a BOM, and with any line ending."""

import codecs
import io
import itertools
import os
from collections.abc import Iterator

from volery import limits
from volery.errors import VoleryError


def blocks_of(path: os.PathLike[str]) -> Iterator[list[str]]:
    """Its lines, many at a time. Bytes that are not UTF-8 come as they do in a file's name."""
    try:
        with open(path, "rb") as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")
            # A line that is cut short here is over the limit, and is refused for that.
            while block := text.read(limits.CHUNK_BYTES) + text.readline(limits.LINE_BYTES + 1):
                yield block.removesuffix("\n").split("\n")
    except UnicodeError:
        raise VoleryError("invalid", f"{path} begins like UTF-16, but is not") from None
    except OSError as error:
        raise VoleryError("invalid", f"{path}: {error.strerror}") from None


def lines_of(path: os.PathLike[str]) -> Iterator[str]:
    return itertools.chain.from_iterable(blocks_of(path))
