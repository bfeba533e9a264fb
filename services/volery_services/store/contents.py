"""Looks inside blobs: it checks what users upload, and reads single files of results."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files import lines
from volery.files.blobs import off_loop
from volery.files.listing import Entry, damaged, decode_listing
from volery.messages.files import ReadResult, ResultContents, ResultFile
from volery.text import short_list

_NAMES_BYTES = limits.READ_BYTES // 8  # JSON may take six bytes for one.
_BYTES_PER_NAME = 40


class Listing(NamedTuple):
    entries: list[Entry]
    starts: list[int]
    """The offset in the blob of each entry's bytes, and then that of their end."""
    places: dict[str, int]
    """The index of each path's entry."""


class BlobReader:
    """Reads any range of a blob, given its chunks' sizes and a function that reads one."""

    def __init__(self, sizes: Sequence[int], read_chunk: Callable[[int], Awaitable[bytes]]) -> None:
        self.chunk_count = len(sizes)
        self._read_chunk = read_chunk
        self._last: tuple[int, bytes] = -1, b""
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    async def read_chunk(self, number: int) -> bytes:
        # A small file often lies in the same chunk as the list that names it.
        if number != self._last[0]:
            self._last = -1, b""  # Many readers may wait for their turn, so none holds a chunk.
            self._last = number, await self._read_chunk(number)
        return self._last[1]

    async def read(self, start: int, end: int) -> bytes:
        first = bisect.bisect_right(self._starts, start) - 1
        numbers = range(first, bisect.bisect_left(self._starts, min(end, self.size)))
        offsets = ((number, self._starts[number]) for number in numbers)
        parts = [(await self.read_chunk(n))[max(start - at, 0) : end - at] for n, at in offsets]
        return b"".join(parts)

    async def listing(self) -> Listing:
        head = bytearray()
        for number in range(self.chunk_count):
            line, is_whole = (await self.read_chunk(number)).partition(b"\n")[:2]
            head += line
            if is_whole:
                parse = functools.partial(_parse, bytes(head))
                return await off_loop(parse) if len(head) > limits.SMALL_BLOB_BYTES else parse()
            if len(head) > limits.LISTING_BYTES or not head.startswith(b"["):
                break
        raise damaged("it does not begin with a line that lists its files")


def _parse(line: bytes) -> Listing:
    entries = decode_listing(line)
    sizes = (entry.size if entry.kind in ("file", "program") else 0 for entry in entries)
    starts = list(itertools.accumulate(sizes, initial=len(line) + 1))
    return Listing(entries, starts, {entry.path: n for n, entry in enumerate(entries)})


async def check_upload(blob: BlobReader) -> None:
    """Raise `invalid` unless the blob holds files, their modes and times alone, or lines."""
    remedy = "; a job's `inputs` take small files as they are"
    with refusing_damage("this is no blob of files", remedy):
        if lines.is_index(await blob.read_chunk(0), blob.chunk_count):
            return
        entries, starts, _ = await blob.listing()
        are_attributes = all(entry.mode is not None or entry.kind == "link" for entry in entries)
        if blob.size != starts[-1] and not (are_attributes and blob.size == starts[0]):
            listed, found = starts[-1] - starts[0], blob.size - starts[0]
            raise damaged(f"its list has files of {listed:,} bytes, and {found:,} follow it")


@contextlib.contextmanager
def refusing_damage(verdict: str, remedy: str = "") -> Iterator[None]:
    """Blame the sender for what cannot be read, since it has only just been uploaded."""
    try:
        yield
    except VoleryError as error:
        if error.code != "damaged":
            raise
        cause = error.message.partition(": ")[2]
        raise VoleryError("invalid", f"{verdict}: {cause}{remedy}") from None


async def read_page(
    blob: BlobReader, listing: Listing, request: ReadResult, attempt: str
) -> ResultContents:
    """Return a page of the file or folder. A cursor names the `attempt` whose results it reads."""
    token, _, offset = (request.cursor or f"{attempt}-0").partition("-")
    if token != attempt:
        raise VoleryError("conflict", "cursor: the task has run again since; read from the start")
    path = "/".join(name for name in request.path.split("/") if name not in ("", "."))
    index = listing.places.get(path)
    if path and index is None:
        names = short_list(
            [f"{shown_path(it):.100}" for it in listing.entries if it.kind != "folder"]
        )
        raise VoleryError(
            "not_found", f"the results have no {path!r:.200}, but {names or 'nothing'}"
        )
    if index is None or listing.entries[index].kind == "folder":
        return _folder_page(listing.entries, path and f"{path}/", int(offset), attempt)
    if (entry := listing.entries[index]).kind == "link":
        raise VoleryError("invalid", f"path: it is a link to {entry.target!r:.200}")
    start, end = min(int(offset), entry.size), min(int(offset) + limits.READ_BYTES, entry.size)
    data = await blob.read(listing.starts[index] + start, listing.starts[index] + end)
    cursor = f"{attempt}-{end}" if end < entry.size else None
    return ResultContents(data=data, files=None, size=entry.size, cursor=cursor)


def _folder_page(entries: list[Entry], prefix: str, start: int, attempt: str) -> ResultContents:
    files = [it for it in entries if it.kind in ("file", "program") and it.path.startswith(prefix)]
    page: list[ResultFile] = []
    room = _NAMES_BYTES
    for entry in files[start:]:
        if (room := room - len(entry.path) - _BYTES_PER_NAME) < 0 and page:
            break
        page.append(ResultFile(path=shown_path(entry), size=entry.size))
    cursor = f"{attempt}-{start + len(page)}" if start + len(page) < len(files) else None
    return ResultContents(data=None, files=page, size=sum(it.size for it in files), cursor=cursor)


def shown_path(entry: Entry) -> str:
    """Return the entry's path as JSON can carry it, even if its bytes are not UTF-8."""
    return entry.path.encode(errors="replace").decode()
