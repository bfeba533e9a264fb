"""The first line of a parcel of files, which says what follows and is trusted by nobody. Pure."""

import contextlib
import functools
import json
import os
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeInt, TypeAdapter

from volery import limits
from volery.errors import VoleryError

_FORMAT = 1


class Entry(NamedTuple):
    path: str
    kind: Literal["folder", "file", "program", "link"]
    size: NonNegativeInt = 0
    target: str = ""


def encode_listing(entries: list[Entry]) -> bytes:
    """In ASCII, by the standard library, which alone keeps names that are not valid UTF-8."""
    return json.dumps([_FORMAT, entries], separators=(",", ":")).encode() + b"\n"


def decode_listing(line: bytes) -> list[Entry]:
    """Each entry lies directly in a folder listed before it, so none is reached through a link."""
    listed = versioned(line, _FORMAT)
    if len(listed) > limits.PARCEL_FILES:
        raise damaged(f"it lists over {limits.PARCEL_FILES:,} files")
    try:
        entries = list(map(_entries().validate_python, listed))
    except ValueError:
        raise damaged("its list of files cannot be read") from None
    kinds: dict[str, str] = {}
    for entry in entries:
        folder, slash, name = entry.path.rpartition("/")
        if name in ("", ".", "..") or (slash and kinds.get(folder) != "folder"):
            raise damaged(f"{entry.path!r:.200} is not inside its folder")
        is_possible = _fits(name, 255) and (entry.kind != "link" or _fits(entry.target, 4095))
        if entry.path in kinds or not is_possible:
            raise damaged(f"{entry.path!r:.200} is listed twice, or cannot be a file")
        kinds[entry.path] = entry.kind
    return entries


def versioned(text: bytes, known: int) -> list[Any]:
    """The list in `[format, [...]]`."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case [int(version), *_] if version != known:
                raise damaged(f"it has format {version}, which needs a later release of Volery")
            case [int(), list(items)]:
                return items
    raise damaged("it does not begin with a list of what it holds")


def damaged(cause: str) -> VoleryError:
    return VoleryError("damaged", f"the stored copy is damaged: {cause}")


def _fits(name: str, most_bytes: int) -> bool:
    try:
        return "\0" not in name and 0 < len(os.fsencode(name)) <= most_bytes
    except UnicodeEncodeError:
        return False


@functools.cache
def _entries() -> TypeAdapter[Entry]:
    return TypeAdapter(Entry)
