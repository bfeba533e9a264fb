"""Finds the home, the folder with a machine's state and settings, and reads credentials."""

import contextlib
import hmac
import ipaddress
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, ValidationError

from volery import limits
from volery.errors import VoleryError
from volery.messages import subjects
from volery.wire import Message

CLIENT_CREDENTIAL = "client.json"
AGENT_CREDENTIAL = "agent.json"
SERVICE_CREDENTIAL = "service.json"

_REMEDIES = {
    CLIENT_CREDENTIAL: "run `volery init`, or `volery connect FILE`",
    AGENT_CREDENTIAL: "run `volery join FILE`, or on the head `volery init --shared-agent`",
    SERVICE_CREDENTIAL: "run this on the head, or make this machine one with `volery init`",
}


def find_home() -> Path:
    """Return `$VOLERY_HOME`, or else the user's data folder."""
    if chosen := os.environ.get("VOLERY_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("volery")


def credential_file(name: str, home: Path | None = None) -> Path:
    """Return the path in `$VOLERY_CREDENTIALS`, where deployments mount secrets, or in the home."""
    if mounted := os.environ.get("VOLERY_CREDENTIALS"):
        return Path(mounted).expanduser().absolute() / name
    return (home or find_home()) / name


def write_private(path: Path, content: bytes) -> None:
    """Replace a file atomically with one that only its owner can read."""
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, remedy: str = "") -> Iterator[BinaryIO]:
    """Yield a private temporary file, which is synced and replaces `path` if the block succeeds."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise VoleryError("invalid", f"{path} is not a plain file, so it is not replaced{remedy}")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(".partial", f"{path.name:.50}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def is_loopback(host: str) -> bool:
    """Return whether the host is literally loopback. Names are not resolved, as DNS can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bus_addresses(url: str) -> str:
    """Validate a list of server URLs. Errors never quote it, since it may hold a password."""
    for server in url.split(","):
        if "@" in server:
            raise ValueError("must not hold a user name or a password")
        try:
            parts = urlsplit(server.strip())
            is_valid = parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError("is not a bus address like nats://host:port or tls://host:port")
    return url


class Credential(Message):
    """The bus's address and a login for it. `url` may list several servers, with commas."""

    model_config = ConfigDict(hide_input_in_errors=True)

    url: Annotated[str, AfterValidator(_bus_addresses)]
    user: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
    password: Annotated[str, Field(pattern=r"^[!-~]+$")] = Field(repr=False)
    ca: str | None = Field(None, repr=False)
    """The bus's certificate authority, in PEM. Without one, the system's are trusted."""
    admin: str | None = None
    """Only in the services' credential: the name of the first admin, who is not in the log."""
    secrets_key: Annotated[str, Field(min_length=32)] | None = Field(None, repr=False)
    """Only in the services' credential: the key that encrypts users' secrets."""
    _file: Path | None = PrivateAttr(None)

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.url.split(",")]

    @property
    def node(self) -> str | None:
        """The node that this credential belongs to, or None for any other login."""
        return subjects.node_of_login(self.user)

    @property
    def key_for_secrets(self) -> str:
        """The `secrets_key`. Heads whose file has none agree on one that the password gives."""
        return self.secrets_key or hmac.digest(self.password.encode(), b"secrets", "sha256").hex()

    @property
    def uses_tls(self) -> bool:
        """Whether TLS is required, which it is for everything but plain `nats://` on loopback."""
        urls = map(urlsplit, self.servers)
        return bool(self.ca) or any(
            url.scheme == "tls" or not is_loopback(url.hostname or "") for url in urls
        )

    @classmethod
    def parse(cls, file: BinaryIO, source: object) -> Self:
        content = file.read(limits.CREDENTIAL_BYTES)
        try:
            return cls.model_validate_json(content.decode("utf-8-sig"))
        except ValidationError as error:
            raise VoleryError.from_validation(error, source) from None
        except UnicodeError:
            raise VoleryError("invalid", f"{source} is not UTF-8 text; save it as UTF-8") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                credential = cls.parse(file, path)
        except FileNotFoundError:
            remedy = _REMEDIES.get(path.name, "run `volery init`")
            message = f"no cluster is configured: {path} is missing; {remedy}"
            raise VoleryError("not_found", message) from None
        except OSError as error:
            raise VoleryError("invalid", f"cannot read {path}: {error.strerror}") from None
        credential._file = path
        return credential

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a credential to connect with: `$VOLERY_URL` overrides its address."""
        return cls.read(path).at(os.environ.get("VOLERY_URL"), "$VOLERY_URL")

    def at(self, url: str | None, source: str = "--url") -> Self:
        """Return the same login with `url` as its address, if given. Errors name the `source`."""
        try:
            return self.model_copy(update={"url": _bus_addresses(url)}) if url else self
        except ValueError as error:
            raise VoleryError("invalid", f"{source} {error}") from None

    def refreshed(self) -> Self:
        """Return this credential with the password and the CA that its file holds now."""
        with contextlib.suppress(VoleryError):
            if self._file and (now := self.read(self._file)).user == self.user:
                return self.model_copy(update={"password": now.password, "ca": now.ca})
        return self

    def as_json(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True)

    def write(self, path: Path) -> None:
        write_private(path, self.as_json().encode() + b"\n")
