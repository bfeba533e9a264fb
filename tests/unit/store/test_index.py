"""The stored forms of a blob's record and of the index of records."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from volery import VoleryError
from volery.messages.files import BlobKind
from volery.messages.store_queries import BlobOwner
from volery_services.store.catalogue import FIRST_OBJECT, Catalogue, RetentionSettings
from volery_services.store.index import Finder, Page, key_of_name, key_of_scope
from volery_services.store.records import BlobRecord

OWNER = BlobOwner("ann", BlobKind.RESULTS, "name", 1, "token")


@given(st.dictionaries(st.integers(1, 2**40) | st.integers(1, 3000), st.integers(0, 3), min_size=1))
@settings(deadline=None)
def test_the_index_finds_each_record_and_never_understates_usage(tasks):
    catalogue = Catalogue(RetentionSettings(1 << 40, 1 << 40, 1))
    for sequence, task in tasks.items():
        owner = OWNER._replace(name=f"{sequence}.0", task=task)
        catalogue.attach(blob := catalogue.begin(owner, 1, 0), [catalogue.add_chunk(owner, "d", 9)])
        catalogue.commit(blob, sequence, 0)

    pages = [Page.decode(Page.of(*page).encode()) for page in sorted(catalogue.pages.items())]

    finder = Finder(pages)
    for blob in catalogue.blobs:
        siblings = {sequence for sequence, task in tasks.items() if task == blob.owner.task}
        assert blob.sequence in finder.sequences_for(key_of_name(OWNER.kind, blob.owner.name))
        assert set(finder.sequences_for(key_of_scope(blob.owner))) >= siblings
    assert finder.sequences_for(key_of_name(OWNER.kind, "another")) == []
    assert sum(page.head.used["ann"] for page in pages) >= catalogue.used["ann"]


@pytest.mark.parametrize("count", [1, 11_000, 11_001, 50_000])
def test_a_record_of_any_length_is_stored_in_messages_that_fit_the_bus(count):
    chunks = [(f"{n:064x}", n + 1, FIRST_OBJECT + n) for n in range(count)]
    record = BlobRecord(OWNER, 5, chunks, list_chunks=1)

    read = BlobRecord.decode(record.encode())
    for part in record.continuations():
        read.extend(part)

    assert read == record
    assert max(map(len, [record.encode(), *record.continuations()])) < 500_000


def test_a_record_keeps_the_first_format_where_that_can_hold_it():
    plain, in_bucket = (BlobRecord(OWNER, 5, [("0" * 64, 1, at)]) for at in (7, FIRST_OBJECT))

    assert plain.encode().startswith(b'{"format":1,')
    assert in_bucket.encode().startswith(b'{"format":2,')
    with pytest.raises(VoleryError, match="from a later release"):
        BlobRecord.decode(plain.encode().replace(b":1,", b":3,", 1))
