"""Brings a job's results into a folder: for its user, or for a task that depends on it."""

import contextlib
import hashlib
import heapq
import itertools
import os
import secrets
import stat
from dataclasses import dataclass
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import Progress, off_loop, unwatched
from volery.files.link import StoreLink
from volery.files.listing import Entry, damaged
from volery.files.transfer import Download, overlapped
from volery.files.unpacking import Unpacker, remove, unpack_whole
from volery.messages import api, verbs
from volery.messages.files import BlobKind, ListResults, Result, ResultPage
from volery.wire import build


@dataclass
class Fetched:
    tasks: int = 0
    files: int = 0
    size: int = 0
    """Of the files, in bytes."""
    gone: int = 0
    """Tasks whose results have expired or were discarded."""
    outward_links: int = 0
    """Links that lead out of their results, to something that did not come along."""


async def fetch(
    link: StoreLink,
    job: int,
    into: Path,
    *,
    task: int | None = None,
    checkpoint: bool = False,
    for_dependant: bool = False,
    progress: Progress = unwatched,
) -> Fetched:
    """Files take the place of those with the same names, once all have arrived and are checked.

    A dependant gets a folder for each task of any job, and all the results or none.
    """
    kind = BlobKind.CHECKPOINT if checkpoint else BlobKind.RESULTS
    arrival = _Arrival(link, kind, into, progress)
    try:
        cursor: tuple[int, int] | None = (0, 0)
        while cursor:
            request = link.request(
                ListResults, id=job, task=task, cursor=cursor, checkpoint=checkpoint
            )
            page = await link.ask(verbs.RESULTS, request)
            await arrival.take(page, by_task=for_dependant or page.has_many_tasks)
            cursor = page.cursor
        if arrival.fetched.gone and (for_dependant or not arrival.fetched.tasks):
            what = "checkpoints" if checkpoint else "results"
            cause = "have expired, were discarded, or had to make room"
            raise VoleryError("not_found", f"{what} of job {job} {cause}")
        await off_loop(arrival.finish)
    except OSError as error:  # It would name the hidden folder.
        raise OSError(error.errno, error.strerror, str(into)) from None
    finally:
        await off_loop(arrival.clear_up)
    return arrival.fetched


async def discard(link: StoreLink, job: int) -> None:
    await link.ask(verbs.DISCARD, build(api.AboutJob, id=job))


class _Arrival:
    """Each rank's results are unpacked alone in a hidden folder, and moved from there."""

    def __init__(self, link: StoreLink, kind: BlobKind, into: Path, progress: Progress) -> None:
        self.fetched = Fetched()
        self._link = link
        self._kind = kind
        self._into = into
        self._progress = progress
        self._was_there = into.exists()
        self._hidden = into / f".volery-partial-{secrets.token_hex(4)}"
        self._whole = self._hidden / "whole"
        self._last_task: int | None = None
        self._done = 0

    async def take(self, page: ResultPage, *, by_task: bool) -> None:
        self.fetched.gone += len(page.gone)
        if not page.results:
            return
        await off_loop(self._whole.mkdir, parents=True, exist_ok=True)
        in_chunks = [result for result in page.results if not (result.data or result.path)]
        listings = await self._download(in_chunks, page)
        await off_loop(self._gather, page.results, listings, by_task)
        self._advance(sum(result.size for result in page.results if result.data), page)

    def finish(self) -> None:
        moves = _meetings(self._whole, self._into) if self.fetched.tasks else []
        for new, old in moves:
            if _is_folder(old) or (_is_folder(new) and os.path.lexists(old)):
                what = "a folder" if _is_folder(new) else "a file"
                raise VoleryError("conflict", f"{old} is in the way of {what} of the same name")
        for new, old in moves:
            new.replace(old)

    def clear_up(self) -> None:
        remove(self._hidden)
        if not self._was_there:
            with contextlib.suppress(OSError):
                self._into.rmdir()

    async def _download(self, results: list[Result], page: ResultPage) -> dict[str, list[Entry]]:
        """All at once, since the chunks of tasks that ended together lie mixed in the store."""

        async def start(result: Result) -> None:
            downloads[result.name] = await Download.open(self._link, self._kind, result.name)
            await off_loop((self._hidden / result.name).mkdir)
            unpackers[result.name] = Unpacker(self._hidden / result.name)

        async def get(step: tuple[int, str, int]) -> tuple[str, bytes]:
            _, name, number = step
            return name, await downloads[name].chunk(number)

        downloads: dict[str, Download] = {}
        unpackers: dict[str, Unpacker] = {}
        async for _ in overlapped(start, results, self._link.window):
            pass
        steps = heapq.merge(*map(_steps, downloads, downloads.values()))
        try:
            async with contextlib.aclosing(overlapped(get, steps, self._link.window)) as chunks:
                async for name, chunk in chunks:
                    await off_loop(unpackers[name].feed, chunk)
                    self._advance(len(chunk), page)
            return {name: await off_loop(unpacker.finish) for name, unpacker in unpackers.items()}
        finally:
            for unpacker in unpackers.values():
                unpacker.close()

    def _advance(self, size: int, page: ResultPage) -> None:
        self._done += size
        self._progress("fetching", self._done, max(page.total_size, self._done))

    def _gather(
        self, results: list[Result], listings: dict[str, list[Entry]], by_task: bool
    ) -> None:
        for result in results:
            home = self._whole / str(result.task) if by_task else self._whole
            folder = self._hidden / result.name
            if result.data is not None:
                folder.mkdir()
                listings[result.name] = unpack_whole(result.data, folder)
            elif result.path is not None:
                folder.mkdir()
                listings[result.name] = _unpack_shared(result.path, folder)
            if is_first := result.task != self._last_task:
                folder.replace(home)
            else:
                _add_rank(folder, home, result.rank)
            files = [entry for entry in listings[result.name] if entry.kind != "folder"]
            self.fetched.tasks += is_first
            self.fetched.files += len(files)
            self.fetched.size += sum(file.size for file in files)
            self.fetched.outward_links += sum(file.leads_out for file in files)
            self._last_task = result.task


def _unpack_shared(path: str, folder: Path) -> list[Entry]:
    """Unpack a checkpoint from a job's `checkpoint_dir`. Its name ends with its hash."""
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


def _steps(name: str, download: Download) -> list[tuple[int, str, int]]:
    return [(place, name, number) for number, place in enumerate(download.places)]


def _meetings(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """What must move for `source` to join `target`. Only real folders are entered, never links."""
    moves: list[tuple[Path, Path]] = []
    folders = [(source, target)]
    while folders:
        here, there = folders.pop()
        for name in os.listdir(here):
            pair = here / name, there / name
            (folders if all(map(_is_folder, pair)) else moves).append(pair)
    return moves


def _add_rank(folder: Path, home: Path, rank: int) -> None:
    """Of a name that several ranks wrote, the lowest rank's stays, and the others' are marked."""
    for source, target in _meetings(folder, home):
        names = (Path(f"{target}{f'.rank-{rank}' * times}") for times in itertools.count())
        source.rename(next(name for name in names if not os.path.lexists(name)))


def _is_folder(path: Path) -> bool:
    try:
        return stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return False
