"""Saves and restores a rank's checkpoints, in the store or in a folder that the nodes share.

A checkpoint counts once the scheduler has logged its ref, which is asked for only when all of it
is saved. The ref holds its hash, so one that has changed since is never restored.
"""

import contextlib
import hashlib
import os
from collections.abc import AsyncGenerator
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.files.listing import damaged
from volery.files.messages import Kind, checkpoint_name
from volery.files.packing import Stream, everything_in, pack
from volery.files.parcels import off_loop
from volery.files.transfer import Download, upload
from volery.files.unpacking import remove, unpack
from volery.protocol import Assignment, Commit, Committed


class InStore:
    """The store clears old ones by itself."""

    def __init__(self, link: StoreLink, assignment: Assignment) -> None:
        self._link = link
        self._assignment = assignment

    async def commit(self, folder: Path, number: int) -> None:
        try:
            parcel = await pack(everything_in(folder))
        except VoleryError as error:
            hint = "; give the job a checkpoint_dir" if error.code == "too_large" else ""
            raise VoleryError(error.code, error.message + hint) from None
        await upload(self._link, parcel, Kind.CHECKPOINT, number)
        ref = checkpoint_name(self._assignment.key, number, parcel.digest)
        await _log(self._link, self._assignment, number, ref)

    async def restore(self, ref: str, folder: Path) -> None:
        download = await Download.open(self._link, Kind.CHECKPOINT, ref, _digest_in(ref))
        await unpack(download.chunks(), folder)


class InFolder:
    """Each checkpoint is one file, in a folder that only its task has."""

    def __init__(self, link: StoreLink, assignment: Assignment, shelf: Path) -> None:
        self._link = link
        self._assignment = assignment
        self._shelf = shelf

    async def commit(self, folder: Path, number: int) -> None:
        stream = await off_loop(Stream, everything_in(folder), None)
        await off_loop(self._shelf.mkdir, 0o700, parents=True, exist_ok=True)
        # Listed before the commit is accepted, so none of these is from a later attempt.
        earlier = await off_loop(os.listdir, self._shelf)
        ref = await self._write(stream, number)
        committed = await _log(self._link, self._assignment, number, ref)
        for name in set(earlier).difference(committed.kept):
            if name.split(".")[1:2] == [str(self._assignment.rank)]:
                await off_loop(remove, self._shelf / name)

    async def restore(self, ref: str, folder: Path) -> None:
        path, digest = self._shelf / os.path.basename(ref), hashlib.sha256()

        async def chunks() -> AsyncGenerator[bytes, None]:
            def read() -> bytes:
                digest.update(data := file.read(4 * limits.MIB))
                return data

            with await off_loop(path.open, "rb") as file:
                while chunk := await off_loop(read):
                    yield chunk

        if not await off_loop(path.is_file):
            raise VoleryError("not_found", f"{path} is gone")
        await unpack(chunks(), folder)
        if digest.hexdigest() != _digest_in(ref):
            raise damaged(f"{path} does not match its hash")

    async def _write(self, stream: Stream, number: int) -> str:
        """The file takes its ref as its name once it is all on the disk."""
        key, digest = self._assignment.key, hashlib.sha256()
        partial = self._shelf / checkpoint_name(key, number, "partial")

        def write(place: int) -> None:
            digest.update(data := stream.read(place))
            file.write(data)

        def settle() -> str:
            file.flush()
            os.fsync(file.fileno())
            path = partial.replace(self._shelf / checkpoint_name(key, number, digest.hexdigest()))
            for folder in path.parents[:3]:
                _sync(folder)
            return path.name

        try:
            with await off_loop(partial.open, "wb") as file:
                for place in range(len(stream.sizes)):
                    await off_loop(write, place)
                return await off_loop(settle)
        finally:
            await off_loop(partial.unlink, missing_ok=True)


def clear_shelf(shelf: Path) -> None:
    """Remove a task's checkpoints, and the job's folder with the last of them."""
    remove(shelf)
    with contextlib.suppress(OSError):
        shelf.parent.rmdir()


def _digest_in(ref: str) -> str:
    return ref.rpartition(".")[2]


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


async def _log(link: StoreLink, assignment: Assignment, number: int, ref: str) -> Committed:
    commit = Commit(token=assignment.token, rank=assignment.rank, number=number, ref=ref)
    return await link.ask(Commit.kind, commit, Committed)
