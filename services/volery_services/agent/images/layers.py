"""Measures what an image's layers would take on disk, before any of them is unpacked.

It runs as a helper command with only the standard library, since a layer can be made to take any
amount of time or memory to read.
"""

import gzip
import resource
import sys
import tarfile
from collections.abc import Iterator

from volery_services.agent.keeper import rights

_BLOCK_BYTES = 4096
_MEMORY_BYTES = 1 << 30
_PADDING_BYTES = 16 << 20


def main(account: str, most: str, *layers: str) -> None:
    """Print the layers' size, or a size over `most` as soon as it is known to be that large."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    if account:  # The job's account may be unable to read our Python, so we change to it only now.
        uid, gid = map(int, account.split(":"))
        rights.drop_in_process((uid, gid, ()), None)
    try:
        sys.stdout.write(str(measure(list(layers), int(most))))
    except Exception as error:
        sys.exit(f"a layer is no valid archive: {error or type(error).__name__}")


def measure(layers: list[str], most: int) -> int:
    total = _BLOCK_BYTES
    for layer in layers:
        for size in _sizes_in(layer):
            if (total := total + size) > most:
                return total
    return total


def _sizes_in(layer: str) -> Iterator[int]:
    """Yield the space of each file, and of each folder that unpacking would have to create."""
    folders: set[str] = set()
    with gzip.open(layer) as stream:
        if not stream.peek(1):
            return
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                name = member.name.removeprefix("./")
                folder = name if member.isdir() else name.rpartition("/")[0]
                while folder and folder not in folders:
                    folders.add(folder)
                    folder = folder.rpartition("/")[0]
                    yield _BLOCK_BYTES
                attributes = member.offset_data - member.offset - tarfile.BLOCKSIZE
                blocks = -(-(max(member.size, 0) + attributes) // _BLOCK_BYTES)
                yield _BLOCK_BYTES * max(blocks, not member.isdir())
        # `tarfile` stops without an error at a header that it cannot read, where umoci may go on.
        if (rest := stream.read(_PADDING_BYTES)).count(0) < len(rest) or stream.read(1):
            raise ValueError("there is more after its end")
