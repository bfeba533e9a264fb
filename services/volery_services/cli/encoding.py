"""Makes the command work in any locale.

File names and jobs must mean the same on every machine, so the command always reads them as UTF-8.
Only what it prints follows the locale.
"""

import io
import locale
import os
import sys


def use_utf8() -> None:
    """Re-execute in Python's UTF-8 mode if needed, and print in the locale's encoding."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # The C locale says ASCII, but those who end up in it nearly always have a UTF-8 terminal.
    legacy = None if (name := locale.getencoding()) in ("UTF-8", "ANSI_X3.4-1968") else name
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=legacy, errors="backslashreplace")
    if legacy:
        sys.argv = [_decode_argument(word, legacy) for word in sys.argv]


def _decode_argument(word: str, encoding: str) -> str:
    """Decode an argument that is not UTF-8 in the locale's encoding, unless it names a file."""
    try:
        word.encode()
    except UnicodeEncodeError:
        if not os.path.lexists(word):
            return os.fsencode(word).decode(encoding, "surrogateescape")
    return word
