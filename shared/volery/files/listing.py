"""The first line of a parcel of files, which says what follows and is trusted by nobody. Pure."""

import functools
import json
from typing import Literal, NamedTuple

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
    try:
        version, listed = json.loads(line)
        entries = [_entries().validate_python(entry) for entry in listed[: limits.PARCEL_FILES + 1]]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged("its list of files cannot be read") from None
    if version != _FORMAT:
        raise damaged(f"it has format {version!r:.20}, which needs a later release of Volery")
    if len(entries) > limits.PARCEL_FILES:
        raise damaged(f"it lists over {limits.PARCEL_FILES:,} files")
    kinds: dict[str, str] = {}
    for entry in entries:
        folder, slash, name = entry.path.rpartition("/")
        if name in ("", ".", "..") or (slash and kinds.get(folder) != "folder"):
            raise damaged(f"{entry.path!r:.200} is not inside its folder")
        if entry.path in kinds or "\0" in entry.path + entry.target:
            raise damaged(f"{entry.path!r:.200} is listed twice, or is no file's name")
        kinds[entry.path] = entry.kind
    return entries


def damaged(cause: str) -> VoleryError:
    return VoleryError("damaged", f"the stored copy is damaged: {cause}")


@functools.cache
def _entries() -> TypeAdapter[Entry]:
    return TypeAdapter(Entry)
