"""Puts a fetched nats-server where Volery will find it."""

import os
import tempfile
from pathlib import Path

from volery.errors import VoleryError
from volery.transport.bus import Version, format_version
from volery_services.bus.program import NAME, own_folders, version_of
from volery_services.bus.versions import OLDEST_CURRENT


def default_folder() -> Path:
    """Return the virtual environment's folder if we may write there, or else the user's own."""
    *shared, personal = own_folders()
    for folder in shared:
        if os.access(folder, os.W_OK):
            return folder
        if (folder / NAME).exists():
            cause = f"{folder / NAME} would still be used, and you may not replace it"
            raise VoleryError("denied", f"{cause}; run this command as its owner")
    # The parent is also the default home, which must be private before it gets credentials.
    personal.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return personal


def place(program: bytes, path: Path) -> Version:
    """Write the program to `path` in one step, once it has proved to run and to be current.

    A server that is running from that path carries on, and a failure leaves the path as it was.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(prefix=f".{NAME}-", dir=path.parent)
    draft = Path(name)
    try:
        with open(descriptor, "wb") as file:
            file.write(program)
            file.flush()
            os.fsync(descriptor)
        draft.chmod(0o755)
        if (version := version_of(draft)) < OLDEST_CURRENT:
            raise VoleryError("failed", f"it has only {NAME} {format_version(version)}")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return version
