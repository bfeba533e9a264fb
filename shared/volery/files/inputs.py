"""Reads and uploads a job's inputs (files, lines, rows and more), and returns its spec's fields."""

import contextlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from volery import limits, notices, parameters
from volery.errors import VoleryError
from volery.files import lines, rows
from volery.files.blobs import Blob, Progress, off_loop, unwatched
from volery.files.link import StoreLink
from volery.files.listing import encode_listing
from volery.files.packing import SourceFile, everything_in, pack, within_limits, without_attributes
from volery.files.selection import select_files, top_of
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
    project: PathName | None = None,
    each_line: Iterable[str] | os.PathLike[str] | None = None,
    each_row: Iterable[object] | os.PathLike[str] | None = None,
    base: Path | None = None,
    progress: Progress = unwatched,
) -> dict[str, object]:
    """Upload the inputs and return the spec's fields for them. With no `store`, only read them.

    Relative paths start from `base`, or from the working directory. `project` only says where
    that folder lies among the files, so it must be in `send` too.
    """
    base = Path(os.path.normpath(Path.cwd() / (base or "")))  # noqa: ASYNC240
    fields: dict[str, object] = {}
    if requirements is not None:
        fields["packages"] = read_requirements(base / requirements, base)
    if project is not None:
        fields["project_dir"] = _project_dir(project, base)
    if each_line is not None:
        given = base / each_line if isinstance(each_line, os.PathLike) else each_line
        fields |= await _upload_lines(store, lines.chunks_of(given), progress)
    if each_row is not None:
        source = base / each_row if isinstance(each_row, os.PathLike) else each_row
        columns, its_lines = await off_loop(rows.read_rows, source)
        fields |= await _upload_lines(store, lines.chunks_of(its_lines), progress, columns)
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
        files = await off_loop(within_limits, selected)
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
        blob = await pack(without_attributes(files), store, progress)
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
    store: StoreLink | None,
    chunks: Iterator[bytes],
    progress: Progress,
    columns: Sequence[str] = (),
) -> dict[str, object]:
    """Return a short list as it is, and upload a long one. With `columns`, its lines are rows."""
    first = await off_loop(chunks.__next__)
    if len(first) <= limits.INLINE_LINES_BYTES:
        entries = lines.split(first)
        inlined = [parameters.row_from_line(columns, it) for it in entries] if columns else entries
        if len(json.dumps(inlined)) <= limits.INLINE_LINES_BYTES:
            return {"each_row" if columns else "each_line": inlined}
    with tempfile.TemporaryFile() as spool:
        blob, count = await off_loop(lines.pack_lines, itertools.chain([first], chunks), spool)
        if store:
            await upload(store, blob, progress=progress)
    stored = {"digest": blob.digest, "count": count}
    return {"stored_lines": stored | {"columns": columns} if columns else stored}


def _project_dir(given: PathName, base: Path) -> str:
    """Check that the folder is a locked project, and return its path among the sent files."""
    folder = Path(os.path.normpath(base / given))
    if not (folder / "pyproject.toml").is_file():
        raise VoleryError("invalid", f"project: {folder} is no folder with a pyproject.toml")
    if not (folder / "uv.lock").is_file():
        remedy = "run `uv lock` there, or give the top folder of its workspace"
        raise VoleryError("invalid", f"project: {folder} has no uv.lock; {remedy}")
    return str(folder.relative_to(top_of(folder, base)))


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
