"""The fields that a job inherits from the process that submits it."""

import os
import re
import sys
from pathlib import Path

LOCALE_VARIABLE = re.compile(r"LANG|LANGUAGE|LC_[A-Z]{3,14}|TZ")

FIELDS = ("submit_dir", "submit_path", "umask", "locale")
"""They describe the submitter, not the job, so they are ignored when two submits are compared."""


def surroundings(folder: Path) -> dict[str, object]:
    """Return the values of `FIELDS` for a job that this process submits from `folder`."""
    values = str(folder), os.environ.get("PATH"), _umask(), _locale()
    return dict(zip(FIELDS, values, strict=True))


def _umask() -> int:
    """Read the umask from /proc, since `os.umask` would briefly change it for all threads."""
    return int(Path("/proc/self/status").read_bytes().partition(b"Umask:")[2].split()[0], 8)


def _locale() -> dict[str, str]:
    names = filter(LOCALE_VARIABLE.fullmatch, os.environ)
    variables = {"LANG": "C"} | {name: text for name in names if (text := os.environ[name])}
    if sys.flags.utf8_mode and variables.get("LC_CTYPE") == "C.UTF-8":
        del variables["LC_CTYPE"]  # Python sets this for itself when it starts in the C locale.
    return variables
