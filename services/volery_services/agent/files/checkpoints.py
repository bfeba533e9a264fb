"""Saves and restores a rank's checkpoints, in the store or on a shared file system.

A checkpoint is first saved whole, and is valid once the scheduler has logged its ref. The ref
includes its hash, so a checkpoint that has changed since is never restored.
"""

import asyncio
import dataclasses
import hashlib
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import P, Progress, T, chosen_threads, off_loop
from volery.files.link import StoreLink
from volery.files.listing import damaged
from volery.files.packing import ChunkSource, SourceFile, everything_in, pack, within_limits
from volery.files.transfer import Download, upload
from volery.files.unpacking import remove
from volery.messages import verbs
from volery.messages.files import BlobKind, checkpoint_name
from volery.messages.protocol import Assignment, Commit, Committed
from volery_services.agent import layout
from volery_services.agent.files.trees import open_no_follow, overlay
from volery_services.agent.isolation.tenant import Tenant

RESULTS = ".volery-results"
"""In a saved checkpoint, this folder holds the contents of `$VOLERY_RESULTS_DIR`."""
START_FOLDER = ".volery-start-folder"
"""In a saved checkpoint, this folder holds the results from the scratch folder."""
REMOVED = ".volery-removed"
"""In a saved checkpoint, this folder has an empty file for each sent file that was removed."""
LEFT_OUT = ".volery-left-out"
"""A saved checkpoint has this file if some results could not be included."""

_STEP_BYTES = 4 * limits.MIB
_SHARED_FS_THREADS = ThreadPoolExecutor(16, "share")


Connect = Callable[[], Awaitable[StoreLink]]
Unpack = Callable[[AsyncGenerator[bytes, None]], Awaitable[None]]


class Contents(NamedTuple):
    """The files of a checkpoint, and what results are among them."""

    files: list[SourceFile]
    has_results: bool
    unasked_bytes: int


class Saved(NamedTuple):
    """A checkpoint that is saved whole, and that the scheduler has yet to log."""

    ref: str
    has_results: bool


@dataclasses.dataclass
class StoreCheckpoints:
    """Keeps checkpoints in the store, which deletes old ones itself."""

    is_remote: ClassVar[bool] = True
    connect: Connect
    assignment: Assignment

    def check(self, contents: Contents) -> None:
        """Raise if the files are over a limit, so that the call that commits them hears of it."""
        within_limits(contents.files)

    async def save(self, contents: Contents, number: int, progress: Progress) -> Saved:
        link = dataclasses.replace(await self.connect(), progress=progress)
        blob = await pack(contents.files, link, by_content=True)
        await upload(link, blob, BlobKind.CHECKPOINT, number, unasked_bytes=contents.unasked_bytes)
        ref = checkpoint_name(self.assignment.key, number, blob.digest)
        return Saved(ref, contents.has_results)

    async def log(self, saved: Saved, number: int) -> Committed:
        return await _log(await self.connect(), self.assignment, number, saved)

    async def forget(self, saved: Saved) -> None:
        """Do nothing, as the store deletes it once a later one counts."""

    async def restore(self, ref: str, unpack: Unpack) -> None:
        link = await self.connect()
        download = await Download.open(link, BlobKind.CHECKPOINT, ref, _digest_in(ref))
        await unpack(download.chunks())


@dataclasses.dataclass
class FolderCheckpoints:
    """Keeps each checkpoint as one file, in the task's own folder under `checkpoint_dir`."""

    is_remote: ClassVar[bool] = False
    connect: Connect
    assignment: Assignment
    folder: Path
    tenant: Tenant

    def check(self, contents: Contents) -> None:
        """Do nothing, as `save` runs within the call that commits."""

    async def save(self, contents: Contents, number: int, progress: Progress) -> Saved:
        stream = await off_loop(lambda: ChunkSource(within_limits(contents.files)))
        given_up = threading.Event()
        try:
            ref = await on_shared_fs(self._write, stream, number, given_up, progress)
        finally:
            given_up.set()
        return Saved(ref, contents.has_results)

    async def log(self, saved: Saved, number: int) -> Committed:
        """Log the checkpoint, and delete this rank's files that nothing can restore any more."""
        link, task = await self.connect(), self.assignment
        with self.tenant.file_access():
            # Listed before the commit is accepted, so none of these is from a later attempt.
            earlier = await on_shared_fs(os.listdir, self.folder)
            committed = await _log(link, task, number, saved)
            for name in set(earlier).difference(committed.kept):
                token, rank, its_number, *_ = *name.split("."), "", ""
                is_own = token == task.token and its_number.isdecimal()
                may_yet_count = is_own and int(its_number) > committed.whole
                if rank == str(task.rank) and not may_yet_count:
                    await on_shared_fs(remove, self.folder / name)
        return committed

    async def forget(self, saved: Saved) -> None:
        """Delete a checkpoint that was superseded before it was logged."""
        with self.tenant.file_access():
            await on_shared_fs(remove, self.folder / saved.ref)

    async def restore(self, ref: str, unpack: Unpack) -> None:
        path, digest = self.folder / os.path.basename(ref), hashlib.sha256()

        def read(offset: int) -> bytes:
            with open(path, "rb", opener=open_no_follow) as file:
                digest.update(data := os.pread(file.fileno(), _STEP_BYTES, offset))
            return data

        async def chunks() -> AsyncGenerator[bytes, None]:
            offset = 0
            while chunk := await on_shared_fs(read, offset):
                offset += len(chunk)
                yield chunk

        if not await on_shared_fs(self.folder.is_dir):  # The node is at fault, so keep the refs.
            raise VoleryError("unavailable", f"there is no {self.folder}; is it mounted?")
        if not await on_shared_fs(path.is_file):
            raise VoleryError("not_found", f"{path} is gone")
        await unpack(chunks())
        if digest.hexdigest() != _digest_in(ref):
            raise damaged(f"{path} does not match its hash")

    def _write(
        self, stream: ChunkSource, number: int, given_up: threading.Event, progress: Progress
    ) -> str:
        """Write and sync the checkpoint, then rename it to its ref, which is returned."""
        key, digest, total = self.assignment.key, hashlib.sha256(), sum(stream.sizes)
        partial = self.folder / checkpoint_name(key, number, "partial")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                for data in map(stream.read, range(len(stream.sizes))):
                    if given_up.is_set():
                        raise InterruptedError
                    digest.update(data)
                    file.write(data)
                    progress("writing", file.tell(), total)
                file.flush()
                os.fsync(file.fileno())
            path = partial.replace(self.folder / checkpoint_name(key, number, digest.hexdigest()))
        finally:
            partial.unlink(missing_ok=True)
        for folder in path.parents[:3]:
            _sync(folder)
        return path.name


Checkpoints = StoreCheckpoints | FolderCheckpoints


async def on_shared_fs(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `work` in a thread reserved for shared file systems, which can hang. A cancelled caller
    does not wait for it."""
    threads = chosen_threads() or _SHARED_FS_THREADS
    return await asyncio.wrap_future(threads.submit(work, *args, **kwargs))


def restore_results(folder: Path, are_own: bool) -> set[str]:
    """Move the results out of a restored checkpoint, and return which special entries it had.

    Unless `are_own`, the checkpoint is rank 0's, and its results are dropped instead.
    """
    restored = folder / layout.CHECKPOINT
    parts = {RESULTS, START_FOLDER, REMOVED, LEFT_OUT}.intersection(os.listdir(restored))
    for found in everything_in(restored / REMOVED) if REMOVED in parts and are_own else ():
        if found.entry.kind != "folder":
            remove(folder / layout.SCRATCH / found.entry.path)
    for name, home in ((RESULTS, layout.RESULTS), (START_FOLDER, layout.SCRATCH)):
        if name in parts and are_own:
            overlay(restored / name, folder / home)
    for name in parts:
        remove(restored / name)
    return parts if are_own else set()


def remove_all_but(kept: list[str], task_folder: Path) -> None:
    for name in set(os.listdir(task_folder)).difference(kept):
        remove(task_folder / name)


def _digest_in(ref: str) -> str:
    return ref.rpartition(".")[2]


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


async def _log(link: StoreLink, task: Assignment, number: int, saved: Saved) -> Committed:
    ref, has_results = saved
    commit = Commit(
        token=task.token, rank=task.rank, number=number, ref=ref, has_results=has_results
    )
    return await link.ask(verbs.COMMIT, commit)
