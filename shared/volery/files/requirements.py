"""Reads a requirements file as one text, which means the same on a node."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.lines import encoded
from volery.files.text import lines_of
from volery.units import Size

_REFERENCE = re.compile(
    r"\s*(?:(?P<includes>-r|--requirement)|-c|--constraint)[\s=]*(?P<path>[^\s:]+)(\s+#.*)?"
)


def read_requirements(path: Path, base: Path) -> str:
    """`base` is the folder that the job's sent files count from."""
    if path.suffix in (".toml", ".yml", ".yaml"):
        raise VoleryError("invalid", f"{path}: expected a requirements file, as pip reads with -r")
    text, size = [], 0
    for line in _flattened(path, base, limits.REQUIREMENTS_DEPTH):
        text.append(line)
        if (size := size + len(line.encode()) + 1) > limits.REQUIREMENTS_BYTES:
            cause = f"{path} is over the limit of {Size(limits.REQUIREMENTS_BYTES)}"
            raise VoleryError("too_large", cause)
    return "\n".join(text).strip() + "\n"


def _flattened(path: Path, base: Path, depth: int) -> Iterator[str]:
    """As for pip, the files that one names lie beside it."""
    if not depth:
        raise VoleryError("invalid", f"{path} includes itself")
    for number, line in enumerate(lines_of(path), start=1):
        encoded(line, path, number)
        if not (named := _REFERENCE.fullmatch(line := line.rstrip())):
            yield line
        elif named["includes"]:
            yield from _flattened(path.parent / named["path"], base, depth - 1)
        elif os.path.isabs(named["path"]):
            yield line
        else:
            yield f"-c {os.path.relpath(path.parent / named['path'], base)}"
