"""Downloads a job's results or checkpoints into a folder, for a user or a dependent task."""

import contextlib
import hashlib
import heapq
import itertools
import os
import secrets
import stat
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import Progress, off_loop, unwatched
from volery.files.link import StoreLink
from volery.files.listing import Entry, damaged
from volery.files.transfer import Download, overlapped
from volery.files.unpacking import Unpacker, remove, unpack_whole
from volery.messages import verbs
from volery.messages.files import BlobKind, ListResults, Result, ResultPage


@dataclass
class Fetched:
    tasks: int = 0
    files: int = 0
    size: int = 0
    """The total size of the files, in bytes."""
    gone: int = 0
    """The number of tasks whose results have expired or were discarded."""
    outward_links: int = 0
    """The number of symbolic links whose targets lie outside the results."""


async def fetch(
    store: StoreLink,
    job: int,
    into: Path,
    *,
    task: int | None = None,
    checkpoint: bool = False,
    for_dependant: bool = False,
    progress: Progress = unwatched,
) -> Fetched:
    """Download a job's results into `into`, replacing files only once all have been verified.

    With `for_dependant`, each task gets a subfolder even if it is the job's only task, and the
    fetch fails if any task's results are gone.
    """
    kind = BlobKind.CHECKPOINT if checkpoint else BlobKind.RESULTS
    staging = _StagingFolder(store, kind, into, progress)
    try:
        cursor: tuple[int, int] | None = (0, 0)
        while cursor:
            request = store.request(
                ListResults, id=job, task=task, cursor=cursor, checkpoint=checkpoint
            )
            page = await store.ask(verbs.RESULTS, request)
            await staging.add_page(page, by_task=for_dependant or page.has_many_tasks)
            cursor = page.cursor
        if staging.fetched.gone and (for_dependant or not staging.fetched.tasks):
            what = "checkpoints" if checkpoint else "results"
            cause = "have expired, were discarded, or had to make room"
            raise VoleryError("not_found", f"{what} of job {job} {cause}")
        await off_loop(staging.finish)
    except OSError as error:  # Name the destination in the error, not the hidden folder.
        raise OSError(error.errno, error.strerror, str(into)) from None
    finally:
        await off_loop(staging.clean_up)
    return staging.fetched


class _StagingFolder:
    """Unpacks each rank's results in a hidden folder, and moves them into place at the end."""

    def __init__(self, store: StoreLink, kind: BlobKind, into: Path, progress: Progress) -> None:
        self.fetched = Fetched()
        self._store = store
        self._kind = kind
        self._into = into
        self._progress = progress
        self._existed = into.exists()
        self._hidden = into / f".volery-partial-{secrets.token_hex(4)}"
        self._merged = self._hidden / "whole"
        self._last_task: int | None = None
        self._bytes_done = 0

    async def add_page(self, page: ResultPage, *, by_task: bool) -> None:
        self.fetched.gone += len(page.gone)
        if not page.results:
            return
        await off_loop(self._merged.mkdir, parents=True, exist_ok=True)
        in_chunks = [result for result in page.results if not (result.data or result.path)]
        listings = await self._download(in_chunks, page)
        await off_loop(self._merge, page.results, listings, by_task)
        self._report_progress(sum(result.size for result in page.results if result.data), page)

    def finish(self) -> None:
        moves = _merge_moves(self._merged, self._into) if self.fetched.tasks else []
        for new, old in moves:
            if _is_folder(old) or (_is_folder(new) and os.path.lexists(old)):
                what = "a folder" if _is_folder(new) else "a file"
                raise VoleryError("conflict", f"{old} is in the way of {what} of the same name")
        for new, old in moves:
            new.replace(old)

    def clean_up(self) -> None:
        remove(self._hidden)
        if not self._existed:
            with contextlib.suppress(OSError):
                self._into.rmdir()

    async def _download(self, results: list[Result], page: ResultPage) -> dict[str, list[Entry]]:
        """Download and unpack results together, since their chunks are interleaved on disk."""

        async def start(result: Result) -> None:
            downloads[result.name] = await Download.open(self._store, self._kind, result.name)
            await off_loop((self._hidden / result.name).mkdir)
            unpackers[result.name] = Unpacker(self._hidden / result.name)

        def chunk_order(name: str) -> list[tuple[int, str, int]]:
            return [(at, name, number) for number, at in enumerate(downloads[name].positions)]

        async def get(step: tuple[int, str, int]) -> tuple[str, bytes]:
            _, name, number = step
            return name, await downloads[name].chunk(number, on_bytes)

        on_bytes = partial(self._report_progress, page=page)
        downloads: dict[str, Download] = {}
        unpackers: dict[str, Unpacker] = {}
        async for _ in overlapped(start, results, self._store.slots):
            pass
        steps = heapq.merge(*map(chunk_order, downloads))
        try:
            async with contextlib.aclosing(overlapped(get, steps, self._store.slots)) as chunks:
                async for name, chunk in chunks:
                    await off_loop(unpackers[name].feed, chunk)
                    del chunk  # Many downloads may wait for their next chunk.
            return {name: await off_loop(unpacker.finish) for name, unpacker in unpackers.items()}
        finally:
            for unpacker in unpackers.values():
                unpacker.close()

    def _report_progress(self, size: int, page: ResultPage) -> None:
        self._bytes_done += size
        for report in (self._progress, self._store.progress):
            report("fetching", self._bytes_done, max(page.total_size, self._bytes_done))

    def _merge(
        self, results: list[Result], listings: dict[str, list[Entry]], by_task: bool
    ) -> None:
        for result in results:
            task_folder = self._merged / str(result.task) if by_task else self._merged
            folder = self._hidden / result.name
            if result.data is not None:
                folder.mkdir()
                listings[result.name] = unpack_whole(result.data, folder)
            elif result.path is not None:
                folder.mkdir()
                listings[result.name] = _unpack_shared(result.path, folder)
            if is_first := result.task != self._last_task:
                folder.replace(task_folder)
            else:
                _add_rank(folder, task_folder, result.rank)
            files = [entry for entry in listings[result.name] if entry.kind != "folder"]
            self.fetched.tasks += is_first
            self.fetched.files += len(files)
            self.fetched.size += sum(file.size for file in files)
            self.fetched.outward_links += sum(file.points_outside for file in files)
            self._last_task = result.task


def _unpack_shared(path: str, folder: Path) -> list[Entry]:
    """Unpack a checkpoint file from a `checkpoint_dir`, and check the hash that ends its name."""
    if not os.path.isfile(path):
        remedy = "fetch it on a machine that has the job's checkpoint_dir"
        raise VoleryError("not_found", f"there is no checkpoint {path} here; {remedy}")
    digest = hashlib.sha256()
    with open(path, "rb") as file, contextlib.closing(Unpacker(folder)) as unpacker:
        while data := file.read(limits.CHUNK_BYTES):
            digest.update(data)
            unpacker.feed(data)
        if not path.endswith(digest.hexdigest()):
            raise damaged(f"{path} does not match its hash")
        return unpacker.finish()


def _merge_moves(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """Return the (from, to) moves that merge `source` into `target`, without following links."""
    moves: list[tuple[Path, Path]] = []
    folders = [(source, target)]
    while folders:
        here, there = folders.pop()
        for name in os.listdir(here):
            pair = here / name, there / name
            (folders if all(map(_is_folder, pair)) else moves).append(pair)
    return moves


def _add_rank(folder: Path, task_folder: Path, rank: int) -> None:
    """Merge a rank's files into its task's folder. A name that is taken gets `.rank-N` added."""
    for source, target in _merge_moves(folder, task_folder):
        names = (Path(f"{target}{f'.rank-{rank}' * times}") for times in itertools.count())
        source.rename(next(name for name in names if not os.path.lexists(name)))


def _is_folder(path: Path) -> bool:
    try:
        return stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return False
