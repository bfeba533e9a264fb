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
from volery_services.backup.archive import FORMAT, ArchiveEntry, Tag, damaged
from volery_services.backup.records import RecordJoiner
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.cluster import State
from volery_services.store.output import OUTPUT
from volery_services.store.streams import BLOBS, CHUNKS, chunk_subject

_GZIP = b"\x1f\x8b"
_SNAPSHOT = b'{"format":'
_GZIP_PEEK_BYTES = 4096


@dataclass(frozen=True)
class Backup:
    """A backup that has been read to its end and found valid."""

    state: State
    file: IO[bytes] | None = None
    """The open backup file, or None if the backup holds only the scheduler's state."""
    start: int = 0
    largest_chunk: int = 0

    def entries(self) -> Iterator[ArchiveEntry]:
        if self.file:
            self.file.seek(self.start)
            yield from archive.read(self.file)


@contextlib.contextmanager
def checked(file: IO[bytes], scratch: Path | None = None) -> Iterator[Backup]:
    """Validate a backup and yield it. A pipe is copied into `scratch`, to be read again."""
    beginning = file.read(len(archive.FIRST_LINE))
    if beginning.startswith(_GZIP):
        yield Backup(_load_snapshot(beginning + file.read(_GZIP_PEEK_BYTES), file))
    elif beginning != archive.FIRST_LINE:
        raise _wrong_format_error(beginning)
    elif file.seekable():
        start = file.tell()
        state, largest_chunk = _check(archive.read(file))
        yield Backup(state, file, start, largest_chunk)
    else:
        with tempfile.TemporaryFile(dir=scratch) as copy:
            state, largest_chunk = _check(_copied(archive.read(file), archive.Writer(copy)))
            yield Backup(state, copy, len(archive.FIRST_LINE), largest_chunk)


def config_in(entry: ArchiveEntry) -> StreamConfig:
    config: StreamConfig = StreamConfig.from_response(json.loads(entry.data))
    return config


def _load_snapshot(beginning: bytes, rest: IO[bytes]) -> State:
    """Load a `--jobs-only` backup. Its first bytes are checked first, as a gzip may be huge."""
    try:
        text = zlib.decompressobj(wbits=31).decompress(beginning, len(archive.NAME))
    except zlib.error as error:
        raise VoleryError("damaged", f"not a whole snapshot: {error}") from None
    if text == archive.NAME:
        raise VoleryError("damaged", "it has been compressed; unpack it with gunzip first")
    if not (text.startswith(_SNAPSHOT) or _SNAPSHOT.startswith(text)):
        raise _wrong_format_error(text)
    return snapshot.load(beginning + rest.read())


def _wrong_format_error(beginning: bytes) -> VoleryError:
    """Return the error that says why a file with this beginning is not a readable backup."""
    version = beginning.removeprefix(archive.NAME).rstrip(b"\n")
    number = int(version) if beginning.startswith(archive.NAME) and version.isdigit() else 0
    if not beginning:
        cause = "it is empty, and so not a Volery backup"
    elif archive.FIRST_LINE.startswith(beginning):
        return damaged("it ends early")
    elif number > FORMAT:
        cause = f"it is in format {number}, from a newer Volery; this one reads up to {FORMAT}"
    elif beginning.startswith((archive.FIRST_LINE[:-1] + b"\r", codecs.BOM_UTF16_LE + b"v\0o\0l")):
        return damaged("it was converted as text, as by a terminal or PowerShell's `>`")
    else:
        cause = "it is not a Volery backup"
    return VoleryError("damaged", cause)


def _copied(entries: Iterator[ArchiveEntry], copy: archive.Writer) -> Iterator[ArchiveEntry]:
    for entry in entries:
        copy.write([entry])
        yield entry
    copy.finish()


def _check(entries: Iterator[ArchiveEntry]) -> tuple[State, int]:
    """Check that each entry can be restored. Return the state and the largest chunk's size."""
    state: list[bytes] = []
    streams: list[str] = []
    chunk_sizes: dict[str, int] = {}
    records = RecordJoiner()
    for entry in entries:
        state += [entry.data] if entry.tag is Tag.STATE else []
        try:
            _check_entry(entry, streams, chunk_sizes, records)
        except (VoleryError, ValueError, TypeError, AttributeError, struct.error) as error:
            if isinstance(error, VoleryError) and error.code == "damaged":
                raise
            raise damaged(f"an entry of type {entry.tag.name.lower()} is malformed") from None
    return snapshot.load(b"".join(state)), max(chunk_sizes.values(), default=0)


def _check_entry(
    entry: ArchiveEntry, streams: list[str], chunk_sizes: dict[str, int], records: RecordJoiner
) -> None:
    """Check an entry against the streams and chunks seen so far, and add it to them."""
    match entry.tag:
        case Tag.STREAM:
            streams.append(name := config_in(entry).name or "")
            if streams not in ([CHUNKS], [CHUNKS, BLOBS]) and not name.startswith(OUTPUT):
                raise damaged(f"it holds the unexpected stream {name!r:.80}")
        case Tag.OUTPUT:
            entry.message()
            if not streams or not streams[-1].startswith(OUTPUT):
                raise damaged("it holds output that belongs to no stream")
        case Tag.CHUNK | Tag.BLOB | Tag.CONTINUATION if streams != [CHUNKS, BLOBS]:
            raise damaged("it holds files that belong to no stream")
        case Tag.CHUNK:
            subject, data = entry.message()
            if subject.rpartition(".")[2] != digest_of(data):
                raise damaged("a chunk does not match its hash")
            chunk_sizes[subject] = len(data)
        case Tag.BLOB | Tag.CONTINUATION if record := records.add(entry):
            for digest, size, _ in record.chunks:
                if chunk_sizes.get(chunk_subject(record.owner, digest)) != size:
                    raise damaged(f"it lacks a chunk of {record.owner.name}")
