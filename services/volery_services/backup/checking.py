"""Recognises a backup, and checks all of it before a restore touches the cluster."""

import codecs
import contextlib
import json
import struct
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nats.js.api import StreamConfig

from volery.errors import VoleryError
from volery.files.blobs import digest_of
from volery_services.backup import archive
from volery_services.backup.archive import Entry, Tag, damaged
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.cluster import State
from volery_services.store.streams import BLOBS, CHUNKS, Record, chunk_subject

OUTPUT = "VOLERY_OUTPUT"
"""The name of each stream of output begins with this."""

_GZIP = b"\x1f\x8b"
_SNAPSHOT = b'{"format":'
_ENOUGH_TO_UNPACK = 4096


@dataclass(frozen=True)
class Backup:
    """A backup that has been read to its end and found whole."""

    state: State
    file: IO[bytes] | None = None
    """None if it holds only the state."""
    start: int = 0

    def entries(self) -> Iterator[Entry]:
        if self.file:
            self.file.seek(self.start)
            yield from archive.read(self.file)


@contextlib.contextmanager
def checked(file: IO[bytes], scratch: Path | None = None) -> Iterator[Backup]:
    """Check a backup. One that comes through a pipe is kept in `scratch` for the second reading."""
    beginning = file.read(len(archive.FIRST_LINE))
    if beginning.startswith(_GZIP):
        yield Backup(_bare_snapshot(beginning + file.read(_ENOUGH_TO_UNPACK), file))
    elif beginning != archive.FIRST_LINE:
        raise _refusal(beginning)
    elif file.seekable():
        start = file.tell()
        yield Backup(_check(archive.read(file)), file, start)
    else:
        with tempfile.TemporaryFile(dir=scratch) as copy:
            state = _check(_copied(archive.read(file), archive.Writer(copy)))
            yield Backup(state, copy, len(archive.FIRST_LINE))


def config_in(entry: Entry) -> StreamConfig:
    config: StreamConfig = StreamConfig.from_response(json.loads(entry.data))
    return config


def _bare_snapshot(beginning: bytes, rest: IO[bytes]) -> State:
    """Look at the first bytes first, since any other gzip file could be of any size."""
    try:
        text = zlib.decompressobj(wbits=31).decompress(beginning, len(archive.NAME))
    except zlib.error as error:
        raise VoleryError("damaged", f"not a whole snapshot: {error}") from None
    if text == archive.NAME:
        raise VoleryError("damaged", "it has been compressed; unpack it with gunzip first")
    if not (text.startswith(_SNAPSHOT) or _SNAPSHOT.startswith(text)):
        raise _refusal(text)
    return snapshot.load(beginning + rest.read())


def _refusal(beginning: bytes) -> VoleryError:
    version = beginning.removeprefix(archive.NAME).rstrip(b"\n")
    if not beginning:
        cause = "it is empty, and so not a Volery backup"
    elif archive.FIRST_LINE.startswith(beginning):
        return damaged("it ends early")
    elif beginning.startswith(archive.NAME) and version.isdigit() and int(version) > archive.FORMAT:
        cause = f"it is in format {int(version)}, from a newer Volery; this one reads "
        cause += f"up to {archive.FORMAT}"
    elif beginning.startswith((archive.FIRST_LINE[:-1] + b"\r", codecs.BOM_UTF16_LE + b"v\0o\0l")):
        return damaged("it was converted as text, as by a terminal or PowerShell's `>`")
    else:
        cause = "it is not a Volery backup"
    return VoleryError("damaged", cause)


def _copied(entries: Iterator[Entry], copy: archive.Writer) -> Iterator[Entry]:
    for entry in entries:
        copy.write([entry])
        yield entry
    copy.finish()


def _check(entries: Iterator[Entry]) -> State:
    """Check that each entry can be restored where it stands, and return the state."""
    contents = _Contents()
    for entry in entries:
        try:
            contents.add(entry)
        except (VoleryError, ValueError, TypeError, AttributeError, struct.error) as error:
            if isinstance(error, VoleryError) and error.code == "damaged":
                raise
            raise damaged(f"an entry of type {entry.tag.name.lower()} makes no sense") from None
    return snapshot.load(b"".join(contents.state))


class _Contents:
    def __init__(self) -> None:
        self.state: list[bytes] = []
        self._streams: list[str] = []
        self._chunks: dict[str, int] = {}

    def add(self, entry: Entry) -> None:
        match entry.tag:
            case Tag.STATE:
                self.state.append(entry.data)
            case Tag.STREAM:
                name = config_in(entry).name or ""
                self._streams.append(name)
                if self._streams not in ([CHUNKS], [CHUNKS, BLOBS]) and not name.startswith(OUTPUT):
                    raise damaged(f"it holds the unexpected stream {name!r:.80}")
            case Tag.OUTPUT:
                entry.message()
                if not self._streams or not self._streams[-1].startswith(OUTPUT):
                    raise damaged("it holds output that belongs to no stream")
            case Tag.CHUNK | Tag.BLOB if self._streams != [CHUNKS, BLOBS]:
                raise damaged("it holds files that belong to no stream")
            case Tag.CHUNK:
                subject, data = entry.message()
                if subject.rpartition(".")[2] != digest_of(data):
                    raise damaged("a chunk does not match its hash")
                self._chunks[subject] = len(data)
            case Tag.BLOB:
                record = Record.decode(entry.data)
                for digest, size, _ in record.chunks:
                    if self._chunks.get(chunk_subject(record.claim, digest)) != size:
                        raise damaged(f"it lacks a chunk of {record.claim.name}")
