"""Joins the entries in which a backup holds one blob's record."""

from volery_services.backup.archive import ArchiveEntry, Tag, damaged
from volery_services.store.records import BlobRecord


class RecordJoiner:
    def __init__(self) -> None:
        self._continuations: list[bytes] = []

    def add(self, entry: ArchiveEntry) -> BlobRecord | None:
        """Return the whole record if this entry completes one."""
        if entry.tag is Tag.CONTINUATION:
            self._continuations.append(entry.data)
        if entry.tag is not Tag.BLOB:
            return None
        record = BlobRecord.decode(entry.data)
        if len(record.continued) != len(self._continuations):
            raise damaged(f"it lacks a part of the record of {record.owner.name}")
        while self._continuations:
            record.extend(self._continuations.pop(0))
        return record
