"""Unpacks a blob into an empty folder, which nothing else may write to meanwhile."""

import contextlib
import os
import stat
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from volery import limits
from volery.files.blobs import off_loop
from volery.files.listing import Entry, damaged, decode_listing


async def unpack(chunks: AsyncGenerator[bytes, None], folder: Path) -> list[Entry]:
    """Unpack `chunks` into `folder` and return the entries. On failure, the caller cleans up."""
    with contextlib.closing(Unpacker(folder)) as unpacker:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await off_loop(unpacker.feed, chunk)
                del chunk  # Many downloads may wait for their next chunk.
        return await off_loop(unpacker.finish)


def unpack_whole(blob: bytes, folder: Path) -> list[Entry]:
    with contextlib.closing(Unpacker(folder)) as unpacker:
        unpacker.feed(blob)
        return unpacker.finish()


def create(entry: Entry, folder: Path) -> BinaryIO | None:
    """Create an entry, and return it open if it is a file. Fail if the path exists at all."""
    path = os.path.join(folder, entry.path)
    if entry.kind == "folder":
        os.mkdir(path)
    elif entry.kind == "link":
        os.symlink(entry.target, path)
    else:
        mode = 0o777 if entry.kind == "program" else 0o666
        if entry.mode is not None:
            mode = 0o600  # Keep it private until `apply_attributes` sets its mode.
        return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
    return None


def apply_attributes(entries: Iterable[Entry], folder: Path) -> None:
    """Set the entries' modes and times. Call it last: creating a file changes its folder's time.

    The entries must have just been created, so that no path leads through a link. A folder stays
    accessible to its owner, who has to move it and later remove it.
    """
    for entry in entries:
        if entry.mode is not None and entry.mtime_ns is not None:
            path = os.path.join(folder, entry.path)
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
            os.chmod(path, entry.mode | (stat.S_IRWXU if entry.kind == "folder" else 0))


def remove(path: Path) -> None:
    """Remove the file or tree at `path` as far as possible, however deep or read-only it is.

    No link is followed, even one that appears meanwhile, so root may use this on anyone's files.
    """
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
            return
        with _open_folder(path, None) as top:
            folders = _flatten(top, top)
            for name in folders:
                with contextlib.suppress(OSError):
                    with _open_folder(name, top) as inner:
                        folders += _flatten(inner, top)
                    os.rmdir(name, dir_fd=top)
        path.rmdir()


def _flatten(folder: int, top: int) -> list[str]:
    """Delete a folder's files, and move its subfolders into `top`. Return their new names there."""
    moved = []
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            try:
                os.unlink(name, dir_fd=folder)
            except IsADirectoryError:
                with _open_folder(name, folder):  # A read-only folder cannot be moved.
                    os.rename(name, new := os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
                moved.append(new)
    return moved


@contextlib.contextmanager
def _open_folder(name: str | Path, parent: int | None) -> Iterator[int]:
    """Open a folder without following a link, make it writable, and yield its descriptor."""
    flags = os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        folder = os.open(name, os.O_RDONLY | flags, dir_fd=parent)
    except PermissionError:  # The folder is unreadable, which cannot happen to root.
        os.chmod(name, 0o700, dir_fd=parent)
        folder = os.open(name, os.O_RDONLY | flags, dir_fd=parent)
    try:
        if ~os.fstat(folder).st_mode & 0o700:
            os.fchmod(folder, 0o700)
        yield folder
    finally:
        os.close(folder)


class Unpacker:
    """Writes a blob's files as its chunks are passed to `feed`, in order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listing = bytearray()
        self._entries: list[Entry] | None = None
        self._pending: deque[Entry] = deque()
        self._file: BinaryIO | None = None
        self._bytes_left = 0

    def feed(self, chunk: bytes) -> None:
        if self._entries is None:
            line, is_complete, chunk = chunk.partition(b"\n")
            self._listing += line
            if len(self._listing) > limits.LISTING_BYTES:
                raise damaged("its list of files has no end")
            if not is_complete:
                return
            self._entries = decode_listing(bytes(self._listing))
            self._listing.clear()
            self._pending.extend(self._entries)
        data = memoryview(chunk)
        while self._file or self._pending:
            if not self._file:
                entry = self._pending.popleft()
                self._file, self._bytes_left = create(entry, self._folder), entry.size
                continue
            written = self._file.write(data[: self._bytes_left])
            data, self._bytes_left = data[written:], self._bytes_left - written
            if self._bytes_left:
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
