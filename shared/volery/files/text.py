"""Reads text files as people save them: with or without a BOM, and with any line ending."""

import codecs
import io
import os
from collections.abc import Iterator

from volery.errors import VoleryError


def lines_of(path: os.PathLike[str], longest: int) -> Iterator[str]:
    """A line that is over `longest` comes in pieces, of which the first is too long."""
    try:
        with open(path, "rb") as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig")
            while line := text.readline(longest + 1):
                yield line.removesuffix("\n")
    except UnicodeError:
        raise VoleryError("invalid", f"{path} is not text in UTF-8") from None
    except OSError as error:
        raise VoleryError("invalid", f"{path}: {error.strerror}") from None
