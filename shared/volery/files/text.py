"""Reads text files as people save them: with or without a BOM, and with any line ending."""

import codecs
import io
import os
from collections.abc import Iterator

from volery.errors import VoleryError


def lines_of(path: os.PathLike[str], longest: int) -> Iterator[str]:
    """A line over `longest` comes in pieces. Bytes that are not UTF-8 come as in file names."""
    try:
        with open(path, "rb") as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")
            while line := text.readline(longest + 1):
                yield line.removesuffix("\n")
    except UnicodeError:
        raise VoleryError("invalid", f"{path} begins like UTF-16, but is not") from None
    except OSError as error:
        raise VoleryError("invalid", f"{path}: {error.strerror}") from None
