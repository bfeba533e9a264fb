"""Reads what a blob's record refers to, from the chunk stream or from the object store."""

from functools import partial

from volery.files.blobs import digest_of, off_loop
from volery.runtime.streams import Stream
from volery_services.backup.streams import with_retries
from volery_services.store.bucket import Bucket, required
from volery_services.store.catalogue import FIRST_OBJECT
from volery_services.store.records import BlobRecord
from volery_services.store.streams import CONTINUATION_SUBJECT


class ChunkReader:
    def __init__(self, stream: Stream, bucket: Bucket | None) -> None:
        self.stream = stream
        self._bucket = bucket

    async def whole(self, stored: bytes) -> BlobRecord | None:
        """Return a stored record with all its references, or None if some are gone."""
        record = BlobRecord.decode(stored)
        for sequence in record.continued:
            part = await with_retries(partial(self.stream.get_quickly, sequence))
            if not part or part.subject != CONTINUATION_SUBJECT:
                return None
            record.extend(part.data)
        return record

    async def find(self, subject: str, place: int) -> tuple[int, bytes] | None:
        """Return a chunk's place and bytes, or None if no sound copy is left.

        `place` is 0 if unknown. A chunk that was sent to the stream again has a new one.
        """
        if place >= FIRST_OBJECT:
            await (bucket := required(self._bucket)).open()  # A wrong setting is reported at once.
            data = await with_retries(partial(bucket.read, place))
        else:
            stored = await with_retries(partial(self.stream.get_quickly, place)) if place else None
            if not stored or stored.subject != subject:
                stored = await with_retries(partial(self.stream.last, subject))
            place, data = (stored.sequence, stored.data) if stored else (0, None)
        return (place, data) if data and subject.endswith(await off_loop(digest_of, data)) else None
