"""Decides whose jobs are kept apart from the agent and from each other, and by what."""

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
from volery_services.agent import layout
from volery_services.agent.accounts import Account
from volery_services.agent.keeper import landlock
from volery_services.agent.tenant import Tenant

_KEEPERS, _CACHES = "keepers", "cache"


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
        is_own = self.run_as == "auto" and brief.personal and not brief.account
        return self.has_accounts and not is_own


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
            self._occupy(self._link.readlink())
        if (
            (old := self.folder)
            and old.parent != self._parent
            and not any(old.glob(f"{_KEEPERS}/*"))
        ):
            remove(old)  # The settings have changed, and no rank is left there.
            self._vacate()

    @property
    def keepers(self) -> Path | None:
        return self.folder and self.folder / _KEEPERS

    @property
    def caches(self) -> Path | None:
        return self.folder and self.folder / _CACHES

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
            for empty in (*folder.glob(f"{_CACHES}/*"), *folder.glob("*"), folder):
                with contextlib.suppress(OSError):
                    empty.rmdir()
        self._vacate()

    def admit(self, user: str, account: Account | None, folder: Path) -> Tenant:
        """Hand a keeper's folder to a rank."""
        cache, walls = folder.parent.parent / _CACHES / subjects.token(user), None
        if not cache.is_dir():
            _passage(cache.parent)
            _passage(cache)
        if self._terms.has_walls:
            own = [f"{folder}/{name}" for name in layout.WRITABLE]
            walls = (list(self._terms.hidden), [str(folder), str(cache)], own)
        tenant = Tenant(account, walls, cache)
        for name in (*layout.FOLDERS.values(), layout.TASK_SOCKET):
            tenant.hand_over(f"{folder}/{name}")
        return tenant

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
