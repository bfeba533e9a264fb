"""The first line of a blob of files, which says what follows and is trusted by nobody. Pure."""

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
    """The permission bits. A link has neither these nor a time."""
    mtime_ns: int | None = None

    @property
    def leads_out(self) -> bool:
        """Whether it is a link to something outside its blob."""
        target = os.path.normpath(os.path.join(os.path.dirname(self.path), self.target))
        return self.kind == "link" and target.partition("/")[0] in ("", "..")

    def without_attributes(self) -> "Entry":
        return self._replace(mode=None, mtime_ns=None)


class _Row(NamedTuple):
    """An entry as it is listed. Names are their bytes read as UTF-8, whatever the locale."""

    path: str
    kind: EntryKind
    size: NonNegativeInt = 0
    detail: str = ""
    """A link's target, or else `MODE NANOSECONDS` or nothing, which release 0.1.0 skips."""

    @classmethod
    def of(cls, entry: Entry) -> "_Row":
        detail = entry.target if entry.mode is None else f"{entry.mode:o} {entry.mtime_ns}"
        return cls(_as_listed(entry.path), entry.kind, entry.size, _as_listed(detail))

    def entry(self) -> Entry:
        plain = Entry(_as_local(self.path), self.kind, self.size)
        if self.kind == "link":
            return plain._replace(target=_as_local(self.detail))
        if found := _ATTRIBUTES.fullmatch(self.detail):
            return plain._replace(mode=int(found[1], 8), mtime_ns=int(found[2]))
        return plain


def encode_listing(entries: list[Entry]) -> bytes:
    """In ASCII, by the standard library, which alone keeps names that are not valid UTF-8."""
    rows = list(map(_Row.of, entries))
    return json.dumps([_FORMAT, rows], separators=(",", ":")).encode() + b"\n"


def decode_listing(line: bytes) -> list[Entry]:
    """Each entry lies directly in a folder listed before it, so none is reached through a link."""
    listed = versioned(line, _FORMAT)
    if len(listed) > limits.BLOB_FILES:
        raise damaged(f"it lists over {limits.BLOB_FILES:,} files")
    try:
        entries = [_rows().validate_python(row).entry() for row in listed]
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
    return "\0" not in name and 0 < len(os.fsencode(name)) <= most_bytes


def _as_listed(name: str) -> str:
    return os.fsencode(name).decode(errors="surrogateescape")


def _as_local(name: str) -> str:
    return os.fsdecode(name.encode(errors="surrogateescape"))


@functools.cache
def _rows() -> TypeAdapter[_Row]:
    return TypeAdapter(_Row)
