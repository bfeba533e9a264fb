"""A backup is checked in full, and what is not a backup is refused from its first bytes."""

import gzip
import io
import os

import pytest

from tests.unit.backup.samples import (
    BLOB,
    CHUNK,
    ENTRIES,
    FILES,
    OUTPUT,
    SNAPSHOT,
    STATE,
    packed,
    stream,
)
from volery import VoleryError
from volery_services.backup.archive import ArchiveEntry, Tag
from volery_services.backup.checking import checked
from volery_services.store.streams import BLOBS


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def complaint(file):
    with pytest.raises(VoleryError) as refusal, checked(file):
        pass
    assert refusal.value.code == "damaged"
    return refusal.value.message


@pytest.mark.parametrize("source", [io.BytesIO, Pipe])
def test_a_whole_backup_can_be_read_again_and_again(source):
    with checked(source(packed(ENTRIES))) as backup:
        assert list(backup.state.nodes) == ["a"]
        assert list(backup.entries()) == list(backup.entries()) == ENTRIES


@pytest.mark.parametrize("source", [io.BytesIO, Pipe])
def test_every_cut_and_every_changed_or_missing_byte_is_refused(source):
    whole = packed(ENTRIES)
    for at in range(len(whole)):
        assert complaint(source(whole[:at]))
        assert complaint(source(whole[:at] + whole[at + 1 :]))
        assert complaint(source(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]))
    assert "other data follows" in complaint(source(whole + whole))


def test_a_backup_of_jobs_only_is_refused_wherever_it_is_cut():
    for at in range(2, len(SNAPSHOT)):
        assert "not a whole snapshot" in complaint(io.BytesIO(SNAPSHOT[:at]))


def test_a_whole_entry_that_is_taken_out_is_missed():
    before, after = (len(packed(ENTRIES[:count])) - 9 for count in (5, 6))
    whole = packed(ENTRIES)

    assert "checksum" in complaint(io.BytesIO(whole[:before] + whole[after:]))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([*FILES, BLOB, STATE], "lacks a chunk"),
        ([*FILES, ArchiveEntry(Tag.CHUNK, CHUNK.data + b"!"), STATE], "does not match its hash"),
        ([*FILES, ArchiveEntry(Tag.BLOB, b"{}"), STATE], "is malformed"),
        ([CHUNK, STATE], "no stream"),
        ([*FILES, OUTPUT, STATE], "no stream"),
        ([stream(BLOBS), STATE], "unexpected stream"),
        ([stream("VOLERY_LOG"), STATE], "unexpected stream"),
        ([ArchiveEntry(Tag.STREAM, b"[1"), STATE], "is malformed"),
        (FILES, "not a whole snapshot"),
    ],
)
def test_valid_checksums_do_not_excuse_contents_that_cannot_be_restored(entries, cause):
    assert cause in complaint(io.BytesIO(packed(entries)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (bytes(1_000_000), "not a Volery backup"),
        (gzip.compress(os.urandom(1_000_000)), "not a Volery backup"),
        (gzip.compress(packed(ENTRIES)), "gunzip"),
        (b"volery backup 3\n" + bytes(1_000_000), "from a newer Volery"),
        (packed(ENTRIES).replace(b"\n", b"\r\n"), "converted as text"),
        (packed(ENTRIES).decode("latin-1").encode("utf-16"), "converted as text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named_from_its_beginning(data, cause):
    assert cause in complaint(file := io.BytesIO(data))
    assert file.tell() < 10_000
