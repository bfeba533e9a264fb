"""Decides whose jobs are kept apart from the agent and from each other, and by what."""

import asyncio
import contextlib
import fcntl
import functools
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from volery import subjects
from volery.files.unpacking import remove
from volery.protocol import Brief
from volery_services.agent import accounts, layout
from volery_services.agent.keeper import landlock
from volery_services.agent.tenant import Tenant


@dataclass(frozen=True)
class Terms:
    """As the settings of the same names. By default, jobs have all the agent's rights."""

    run_as: Literal["auto", "submitter", "agent"] = "agent"
    min_uid: int = 1000
    guest_uid: int = 2_000_000_000
    work_dir: Path = Path("/var/tmp")
    hidden: tuple[str, ...] = ()
    """Real paths. If there are any, the home is among them."""

    @functools.cached_property
    def has_accounts(self) -> bool:
        return self.run_as != "agent" and os.geteuid() == 0

    @functools.cached_property
    def has_walls(self) -> bool:
        return bool(self.hidden) and landlock.is_available()

    @property
    def mode(self) -> str:
        return "accounts" if self.has_accounts else "landlock" if self.has_walls else "none"

    def apply_to(self, brief: Brief) -> bool:
        return self.has_walls or self.switch_account_for(brief)

    def switch_account_for(self, brief: Brief) -> bool:
        return self.has_accounts and not (self.run_as == "auto" and brief.personal)


class Premises:
    """Where tenants' folders are. Other accounts cannot enter the home, so theirs lie outside it.

    Anyone may pass through the folders here, but nobody may list them.
    """

    def __init__(self, node_folder: Path, terms: Terms) -> None:
        self._terms = terms
        self._link = node_folder / "tenants"
        self._parent = (terms.work_dir if terms.has_accounts else node_folder).resolve()
        self._lock: int | None = None
        self.folder: Path | None = None
        """None until the first tenant comes."""
        with contextlib.suppress(OSError):
            self._occupy(self._link.resolve())
        if (old := self.folder) and old.parent != self._parent and not any(old.glob("keepers/*")):
            remove(old)  # The settings have changed, and no rank is left there.
            self._vacate()

    @property
    def keepers(self) -> Path | None:
        return self.folder and self.folder / "keepers"

    @property
    def caches(self) -> Path | None:
        return self.folder and self.folder / "cache"

    def open(self) -> Path:
        """Return the folder for tenants' keepers."""
        if self._lock is None or not os.fstat(self._lock).st_nlink:
            self._occupy(folder := Path(tempfile.mkdtemp(prefix="volery-", dir=self._parent)))
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(folder)
        assert self.keepers
        return _passage(self.keepers)

    def close(self) -> None:
        """They stay while they hold a running rank or something cached."""
        if folder := self.folder:
            for empty in (*folder.glob("cache/*"), *folder.glob("*"), folder):
                with contextlib.suppress(OSError):
                    empty.rmdir()
        self._vacate()

    async def admit(self, brief: Brief, folder: Path) -> Tenant:
        """Hand a keeper's folder to the job. Raises `VoleryError` if it can have no account."""
        assert self.folder
        terms, account, walls = self._terms, None, None
        if terms.switch_account_for(brief):
            account = await asyncio.to_thread(self._account, brief)
        cache = _passage(_passage(self.folder / "cache") / subjects.token(brief.user))
        if terms.has_walls:
            own = [str(folder / name) for name in layout.WRITABLE]
            walls = (list(terms.hidden), [str(folder), str(cache)], own)
        tenant = Tenant(account, walls, cache)
        for name in (*layout.FOLDERS.values(), layout.TASK_SOCKET):
            tenant.hand_over(folder / name)
        return tenant

    def _account(self, brief: Brief) -> accounts.Account:
        if brief.account:
            return accounts.named(brief.user, brief.account, self._terms.min_uid)
        return accounts.guest(brief.user, self._terms.guest_uid + brief.user_number)

    def _occupy(self, folder: Path) -> None:
        """In a folder open to all, another may have taken the name since it was cleared away."""
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
            self._vacate()
            folder.chmod(0o711)
            self.folder, self._lock = folder, os.open(folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH)  # systemd-tmpfiles then leaves it alone.

    def _vacate(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self.folder = self._lock = None


def _passage(folder: Path) -> Path:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
        folder.chmod(0o711)
    return folder
