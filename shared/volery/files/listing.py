"""Encodes and validates the listing: the first line of a blob of files, which names them all."""

import contextlib
import functools
import json
import os
import re
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeInt, TypeAdapter

from volery import limits
from volery.errors import VoleryError

_FORMAT = 1
_ATTRIBUTES = re.compile(r"([0-7]{1,3}) (-?[0-9]{1,19})")

EntryKind = Literal["folder", "file", "program", "link"]


class Entry(NamedTuple):
    path: str
    kind: EntryKind
    size: int = 0
    target: str = ""
    mode: int | None = None
    """The permission bits. This and `mtime_ns` are None for a link, or if they are not kept."""
    mtime_ns: int | None = None

    @property
    def points_outside(self) -> bool:
        """Whether this is a symbolic link whose target lies outside the blob."""
        target = os.path.normpath(os.path.join(os.path.dirname(self.path), self.target))
        return self.kind == "link" and target.partition("/")[0] in ("", "..")


class _Row(NamedTuple):
    """The stored form of an entry. A name is its bytes read as UTF-8, whatever the locale."""

    path: str
    kind: EntryKind
    size: NonNegativeInt = 0
    detail: str = ""
    """A link's target. Otherwise empty or `MODE NANOSECONDS`, which release 0.1.0 ignores."""

    @classmethod
    def of(cls, entry: Entry) -> "_Row":
        detail = entry.target if entry.mode is None else f"{entry.mode:o} {entry.mtime_ns}"
        return cls(_stored_name(entry.path), entry.kind, entry.size, _stored_name(detail))

    def entry(self) -> Entry:
        plain = Entry(_local_name(self.path), self.kind, self.size)
        if self.kind == "link":
            return plain._replace(target=_local_name(self.detail))
        if found := _ATTRIBUTES.fullmatch(self.detail):
            return plain._replace(mode=int(found[1], 8), mtime_ns=int(found[2]))
        return plain


def encode_listing(entries: list[Entry]) -> bytes:
    """Return the listing line. It uses `json` because pydantic rejects names that are not UTF-8."""
    rows = list(map(_Row.of, entries))
    return json.dumps([_FORMAT, rows], separators=(",", ":")).encode() + b"\n"


def decode_listing(line: bytes) -> list[Entry]:
    """Parse an untrusted listing. Each entry must lie in a listed folder, never behind a link."""
    listed = decode_versioned(line, _FORMAT)
    if len(listed) > limits.BLOB_FILES:
        raise damaged(f"it lists over {limits.BLOB_FILES:,} files")
    try:
        entries = [_row_adapter().validate_python(row).entry() for row in listed]
    except ValueError:
        raise damaged("its list of files cannot be read") from None
    kinds: dict[str, str] = {}
    for entry in entries:
        folder, slash, name = entry.path.rpartition("/")
        if name in ("", ".", "..") or (slash and kinds.get(folder) != "folder"):
            raise damaged(f"{entry.path!r:.200} is not inside its folder")
        has_bad_target = entry.kind == "link" and not _is_valid_name(entry.target, 4095)
        if entry.path in kinds or has_bad_target or not _is_valid_name(name, 255):
            raise damaged(f"{entry.path!r:.200} is listed twice, or cannot be a file")
        kinds[entry.path] = entry.kind
    return entries


def decode_versioned(text: bytes, known: int) -> list[Any]:
    """Parse the JSON `[format, [items]]`, and return the items if the format is `known`."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case [int(version), *_] if version != known:
                raise damaged(f"it has format {version}, which needs a later release of Volery")
            case [int(), list(items)]:
                return items
    raise damaged("it does not begin with a list of what it holds")


def damaged(cause: str) -> VoleryError:
    return VoleryError("damaged", f"the stored copy is damaged: {cause}")


def _is_valid_name(name: str, max_bytes: int) -> bool:
    return "\0" not in name and 0 < len(os.fsencode(name)) <= max_bytes


def _stored_name(name: str) -> str:
    return os.fsencode(name).decode(errors="surrogateescape")


def _local_name(name: str) -> str:
    return os.fsdecode(name.encode(errors="surrogateescape"))


@functools.cache
def _row_adapter() -> TypeAdapter[_Row]:
    return TypeAdapter(_Row)
