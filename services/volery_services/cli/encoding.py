"""Makes the command work in any locale.

File names and jobs must mean the same on every machine, so the command always reads them as UTF-8.
Only what it prints follows the locale.
"""

import io
import locale
import os
import sys


def use_utf8() -> None:
    """Start again in Python's UTF-8 mode if the locale has another encoding."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # The C locale says ASCII, but those who end up in it nearly always have a UTF-8 terminal.
    legacy = None if (name := locale.getencoding()) in ("UTF-8", "ANSI_X3.4-1968") else name
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=legacy, errors="backslashreplace")
    if legacy:
        sys.argv = [_as_typed(word, legacy) for word in sys.argv]


def _as_typed(word: str, encoding: str) -> str:
    """Text that is not UTF-8 was typed in the locale's encoding, unless it names a file."""
    try:
        word.encode()
    except UnicodeEncodeError:
        if not os.path.lexists(word):
            return os.fsencode(word).decode(encoding, "surrogateescape")
    return word
