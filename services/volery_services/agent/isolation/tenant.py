"""The rights of one rank, for working on its files without the agent's privileges.

The keeper's folder stays the agent's, so nothing directly in it can be swapped for a link. Deeper
paths, and paths that the job names, are touched only by threads that have the rank's rights.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from volery.files.blobs import P, T, working_in
from volery_services.agent.isolation.accounts import UnixAccount
from volery_services.agent.keeper import rights

_THREADS = 8


class Tenant(NamedTuple):
    account: UnixAccount | None = None
    sandbox: rights.Sandbox | None = None
    cache: Path | None = None
    """The cache folder of the rank's user."""

    @property
    def ids(self) -> rights.Ids | None:
        return self.account.ids if self.account else None

    def may_write(self, folder: Path | None) -> "Tenant":
        if not (self.sandbox and folder):
            return self
        hidden, readable, writable = self.sandbox
        return self._replace(sandbox=(hidden, readable, [*writable, str(folder)]))

    def make_folder(self, path: Path) -> None:
        path.mkdir(0o700, exist_ok=True)
        self.hand_over(path)

    def write(self, path: Path, content: bytes, mode: int = 0o600) -> None:
        """Create a file that only the rank's account can read."""
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        self.hand_over(path)

    def hand_over(self, path: Path | str) -> None:
        if self.account:
            os.chown(path, *self.account.ids[:2], follow_symlinks=False)

    def identity_variables(self, scratch: Path) -> dict[str, str]:
        """Return the account's HOME, USER, LOGNAME and SHELL, which replace the agent's."""
        if not (account := self.account):
            return {"HOME": str(scratch)}
        who = dict.fromkeys(("USER", "LOGNAME"), account.name)
        return who | {"HOME": account.home or str(scratch), "SHELL": account.shell}

    @contextlib.contextmanager
    def file_access(self) -> Iterator[None]:
        """Make `off_loop` use threads with the rank's rights, so a hang affects no other rank."""
        threads = None if self == AGENT else _Threads(self.may_write(self.cache))
        try:
            with working_in(threads):
                yield
        finally:
            if threads:
                threads.shutdown(wait=False)


AGENT = Tenant()
"""The rights of a rank that is not isolated from its agent."""


class _Threads(ThreadPoolExecutor):
    def __init__(self, tenant: Tenant) -> None:
        super().__init__(_THREADS, "tenant")
        self._tenant = tenant
        self._thread = threading.local()

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def confined() -> T:  # An initializer's error would not reach the caller.
            if not hasattr(self._thread, "is_confined"):
                rights.drop_in_thread(self._tenant.ids, self._tenant.sandbox)
                self._thread.is_confined = True
            return work(*args, **kwargs)

        return super().submit(confined)
