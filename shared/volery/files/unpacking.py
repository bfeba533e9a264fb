"""Turns a blob back into files, in an empty folder that nothing else writes to meanwhile."""

import contextlib
import os
import stat
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import BinaryIO

from volery import limits
from volery.files.attributes import apply_attributes
from volery.files.blobs import off_loop
from volery.files.listing import Entry, damaged, decode_listing


async def unpack(chunks: AsyncGenerator[bytes, None], folder: Path) -> list[Entry]:
    """Return what was made. After a failure, the folder is the caller's to clear."""
    with contextlib.closing(Unpacker(folder)) as unpacker:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await off_loop(unpacker.feed, chunk)
        return await off_loop(unpacker.finish)


def unpack_whole(blob: bytes, folder: Path) -> list[Entry]:
    with contextlib.closing(Unpacker(folder)) as unpacker:
        unpacker.feed(blob)
        return unpacker.finish()


def create(entry: Entry, folder: Path) -> BinaryIO | None:
    """A file comes back open. Each call fails if the name is taken, so no link is followed."""
    path = os.path.join(folder, entry.path)
    if entry.kind == "folder":
        os.mkdir(path)
    elif entry.kind == "link":
        os.symlink(entry.target, path)
    else:
        mode = 0o777 if entry.kind == "program" else 0o666
        if entry.mode is not None:
            mode = 0o600  # It is private until it gets its own mode.
        return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
    return None


def remove(path: Path) -> None:
    """Remove all that can be at `path`, however deep or read-only.

    No link is followed, even if it is put there meanwhile, so root may use this on anyone's files.
    """
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
            return
        with _opened(path, None) as top:
            folders = _thin_out(top, top)
            for name in folders:
                with contextlib.suppress(OSError):
                    with _opened(name, top) as inner:
                        folders += _thin_out(inner, top)
                    os.rmdir(name, dir_fd=top)
        path.rmdir()


def _thin_out(folder: int, top: int) -> list[str]:
    """Remove its files, and move its folders to the top, so that no depth is too great."""
    raised = []
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            try:
                os.unlink(name, dir_fd=folder)
            except IsADirectoryError:
                with _opened(name, folder):  # A read-only folder cannot be moved.
                    os.rename(name, new := os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
                raised.append(new)
    return raised


@contextlib.contextmanager
def _opened(name: str | Path, parent: int | None) -> Iterator[int]:
    """A real folder, made writable."""
    flags = os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        folder = os.open(name, os.O_RDONLY | flags, dir_fd=parent)
    except PermissionError:  # It is not even readable. Root never comes here.
        os.chmod(name, 0o700, dir_fd=parent)
        folder = os.open(name, os.O_RDONLY | flags, dir_fd=parent)
    try:
        if ~os.fstat(folder).st_mode & 0o700:
            os.fchmod(folder, 0o700)
        yield folder
    finally:
        os.close(folder)


class Unpacker:
    """Is fed the chunks in order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listing = bytearray()
        self._entries: list[Entry] | None = None
        self._awaited: deque[Entry] = deque()
        self._file: BinaryIO | None = None
        self._lacking = 0

    def feed(self, chunk: bytes) -> None:
        if self._entries is None:
            line, is_whole, chunk = chunk.partition(b"\n")
            self._listing += line
            if len(self._listing) > limits.LISTING_BYTES:
                raise damaged("its list of files has no end")
            if not is_whole:
                return
            self._entries = decode_listing(bytes(self._listing))
            self._listing.clear()
            self._awaited.extend(self._entries)
        data = memoryview(chunk)
        while self._file or self._awaited:
            if not self._file:
                entry = self._awaited.popleft()
                self._file, self._lacking = create(entry, self._folder), entry.size
                continue
            written = self._file.write(data[: self._lacking])
            data, self._lacking = data[written:], self._lacking - written
            if self._lacking:
                return
            self.close()
        if data:
            raise damaged("it is longer than its list of files says")

    def finish(self) -> list[Entry]:
        if self._entries is None or self._file:
            raise damaged("it ends early")
        apply_attributes(self._entries, self._folder)
        return self._entries

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
