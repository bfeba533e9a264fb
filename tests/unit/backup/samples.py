"""The entries of a small, valid backup."""

import io
import json

from tests.support.bench import Bench
from volery.files.blobs import digest_of
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery_services.backup import archive
from volery_services.backup.archive import ArchiveEntry, Tag
from volery_services.scheduler.state import snapshot
from volery_services.store.records import BlobRecord
from volery_services.store.streams import BLOBS, CHUNKS, chunk_subject

OWNER, DATA = BlobOwner("ann", BlobKind.SENT, "name"), b"a chunk"
SNAPSHOT = snapshot.dump(Bench("a").state)


def stream(name):
    return ArchiveEntry(Tag.STREAM, json.dumps({"name": name}).encode())


CHUNK = ArchiveEntry.of_message(Tag.CHUNK, chunk_subject(OWNER, digest_of(DATA)), DATA)
BLOB = ArchiveEntry(Tag.BLOB, BlobRecord(OWNER, 1, [(digest_of(DATA), len(DATA), 7)]).encode())
OUTPUT = ArchiveEntry.of_message(Tag.OUTPUT, "volery.output.t.0", b"one\ntwo")
FILES, STATE = [stream(CHUNKS), stream(BLOBS)], ArchiveEntry(Tag.STATE, SNAPSHOT)
ENTRIES = [*FILES, CHUNK, BLOB, stream("VOLERY_OUTPUT_ann"), OUTPUT, STATE]


def packed(entries):
    writer = archive.Writer(file := io.BytesIO())
    writer.write(entries)
    writer.finish()
    return file.getvalue()
