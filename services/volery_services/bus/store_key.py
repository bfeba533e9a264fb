"""The key with which a server encrypts its store."""

import hashlib
import re
from pathlib import Path

from volery.errors import VoleryError
from volery.transport.home import write_private

VARIABLE = "VOLERY_STORE_KEY"
"""How the server gets it, so that it lies nowhere beside the store."""

_KEY = re.compile(r"[A-Za-z0-9+/=_-]{32,1024}")


def seal_of(store: Path) -> Path:
    """It holds a digest of the store's key, which `server.sh` checks too."""
    return store.with_suffix(".sealed")


def fitting(store: Path, file: Path | None) -> str | None:
    """Checked first: with a wrong key or none, nats-server would start on an empty store."""
    key = _read(file) if file else None
    seal = seal_of(store)
    digest = hashlib.sha256(f"volery store {key}".encode()).hexdigest() if key else ""
    sealed = seal.read_text() if seal.exists() else ""
    if digest != sealed:
        if any(store.glob("jetstream/*/streams/*")):
            state = "encrypted with another key" if sealed else "not encrypted"
            remedy = "undo that choice; to change keys, back up and restore into an empty store"
            raise VoleryError("conflict", f"--store-key: {store} is {state}; {remedy}")
        write_private(seal, digest.encode())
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
