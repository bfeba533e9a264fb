"""Tests packing files into blobs and unpacking them, with no bus."""

import asyncio
import json
import os
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.files import lay_out, tree
from volery import VoleryError, limits
from volery.files import chunk_lists
from volery.files.blobs import Blob
from volery.files.packing import everything_in, pack
from volery.files.selection import select_files
from volery.files.unpacking import unpack, unpack_whole
from volery_services.agent.files import trees

names = st.binary(min_size=1, max_size=8).filter(
    lambda name: b"/" not in name and b"\0" not in name and name not in (b".", b"..")
)
sizes = st.sampled_from([0, 1, 900, limits.CHUNK_BYTES - 1, limits.CHUNK_BYTES + 1])
folders = st.recursive(
    st.dictionaries(names, sizes | names, max_size=3),
    lambda inner: st.dictionaries(names, sizes | inner, max_size=3),
    max_leaves=4,
)


def create_tree(folder, plan):
    """Create `plan`: a number is a file's size, bytes a link's target, a dict a folder."""
    folder.mkdir()
    for name, content in plan.items():
        path = folder / os.fsdecode(name)
        if isinstance(content, dict):
            create_tree(path, content)
        elif isinstance(content, bytes):
            path.symlink_to(os.fsdecode(content))
        else:
            path.write_bytes(random.Random(name).randbytes(content))


async def chunks_of(blob):
    for number in range(len(blob.chunks)):
        yield blob.read(number)


def paths(given, base):
    return sorted({f.entry.path for f in select_files(given, base) if f.entry.kind != "folder"})


@settings(max_examples=40)
@given(folders)
def test_any_folder_survives_packing_sealing_and_copying(plan):
    async def round_trip(here, there, copy):
        await unpack(chunks_of(await pack(everything_in(here))), there)
        trees.seal(there)
        await trees.copy(there, copy)

    with tempfile.TemporaryDirectory() as top:
        here, there, copy = (Path(top, name) for name in ("here", "there", "copy"))
        create_tree(here, plan)
        there.mkdir()
        copy.mkdir()
        asyncio.run(round_trip(here, there, copy))

        assert tree(copy) == tree(there) == tree(here)


async def test_an_executable_stays_executable_and_a_pipe_is_skipped(tmp_path):
    here = lay_out(tmp_path / "here", {"run": "x", "data": "y"})
    (here / "run").chmod(0o4755)
    os.mkfifo(here / "pipe")
    (there := tmp_path / "there").mkdir()

    await unpack(chunks_of(await pack(everything_in(here))), there)

    assert {p.name: p.stat().st_mode & 0o4100 for p in there.iterdir()} == {"run": 0o100, "data": 0}


async def test_a_change_to_one_file_leaves_nearly_all_chunks_as_they_were(tmp_path):
    noise = random.Random(1).randbytes
    lay_out(tmp_path, {f"{n:03}": noise(100_000) for n in range(200)} | {"big": noise(3_000_000)})
    before = await pack(everything_in(tmp_path))
    os.utime(tmp_path / "big", (0, 0))
    assert (await pack(everything_in(tmp_path))).chunks[1:] == before.chunks[1:]

    (tmp_path / "100").write_bytes(noise(123_456))
    after = await pack(everything_in(tmp_path))

    assert 0 < len(set(after.chunks) - set(before.chunks)) <= len(after.chunks) // 4


@pytest.mark.parametrize(
    "entries",
    [
        [["../out", "file", 1]],
        [["OUTSIDE/out", "file", 1]],
        [["a", "folder"], ["a/../../out", "file", 1]],
        [["a", "link", 0, "OUTSIDE"], ["a/out", "file", 1]],
        [["a", "link", 0, "OUTSIDE/out"], ["a", "file", 1]],
        [["a", "link", 0, "OUTSIDE"], ["a", "folder"], ["a/out", "file", 1]],
        [["", "folder"], ["OUTSIDE/out", "file", 1]],
        [["a", "device", 1]],
        [["a", "file", -1]],
        [["a", "file", 0]],
        [["a", "file", 2]],
        [["a\0", "file", 1]],
        [["a" * 300, "file", 1]],
        [["\ud800", "file", 1]],
        [["a", "link", 0, ""], ["b", "file", 1]],
        {"a": 1},
    ],
)
def test_a_bad_listing_is_refused_and_writes_nothing_outside(tmp_path, entries):
    (inside := tmp_path / "inside").mkdir()
    listing = json.dumps([1, entries]).replace("OUTSIDE", str(tmp_path))

    with pytest.raises(VoleryError, match="damaged"):
        unpack_whole(listing.encode() + b"\nx", inside)
    assert os.listdir(tmp_path) == ["inside"]


def test_a_later_format_is_named(tmp_path):
    with pytest.raises(VoleryError, match="later release"):
        unpack_whole(b'[2, {"new": "shape"}]\n', tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_ignore_files_work_as_in_git(tmp_path, encoding):
    rules = "*.log\r\n# a comment\r\n/build/\r\n!keep.log\r\n".encode(encoding)
    files = ["a.py", "a.log", "keep.log", "build/x", "src/build/x", "src/b.log", "src/c.log"]
    files += [".git/HEAD", "src/__pycache__/a.pyc", "volery-results-3/out", "env/pyvenv.cfg"]
    lay_out(tmp_path, dict.fromkeys(files, "") | {".voleryignore": rules})
    lay_out(tmp_path, {"src/.voleryignore": "!b.log"})
    in_src = ["src/.voleryignore", "src/b.log", "src/build/x"]

    assert paths(["."], tmp_path) == [".voleryignore", "a.py", "keep.log", *in_src]
    assert paths(["src"], tmp_path) == in_src
    assert paths(["a.log"], tmp_path) == ["a.log"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_an_ignore_file_that_is_not_utf8_is_refused_rather_than_misread(tmp_path, encoding):
    lay_out(tmp_path, {"é.key": "", ".voleryignore": "é.key\n".encode(encoding)})

    with pytest.raises(VoleryError, match=r"\.voleryignore: line 1 is not valid UTF-8"):
        paths(["."], tmp_path)


def test_a_path_inside_the_base_stays_relative_and_one_outside_keeps_its_last_name(tmp_path):
    lay_out(tmp_path, {"job/data/a": "", "job/data/b": "", "elsewhere/lib/c": ""})
    (tmp_path / "job/link").symlink_to("../elsewhere/lib")

    given = ["data/a", "../elsewhere/lib", "link"]
    assert paths(given, tmp_path / "job") == ["data/a", "lib/c", "link/c"]


async def test_a_file_named_through_a_link_is_sent_beside_its_folder(tmp_path):
    lay_out(tmp_path, {"job/a": "", "big/set/b": "b", "big/other": ""})
    (tmp_path / "job/data").symlink_to("../big/set")
    (there := tmp_path / "there").mkdir()

    await unpack(chunks_of(await pack(select_files([".", "data"], tmp_path / "job"))), there)

    assert tree(there) == {"a": b"", "data/b": b"b"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["nope"], "no file or folder 'nope'"),
        ([""], "no file or folder ''"),
        (["a", "../other/a"], "would both be a"),
        (["/dev/null"], "neither a file nor a folder"),
    ],
)
async def test_what_cannot_be_sent_is_refused_before_it_is_read(tmp_path, given, cause):
    lay_out(tmp_path, {"job/a": "", "other/a": ""})

    with pytest.raises(VoleryError, match=cause):
        await pack(select_files(given, tmp_path / "job"))


@pytest.mark.parametrize("inserted", [1, 64, 5_000, 300_000])
@pytest.mark.parametrize("alphabet", [bytes(range(256)), b"0123456789.,\n"])
async def test_a_checkpoint_keeps_most_chunks_when_bytes_are_inserted(tmp_path, inserted, alphabet):
    spelling = bytes(alphabet[byte % len(alphabet)] for byte in range(256))
    data = random.Random(inserted).randbytes(40 * limits.MIB).translate(spelling)
    before = await pack(everything_in(lay_out(tmp_path, {"model": data})), by_content=True)
    longer = data[:1000] + bytes(inserted) + data[1000:]

    after = await pack(everything_in(lay_out(tmp_path, {"model": longer})), by_content=True)

    changed = len(set(after.chunks) - set(before.chunks))
    assert changed <= (3 if inserted < 100 else 40) < len(after.chunks) / 2
    assert b"".join(map(after.read, range(1, len(after.chunks)))) == longer


@given(st.lists(st.integers(1, limits.OBJECT_BYTES), min_size=1, max_size=4), st.integers(1, 5000))
@settings(max_examples=10, deadline=None)
def test_a_list_of_chunks_names_them_all_and_is_numbered_before_them(sizes, times):
    chunks = [(f"{n:064x}", size) for n, size in enumerate(sizes * times)]

    listed, count = chunk_lists.with_list(Blob(chunks, lambda number: b"%d" % number))

    assert [each for n in range(count) for each in chunk_lists.parse(listed.read(n))] == chunks
    assert max(size for _, size in listed.chunks[:count]) <= limits.CHUNK_BYTES
    assert (listed.chunks[count:], listed.read(count)) == (chunks, b"0")


@pytest.mark.parametrize(
    "line", ["{} 5", "{} 0\n", "{} 9999999\n", "{}0 5\n", "{} 5\n\n", "\xff\n"]
)
def test_a_malformed_list_of_chunks_is_refused(line):
    with pytest.raises(VoleryError, match="not a digest and a size"):
        chunk_lists.parse(line.format("a" * 64).encode("latin-1"))
