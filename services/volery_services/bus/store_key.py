"""Reads and checks the key with which a server encrypts its store."""

import hashlib
import re
from pathlib import Path

from volery.errors import VoleryError
from volery.transport.home import write_private

VARIABLE = "VOLERY_STORE_KEY"
"""The server gets the key in this variable, so that it is not written beside the store."""

_KEY = re.compile(r"[A-Za-z0-9+/=_-]{32,1024}")


def digest_file(store: Path) -> Path:
    """Return the file that holds a digest of the store's key. `server.sh` checks it too."""
    return store.with_suffix(".sealed")


def checked_key(store: Path, file: Path | None) -> str | None:
    """Return the key in `file`, and raise if the store holds data under another key or none."""
    # With a wrong key or none, nats-server would start with an empty store.
    key = _read(file) if file else None
    path = digest_file(store)
    digest = hashlib.sha256(f"volery store {key}".encode()).hexdigest() if key else ""
    recorded = path.read_text() if path.exists() else ""
    if digest != recorded:
        if any(store.glob("jetstream/*/streams/*")):
            state = "encrypted with another key" if recorded else "not encrypted"
            remedy = "undo that choice; to change keys, back up and restore into an empty store"
            raise VoleryError("conflict", f"--store-key: {store} is {state}; {remedy}")
        write_private(path, digest.encode())
    return key


def _read(path: Path) -> str:
    try:
        key = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise VoleryError("invalid", f"--store-key: cannot read {path}: {error.strerror}") from None
    if not _KEY.fullmatch(key):
        message = f"--store-key: {path} must hold one line such as `openssl rand -hex 32` prints"
        raise VoleryError("invalid", message)
    return key
