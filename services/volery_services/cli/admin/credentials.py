"""Writes out the credentials that an admin has created, and waits until they work."""

import asyncio
import os
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from volery.errors import VoleryError
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery_services.cli.terminal import say

_LOGIN_TIMEOUT_S = 60
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.2, 1.0


def print_credential(credential: Credential) -> None:
    if stat.S_ISREG((status := os.fstat(1)).st_mode) and status.st_uid == os.getuid():
        os.fchmod(1, 0o600)  # A shell's `>` creates the file readable by others.
    print(credential.as_json(), flush=True)


class CredentialWriter:
    """Writes new credentials to the file or folder `to`, or else to standard output.

    It checks the destination when it is created, since a password that cannot be written is lost.
    """

    def __init__(
        self, own: Credential, url: str | None, to: Path | None, logins: Mapping[str, str]
    ) -> None:
        self._own = own
        self._url = own.at(url).url
        self._to = to
        self._latest = own
        if len(logins) > 1 and not (to and to.is_dir()):
            raise VoleryError("invalid", "--to: several credentials need a folder that exists")
        if to and not os.access(folder := to if to.is_dir() else to.parent, os.W_OK):
            raise VoleryError("invalid", f"--to: cannot write in {folder}")
        for name, login in logins.items():
            if (
                (path := self._path(name))
                and os.path.lexists(path)
                and not _is_credential_of(login, path)
            ):
                raise VoleryError("invalid", f"--to: {path} exists, and is not {name}'s credential")

    def _path(self, name: str) -> Path | None:
        if self._to and self._to.is_dir():
            return self._to / f"{quote(name, safe='')}.json"
        return self._to

    def write(self, name: str, login: str, password: str) -> None:
        self._latest = Credential(url=self._url, user=login, password=password, ca=self._own.ca)
        if path := self._path(name):
            self._latest.write(path)
        else:
            print_credential(self._latest)

    async def wait_until_login_works(self) -> None:
        """Wait until every server that answers accepts the last credential, and so all of them."""
        give_up_at, pause_s = time.monotonic() + _LOGIN_TIMEOUT_S, _FIRST_PAUSE_S
        while True:
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
            tries = (_login_error(self._latest.at(url)) for url in self._own.servers)
            errors = await asyncio.gather(*tries)
            # A large server does not answer while it reloads, so one must accept the login.
            refusal = next((e for e in errors if e and e.code != "unavailable"), None)
            if not refusal and None in errors:
                break
            if time.monotonic() > give_up_at:
                cause = f"{refusal}; does its follower run?" if refusal else errors[0]
                raise VoleryError("timeout", f"the credential was recorded, but {cause}")
        if not self._latest.uses_tls:
            say("it works on this machine only; for others, see `volery init --advertise HOST`")


def _is_credential_of(login: str, path: Path) -> bool:
    try:
        return path.is_file() and not path.is_symlink() and Credential.read(path).user == login
    except VoleryError:
        return False


async def _login_error(credential: Credential) -> VoleryError | None:
    try:
        await (await Bus.connect(credential)).close()
    except VoleryError as error:
        return error
    return None
