"""Saves and restores a rank's checkpoints, in the store or in a folder that the nodes share.

A checkpoint counts once the scheduler has logged its ref, which is asked for only when all of it
is saved. The ref holds its hash, so one that has changed since is never restored.
"""

import asyncio
import hashlib
import os
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import P, T, chosen_threads, off_loop
from volery.files.link import StoreLink
from volery.files.listing import damaged
from volery.files.packing import Found, Stream, everything_in, pack
from volery.files.transfer import Download, upload
from volery.files.unpacking import remove, unpack
from volery.messages import verbs
from volery.messages.files import BlobKind, checkpoint_name
from volery.messages.protocol import Assignment, Commit, Committed
from volery_services.agent.files.trees import overlay, warily
from volery_services.agent.pool import layout

RESULTS = ".volery-results"
"""Inside a saved checkpoint, this holds what the rank had in `$VOLERY_RESULTS_DIR`."""
START_FOLDER = ".volery-start-folder"
"""And this holds the results that it had in its scratch folder."""
REMOVED = ".volery-removed"
"""This has an empty file for each sent file that the rank had removed or renamed."""
LEFT_OUT = ".volery-left-out"
"""This is there if some of those could not be saved."""

_STEP_BYTES = 4 * limits.MIB
_SHARE_THREADS = ThreadPoolExecutor(16, "share")


class Extras(NamedTuple):
    """What a checkpoint holds besides the checkpoint folder."""

    has_results: bool
    unasked_bytes: int


class InStore:
    """The store clears old ones by itself."""

    def __init__(self, link: StoreLink, assignment: Assignment) -> None:
        self._link = link
        self._assignment = assignment

    async def commit(self, files: list[Found], number: int, extras: Extras) -> None:
        try:
            blob = await pack(files)
        except VoleryError as error:
            hint = "; give the job a checkpoint_dir" if error.code == "too_large" else ""
            raise VoleryError(error.code, error.message + hint) from None
        await upload(
            self._link, blob, BlobKind.CHECKPOINT, number, unasked_bytes=extras.unasked_bytes
        )
        ref = checkpoint_name(self._assignment.key, number, blob.digest)
        await _log(self._link, self._assignment, number, ref, extras.has_results)

    async def restore(self, ref: str, folder: Path) -> None:
        download = await Download.open(self._link, BlobKind.CHECKPOINT, ref, _digest_in(ref))
        await unpack(download.chunks(), folder)


class InFolder:
    """Each checkpoint is one file, in a folder that only its task has."""

    def __init__(self, link: StoreLink, assignment: Assignment, shelf: Path) -> None:
        self._link = link
        self._assignment = assignment
        self._shelf = shelf

    async def commit(self, files: list[Found], number: int, extras: Extras) -> None:
        stream = await off_loop(Stream, files, None)
        given_up = threading.Event()
        try:
            ref = await on_share(self._write, stream, number, given_up)
        finally:
            given_up.set()
        # Listed before the commit is accepted, so none of these is from a later attempt.
        earlier = await on_share(os.listdir, self._shelf)
        committed = await _log(self._link, self._assignment, number, ref, extras.has_results)
        for name in set(earlier).difference(committed.kept):
            if name.split(".")[1:2] == [str(self._assignment.rank)]:
                await on_share(remove, self._shelf / name)

    async def restore(self, ref: str, folder: Path) -> None:
        path, digest = self._shelf / os.path.basename(ref), hashlib.sha256()

        def read(offset: int) -> bytes:
            with open(path, "rb", opener=warily) as file:
                digest.update(data := os.pread(file.fileno(), _STEP_BYTES, offset))
            return data

        async def chunks() -> AsyncGenerator[bytes, None]:
            offset = 0
            while chunk := await on_share(read, offset):
                offset += len(chunk)
                yield chunk

        if not await on_share(self._shelf.is_dir):  # The fault is this node's, so the refs stay.
            raise VoleryError("unavailable", f"there is no {self._shelf}; is it mounted?")
        if not await on_share(path.is_file):
            raise VoleryError("not_found", f"{path} is gone")
        await unpack(chunks(), folder)
        if digest.hexdigest() != _digest_in(ref):
            raise damaged(f"{path} does not match its hash")

    def _write(self, stream: Stream, number: int, given_up: threading.Event) -> str:
        """The file takes its ref as its name once it is all on the disk."""
        key, digest = self._assignment.key, hashlib.sha256()
        partial = self._shelf / checkpoint_name(key, number, "partial")
        self._shelf.mkdir(0o700, parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                for data in map(stream.read, range(len(stream.sizes))):
                    if given_up.is_set():
                        raise InterruptedError
                    digest.update(data)
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
            path = partial.replace(self._shelf / checkpoint_name(key, number, digest.hexdigest()))
        finally:
            partial.unlink(missing_ok=True)
        for folder in path.parents[:3]:
            _sync(folder)
        return path.name


async def on_share(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """A share can hang. So it has threads of its own, and a cancelled caller waits for none."""
    threads = chosen_threads() or _SHARE_THREADS
    return await asyncio.wrap_future(threads.submit(work, *args, **kwargs))


def put_results_back(folder: Path, are_own: bool) -> set[str]:
    """Move the results out of a restored checkpoint, and return which of its parts were there.

    A rank that starts from rank 0's checkpoint does not get rank 0's results.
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


def remove_all_but(kept: list[str], shelf: Path) -> None:
    for name in set(os.listdir(shelf)).difference(kept):
        remove(shelf / name)


def _digest_in(ref: str) -> str:
    return ref.rpartition(".")[2]


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


async def _log(
    link: StoreLink, assignment: Assignment, number: int, ref: str, has_results: bool
) -> Committed:
    token, rank = assignment.token, assignment.rank
    commit = Commit(token=token, rank=rank, number=number, ref=ref, has_results=has_results)
    return await link.ask(verbs.COMMIT, commit)
