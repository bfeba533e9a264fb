"""Fetches the official release of nats-server, and checks it against a pinned checksum."""

import hashlib
import http.client
import io
import platform
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

from volery import limits
from volery.errors import VoleryError

VERSION = "2.15.3"
"""The pinned version of nats-server, which Compose and Helm run too."""

# These come from the Dockerfile of the official image, in nats-io/nats-docker. They are also
# published as SHA256SUMS with each release.
SHA256 = {
    "amd64": "32e18c1e78d7ef4f86e483070eef3abb2647c3d4d67e29668077c7ad81da0797",
    "arm64": "4a2088b3ec7103bf79d6484f55e80ab5d10204811d9ae6f7a33e8544d98dd45d",
    "ppc64le": "42177527c9c647ae79350422e62f9006942c0b09c3146940d0518e3e77b80e61",
    "s390x": "2e4e626413ed55df226e03e60d36db706224cc871dfe45ad5d495a27570ea542",
}
DOWNLOADS = "https://github.com/nats-io/nats-server/releases/download"

_GO_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
_TIMEOUT_S = 30
_MAX_BYTES = 64 * limits.MIB
"""A real archive has under a fifth of this size. One that is cut off here fails the checksum."""


def architecture() -> str:
    """Return the release's name for this machine's processor. Raise if no checksum is pinned."""
    system, machine = platform.system(), platform.machine()
    if system != "Linux" or (name := _GO_NAMES.get(machine, machine)) not in SHA256:
        message = f"no release is pinned for {system} on {machine}; put a nats-server on PATH"
        raise VoleryError("not_found", message)
    return name


def fetch(copy: str | None = None) -> bytes:
    """Return the program. `copy` is a file or a URL to read instead of the official archive."""
    name = f"nats-server-v{VERSION}-linux-{architecture()}"
    archive = _read(copy or f"{DOWNLOADS}/v{VERSION}/{name}.tar.gz", f"{name}.tar.gz")
    found, pinned = hashlib.sha256(archive).hexdigest(), SHA256[architecture()]
    if found != pinned:
        message = f"the archive is not {name}.tar.gz: its SHA-256 is {found}, and not {pinned}"
        raise VoleryError("damaged", message)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if Path(member.name).name == "nats-server" and (file := tar.extractfile(member)):
                return file.read()
    raise VoleryError("damaged", f"{name}.tar.gz holds no nats-server")


def _read(source: str, name: str) -> bytes:
    """Read a file or a URL. Errors give `name` rather than the URL, which may hold a token."""
    try:
        if source.startswith(("http://", "https://")):
            with urllib.request.urlopen(source, timeout=_TIMEOUT_S) as answer:
                return bytes(answer.read(_MAX_BYTES))
        with open(source, "rb") as file:
            return file.read(_MAX_BYTES)
    except (http.client.InvalidURL, ValueError):
        message = "--archive: give a file, or a URL with no user name or password"
        raise VoleryError("invalid", message) from None
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if type(error) is urllib.error.URLError else error
        raise VoleryError("unavailable", f"cannot get {name}: {cause}") from None
