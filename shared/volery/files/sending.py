"""Turns what a user wants a job to take along into fields of its spec."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from volery import limits, notices
from volery.errors import VoleryError
from volery.files import lines
from volery.files.blobs import Blob, Progress, off_loop, unwatched
from volery.files.choosing import chosen
from volery.files.link import StoreLink
from volery.files.listing import encode_listing
from volery.files.packing import Found, everything_in, pack, within_limits, without_attributes
from volery.files.requirements import read_requirements
from volery.files.transfer import upload

PathName = str | os.PathLike[str]


async def luggage(
    link: StoreLink | None,
    *,
    send: PathName | Iterable[PathName] = (),
    requirements: PathName | None = None,
    each_line: Iterable[str] | os.PathLike[str] | None = None,
    base: Path | None = None,
    progress: Progress = unwatched,
) -> dict[str, object]:
    """Paths count from `base`, or else from this folder. Without a link, nothing is uploaded."""
    base = Path(os.path.normpath(Path.cwd() / (base or "")))  # noqa: ASYNC240
    fields: dict[str, object] = {}
    if requirements is not None:
        fields["packages"] = read_requirements(base / requirements, base)
    if each_line is not None:
        given = base / each_line if isinstance(each_line, os.PathLike) else each_line
        fields |= await _send_lines(link, lines.chunks_of(given), progress)
    if paths := [send] if isinstance(send, str | os.PathLike) else list(send):
        fields |= await _send_chosen(link, paths, base, progress)
    return fields


async def send_plainly(link: StoreLink, folder: Path, progress: Progress = unwatched) -> str:
    """Send all that is in a folder, with no ignore rules, and return its digest."""
    return await _send_files(link, everything_in(folder), progress)


async def _send_chosen(
    link: StoreLink | None, paths: list[PathName], base: Path, progress: Progress
) -> dict[str, object]:
    """Modes and times travel apart, so the same contents have one digest on every machine."""
    secrets: list[str] = []
    with _naming_the_file():
        files = await off_loop(
            within_limits, chosen(paths, base, secrets.append), limits.BLOB_BYTES
        )
    notices.secrets_left_behind(sorted(set(secrets) - {found.entry.path for found in files}))
    links = (it.entry for it in files if it.entry.kind == "link")
    notices.links_left_dangling([it.path for it in links if it.leads_out and it.target[0] != "/"])
    digest = await _send_files(link, files, progress)
    attributes = Blob.of(await off_loop(encode_listing, [found.entry for found in files]))
    if link:
        await upload(link, attributes)
    return {"files": digest, "file_attributes": attributes.digest}


async def _send_files(link: StoreLink | None, files: Iterable[Found], progress: Progress) -> str:
    with _naming_the_file():
        blob = await pack(without_attributes(files), progress=progress)
        if link:
            await upload(link, blob, progress=progress)
    return blob.digest


@contextlib.contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VoleryError("invalid", f"cannot send {error.filename}: {error.strerror}") from None


async def _send_lines(
    link: StoreLink | None, chunks: Iterator[bytes], progress: Progress
) -> dict[str, object]:
    first = await off_loop(chunks.__next__)
    if len(json.dumps(entries := lines.split(first))) <= limits.INLINE_LINES_BYTES:
        return {"each_line": entries}
    with tempfile.TemporaryFile() as spool:
        blob, count = await off_loop(lines.pack_lines, itertools.chain([first], chunks), spool)
        if link:
            await upload(link, blob, progress=progress)
    return {"stored_lines": {"digest": blob.digest, "count": count}}
