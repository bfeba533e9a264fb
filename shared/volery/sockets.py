"""Reaches Unix sockets whose paths are too long for a socket address."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def short_path(path: "str | os.PathLike[str]") -> Iterator[str]:
    """Yield a short alias of `path`, since a socket address is limited to 107 bytes."""
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
