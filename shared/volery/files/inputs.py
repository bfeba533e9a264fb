"""Reads and uploads a job's inputs (files, lines, requirements), and returns its spec's fields."""

import contextlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from volery import limits, notices
from volery.errors import VoleryError
from volery.files import lines
from volery.files.blobs import Blob, Progress, off_loop, unwatched
from volery.files.link import StoreLink
from volery.files.listing import encode_listing
from volery.files.packing import SourceFile, everything_in, pack, within_limits, without_attributes
from volery.files.selection import select_files
from volery.files.transfer import upload
from volery.units import Size

PathName = str | os.PathLike[str]

_REFERENCE = re.compile(
    r"\s*(?:(?P<includes>-r|--requirement)|-c|--constraint)[\s=]*(?P<path>[^\s:]+)(\s+#.*)?"
)


async def upload_inputs(
    store: StoreLink | None,
    *,
    send: PathName | Iterable[PathName] = (),
    requirements: PathName | None = None,
    each_line: Iterable[str] | os.PathLike[str] | None = None,
    base: Path | None = None,
    progress: Progress = unwatched,
) -> dict[str, object]:
    """Upload the inputs and return the spec's fields for them. With no `store`, only read them.

    Relative paths start from `base`, or from the working directory.
    """
    base = Path(os.path.normpath(Path.cwd() / (base or "")))  # noqa: ASYNC240
    fields: dict[str, object] = {}
    if requirements is not None:
        fields["packages"] = read_requirements(base / requirements, base)
    if each_line is not None:
        given = base / each_line if isinstance(each_line, os.PathLike) else each_line
        fields |= await _upload_lines(store, lines.chunks_of(given), progress)
    if paths := [send] if isinstance(send, str | os.PathLike) else list(send):
        fields |= await _upload_selected(store, paths, base, progress)
    return fields


async def upload_folder(store: StoreLink, folder: Path) -> str:
    """Upload everything in `folder`, with no ignore rules, and return the blob's digest."""
    return await _upload_files(store, everything_in(folder), unwatched)


async def _upload_selected(
    store: StoreLink | None, paths: list[PathName], base: Path, progress: Progress
) -> dict[str, object]:
    """Upload the files, or with no `store` only hash them, and return their fields of the spec.

    Modes and times go in a second blob, so that equal contents share a digest.
    """
    secrets: list[str] = []
    with _reporting_os_errors():
        selected = select_files(paths, base, secrets.append)
        files = await off_loop(within_limits, selected, limits.BLOB_BYTES)
    notices.secrets_left_behind(sorted(set(secrets) - {found.entry.path for found in files}))
    outward = (it.entry for it in files if it.entry.points_outside)
    notices.links_left_dangling([it.path for it in outward if it.target[0] != "/"])
    digest = await _upload_files(store, files, progress)
    attributes = Blob.of(await off_loop(encode_listing, [found.entry for found in files]))
    if store:
        await upload(store, attributes)
    return {"files": digest, "file_attributes": attributes.digest}


async def _upload_files(
    store: StoreLink | None, files: Iterable[SourceFile], progress: Progress
) -> str:
    with _reporting_os_errors():
        blob = await pack(without_attributes(files), progress=progress)
        if store:
            await upload(store, blob, progress=progress)
    return blob.digest


@contextlib.contextmanager
def _reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VoleryError("invalid", f"cannot send {error.filename}: {error.strerror}") from None


async def _upload_lines(
    store: StoreLink | None, chunks: Iterator[bytes], progress: Progress
) -> dict[str, object]:
    first = await off_loop(chunks.__next__)
    if len(json.dumps(entries := lines.split(first))) <= limits.INLINE_LINES_BYTES:
        return {"each_line": entries}
    with tempfile.TemporaryFile() as spool:
        blob, count = await off_loop(lines.pack_lines, itertools.chain([first], chunks), spool)
        if store:
            await upload(store, blob, progress=progress)
    return {"stored_lines": {"digest": blob.digest, "count": count}}


def read_requirements(path: Path, base: Path) -> str:
    """Return a requirements file with `-r` files inlined and `-c` paths made relative to `base`."""
    if path.suffix in (".toml", ".yml", ".yaml"):
        raise VoleryError("invalid", f"{path}: expected a requirements file, as pip reads with -r")
    text, size = [], 0
    for line in _expand_includes(path, base, limits.REQUIREMENTS_DEPTH):
        text.append(line)
        if (size := size + len(line.encode()) + 1) > limits.REQUIREMENTS_BYTES:
            cause = f"{path} is over the limit of {Size(limits.REQUIREMENTS_BYTES)}"
            raise VoleryError("too_large", cause)
    return "\n".join(text).strip() + "\n"


def _expand_includes(path: Path, base: Path, depth: int) -> Iterator[str]:
    """Yield the file's lines with includes expanded. As in pip, paths are relative to the file."""
    if not depth:
        raise VoleryError("invalid", f"{path} includes itself")
    for line in lines.read_lines(path):
        if not (named := _REFERENCE.fullmatch(line := line.rstrip())):
            yield line
        elif named["includes"]:
            yield from _expand_includes(path.parent / named["path"], base, depth - 1)
        elif os.path.isabs(named["path"]):
            yield line
        else:
            yield f"-c {os.path.relpath(path.parent / named['path'], base)}"
