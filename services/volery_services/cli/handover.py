"""Hands new credentials to the admin who asked for them, and sees that they work."""

import asyncio
import os
import stat
import time
from pathlib import Path
from urllib.parse import quote

from volery.bus import Bus
from volery.errors import VoleryError
from volery.home import Credential

_ADMITTED_S = 60
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


def print_credential(credential: Credential) -> None:
    if stat.S_ISREG((status := os.fstat(1)).st_mode) and status.st_uid == os.getuid():
        os.fchmod(1, 0o600)  # A shell makes the file as readable as any other.
    print(credential.as_json(), flush=True)


class Handover:
    """What can be refused is refused here at once, since a password is shown only one time."""

    def __init__(self, own: Credential, url: str | None, out: Path | None, count: int) -> None:
        self._own = own
        self._url = own.at(url).url
        self._out = out
        self._latest = own
        if count > 1 and not (out and out.is_dir()):
            raise VoleryError("invalid", "--out: several credentials need a folder that exists")
        if out and not out.is_dir() and (out.is_symlink() or (out.exists() and not out.is_file())):
            raise VoleryError("invalid", f"--out: {out} is not a plain file")
        if out and not os.access(folder := out if out.is_dir() else out.parent, os.W_OK):
            raise VoleryError("invalid", f"--out: cannot write in {folder}")

    def give(self, name: str, login: str, password: str) -> None:
        self._latest = Credential(url=self._url, user=login, password=password, ca=self._own.ca)
        if not self._out:
            print_credential(self._latest)
        elif self._out.is_dir():
            self._latest.write(self._out / f"{quote(name, safe='')}.json")
        else:
            self._latest.write(self._out)

    async def wait_until_admitted(self) -> None:
        """By each server that is up. One that knows the latest knows those before it."""
        servers = self._own.servers
        outcomes = await asyncio.gather(*(_admits(self._latest.at(url)) for url in servers))
        if not any(outcomes):
            raise VoleryError("unavailable", f"it is in the log, but {self._own.url} is away")


async def _admits(credential: Credential) -> bool:
    give_up_at, pause_s = time.monotonic() + _ADMITTED_S, _FIRST_PAUSE_S
    while time.monotonic() < give_up_at:
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        try:
            await (await Bus.connect(credential)).close()
        except VoleryError as error:
            if error.code == "unavailable":
                return False
        else:
            return True
    raise VoleryError(
        "timeout",
        f"it is in the log, but {credential.url} does not admit it yet; "
        "it will once `volery follow` runs beside that server",
    )
