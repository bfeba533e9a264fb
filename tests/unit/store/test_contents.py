"""The store's checks of uploads, and its reading of single result files."""

import io
import random
import tempfile
import tracemalloc

import pytest

from tests.support.rights import refused
from volery import limits
from volery.files import lines
from volery.files.listing import Entry, encode_listing
from volery.messages.files import ReadResult
from volery_services.store.contents import BlobReader, check_upload, read_page

ATTEMPT = "a" * 16


def reader_of(chunks):
    async def read_chunk(number):
        return chunks[number]

    return BlobReader([len(chunk) for chunk in chunks], read_chunk)


def cut_up(data, seed=0):
    chance, file = random.Random(seed), io.BytesIO(data)
    return reader_of(list(iter(lambda: file.read(chance.randint(1, 40)), b"")))


def blob_of(files):
    entries = [Entry("dir", "folder"), Entry("link", "link", target="a")]
    entries += [Entry(path, "file", len(data)) for path, data in files.items()]
    return encode_listing(entries) + b"".join(files.values())


async def pages(blob, path):
    listing, found, cursor = await blob.listing(), [], None
    while cursor or not found:
        request = ReadResult(id=1, path=path, cursor=cursor)
        found.append(await read_page(blob, listing, request, ATTEMPT))
        cursor = found[-1].cursor
    return found


@pytest.mark.parametrize("seed", range(20))
async def test_each_file_is_read_whole_however_chunks_and_pages_fall(seed, monkeypatch):
    monkeypatch.setattr(limits, "READ_BYTES", 25)
    chance = random.Random(seed)
    files = {f"dir/{n}": chance.randbytes(chance.choice([0, 1, 25, 50, 99])) for n in range(6)}
    await check_upload(blob := cut_up(blob_of(files), seed))

    for path, data in files.items():
        assert b"".join(page.data for page in await pages(blob, f"./{path}")) == data


async def test_a_reader_holds_no_chunk_while_it_waits_for_the_next():
    held = []

    async def read_chunk(_):
        held.append(tracemalloc.get_traced_memory()[0])
        return bytes(limits.OBJECT_BYTES)

    blob = BlobReader([limits.OBJECT_BYTES] * 2, read_chunk)
    tracemalloc.start()
    try:
        assert await blob.read(limits.OBJECT_BYTES - 1, limits.OBJECT_BYTES + 1) == bytes(2)
    finally:
        tracemalloc.stop()

    assert held[1] < limits.CHUNK_BYTES


async def test_a_folder_is_listed_in_pages():
    files = {f"dir/{number:0200}": b"x" for number in range(1000)} | {"dirt": b"x"}

    found = await pages(reader_of([blob_of(files)]), "dir/")

    assert len(found) > 1
    assert [file.path for page in found for file in page.files] == list(files)[:-1]


async def test_what_cannot_be_read_is_explained():
    blob = cut_up(blob_of({"a": b"text"}))

    with refused("not_found", "have no 'b', but link, a"):
        await pages(blob, "b")
    with refused("invalid", "a link to 'a'"):
        await pages(blob, "link")
    with refused("conflict", "has run again"):
        await read_page(
            blob, await blob.listing(), ReadResult(id=1, cursor=f"{'b' * 16}-1"), ATTEMPT
        )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"a,b\n1,2\n", "does not begin with a list"),
        (b"no line end", "does not begin with a line"),
        (b'[1,[["a","file",5]]]\nabc', "files of 5 bytes, and 3 follow"),
        (b'[1,[["a","file",5]]]\n', "files of 5 bytes, and 0 follow"),
        (b'[1,[["a","file",1]]]\nabc', "files of 1 bytes, and 3 follow"),
        (b'[1,[["d/a","file",1]]]\na', "not inside its folder"),
        (b"[1, [0, 5]]", "does not begin with a line"),
    ],
)
async def test_a_malformed_upload_is_refused(data, words):
    with refused("invalid", words):
        await check_upload(reader_of([data]))


async def test_lines_and_a_list_of_modes_are_uploads_too():
    with tempfile.TemporaryFile() as spool:
        blob, _ = lines.pack_lines(lines.chunks_of(["one", "two"]), spool)
        chunks = [blob.read(number) for number in range(len(blob.chunks))]
    modes = encode_listing([Entry("a", "file", 5, mode=0o644, mtime_ns=1)])

    assert [await check_upload(reader_of(it)) for it in (chunks, [modes])] == [None, None]
