"""Saves and restores a rank's checkpoints, in the store or in a folder that the nodes share.

A checkpoint counts once the scheduler has logged its ref, which is asked for only when all of it
is saved. The ref holds its hash, so one that has changed since is never restored.
"""

import contextlib
import hashlib
import os
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import NamedTuple, Self

from volery import limits
from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.files.listing import damaged
from volery.files.messages import Kind
from volery.files.packing import Stream, everything_in, pack
from volery.files.parcels import off_loop
from volery.files.transfer import Download, upload
from volery.files.unpacking import remove, unpack
from volery.protocol import Assignment, Commit, Committed


class Ref(NamedTuple):
    name: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, digest = text.partition(":")
        return cls(name, digest)

    def __str__(self) -> str:
        return f"{self.name}:{self.digest}"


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
        ref = Ref(f"{self._assignment.key}.{number}", parcel.digest)
        await _log(self._link, self._assignment, number, ref)

    async def restore(self, ref: Ref, folder: Path) -> None:
        download = await Download.open(self._link, Kind.CHECKPOINT, ref.name, ref.digest)
        await unpack(download.chunks(), folder)


class InFolder:
    """Each checkpoint is one file, in a folder that only its task has."""

    def __init__(self, link: StoreLink, assignment: Assignment, shelf: Path) -> None:
        self._link = link
        self._assignment = assignment
        self._shelf = shelf

    async def commit(self, folder: Path, number: int) -> None:
        name = f"{self._assignment.key}.{number}"
        stream = await off_loop(Stream, everything_in(folder), None)
        await off_loop(self._shelf.mkdir, 0o700, parents=True, exist_ok=True)
        # Listed before the commit is accepted, so none of these is from a later attempt.
        earlier = await off_loop(lambda: list(self._shelf.glob(f"*.{self._assignment.rank}.*")))
        ref = Ref(name, await self._write(stream, self._shelf / name))
        committed = await _log(self._link, self._assignment, number, ref)
        kept = {name, *(Ref.parse(text).name for text in committed.kept)}
        for path in earlier:
            if path.name not in kept and path.name.split(".")[1] == str(self._assignment.rank):
                await off_loop(remove, path)

    async def restore(self, ref: Ref, folder: Path) -> None:
        path, digest = self._shelf / os.path.basename(ref.name), hashlib.sha256()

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
        if digest.hexdigest() != ref.digest:
            raise damaged(f"{path} does not match its hash")

    async def _write(self, stream: Stream, path: Path) -> str:
        """Under another name first: a commit that is repeated must not spoil the one it repeats."""
        partial, digest = path.with_name(f"{path.name}.partial"), hashlib.sha256()

        def write(number: int) -> None:
            digest.update(data := stream.read(number))
            file.write(data)

        def settle() -> None:
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
            for folder in path.parents[:3]:
                _sync(folder)

        try:
            with await off_loop(partial.open, "wb") as file:
                for number in range(len(stream.sizes)):
                    await off_loop(write, number)
                await off_loop(settle)
        finally:
            await off_loop(partial.unlink, missing_ok=True)
        return digest.hexdigest()


def clear_shelf(shelf: Path) -> None:
    """Remove a task's checkpoints, and the job's folder with the last of them."""
    remove(shelf)
    with contextlib.suppress(OSError):
        shelf.parent.rmdir()


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


async def _log(link: StoreLink, assignment: Assignment, number: int, ref: Ref) -> Committed:
    commit = Commit(token=assignment.token, rank=assignment.rank, number=number, ref=str(ref))
    return await link.ask(Commit.kind, commit, Committed)
