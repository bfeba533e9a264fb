"""Tests reading lists of lines and requirements files, in the forms that people save."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.files import lay_out
from volery import JobSpec, VoleryError, limits
from volery.files import lines
from volery.files.inputs import upload_inputs

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(texts, st.sampled_from([1, 4096])), min_size=1, max_size=9),
    st.integers(1, 60),
)
def test_every_line_is_found_in_the_one_chunk_that_the_index_names(parts, repeats):
    entries = [text * times for text, times in parts] * repeats
    with tempfile.TemporaryFile() as spool:
        blob, count = lines.pack_lines(lines.chunks_of(entries), spool)
        index, *chunks = (blob.read(number) for number in range(len(blob.chunks)))
    places = map(lines.LineIndex(index).find, range(count))
    split = list(map(lines.split, chunks))

    assert [split[number - 1][place] for number, place in places] == entries
    assert max(map(len, chunks)) <= limits.CHUNK_BYTES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
async def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "list").write_bytes(ending.join(["a b ", "", " ", "é\f"]).encode(encoding))

    fields = await upload_inputs(None, each_line=path, requirements=path)

    assert fields == {"each_line": ["a b ", "é\f"], "packages": "a b\n\n\né\n"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n \n", "there are no lines"),
        (b"a\nb\0\n", "line 2 has a NUL"),
        (b"a\n\nb\xe9\n", "line 3 is not valid UTF-8"),
        ("a\nb\n".encode("utf-16"), "line 1 is not valid UTF-8; save the text as UTF-8"),
        ("a\nb\n".encode("utf-16-le"), "line 1 has a NUL character; if the text is UTF-16, save"),
        (b"a\n" + b"x" * 70_000, "line 2 is over the limit of 64 KiB"),
    ],
)
async def test_a_bad_list_is_refused_by_its_line(tmp_path, data, cause):
    (path := tmp_path / "list").write_bytes(data)

    with pytest.raises(VoleryError, match=cause):
        await upload_inputs(None, each_line=path)


@pytest.mark.parametrize("line", ["", "x", "\x01" * 50, '"é'])
@pytest.mark.parametrize("count", [150, 12_000])
async def test_lines_are_inlined_in_the_spec_only_while_they_fit(line, count):
    spec = JobSpec(command=["x"], **await upload_inputs(None, each_line=[line] * count))

    assert spec.line_count == count
    assert len(spec.model_dump_json()) < 2 * limits.INLINE_LINES_BYTES


async def test_paths_in_a_requirements_file_are_relative_to_it(tmp_path):
    dev = "-r base.txt  # shared\n--constraint=pins.txt\n-r https://localhost/r.txt\nb\n"
    lay_out(tmp_path / "in", {"dev.txt": dev, "base.txt": "a\n", "loop.txt": "-rloop.txt"})

    fields = await upload_inputs(None, requirements="in/dev.txt", base=tmp_path)

    assert fields["packages"] == "a\n-c in/pins.txt\n-r https://localhost/r.txt\nb\n"
    with pytest.raises(VoleryError, match="includes itself"):
        await upload_inputs(None, requirements="in/loop.txt", base=tmp_path)
