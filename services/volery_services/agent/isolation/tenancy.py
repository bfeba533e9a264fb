"""Decides whose jobs are kept apart from the agent and from each other, and by what."""

import contextlib
import fcntl
import functools
import os
import stat
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from volery.files.unpacking import remove
from volery.messages import subjects
from volery.messages.profile import Sharing
from volery.messages.protocol import JobDescriptor
from volery_services.agent.files import unstored
from volery_services.agent.isolation.accounts import Account
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.keeper import landlock, mounts
from volery_services.agent.pool import layout

ATTEMPTS, ATTEMPTS_SHM = "attempts", "shm"
"""Where the folders are that an attempt's ranks on one node share, and the tmpfs in each."""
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
    trusts_users: bool = False
    cleaned: tuple[str, ...] = ()
    """Real paths, from the setting `clean`."""
    spared: tuple[str, ...] = ()
    """What the node itself needs. It is never cleaned away, wherever it lies."""
    data_account: int | None = None

    @functools.cached_property
    def has_accounts(self) -> bool:
        return self.run_as != "agent" and os.geteuid() == 0

    @functools.cached_property
    def has_walls(self) -> bool:
        return bool(self.hidden) and landlock.is_available()

    @functools.cached_property
    def has_mounts(self) -> bool:
        """Whether a job can be given its own /tmp, /dev/shm and /proc. A thread tries it."""
        if not self.has_accounts:
            return False
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(mounts.can_enter).result()

    @functools.cached_property
    def takes_turns(self) -> bool:
        return self.sharing(hides_credential=True) is Sharing.SERIAL

    @property
    def takes_turns_under_one_account(self) -> bool:
        """Landlock does not keep a job from changing the modes of another user's files."""
        return self.takes_turns and not self.has_accounts

    @property
    def groups(self) -> tuple[int, ...]:
        """The groups that every job's account has."""
        return (self.data_account,) if self.data_account else ()

    def sharing(self, hides_credential: bool) -> Sharing:
        if hides_credential and self.has_mounts:
            return Sharing.ISOLATED
        if self.trusts_users or self.run_as == "agent":
            return Sharing.TRUSTED
        return Sharing.SERIAL if hides_credential and self.cleaned else Sharing.ADMIN

    def cleaned_above(self, path: str) -> str | None:
        """The cleaned folder with which the path would be removed, if any."""
        for top in self.cleaned:
            if (inner := f"{os.path.normpath(path)}/").startswith(f"{top}/"):
                entry = f"{top}/{inner[len(top) + 1 :].partition('/')[0]}"
                is_spared = any(f"{it}/".startswith(f"{entry}/") for it in self.spared)
                return None if is_spared else top
        return None

    def is_of_jobs(self, uid: int) -> bool:
        """Whether this node's jobs could have the uid."""
        if self.has_accounts:
            return uid >= min(self.min_uid or 1, self.guest_uid)
        return uid == os.geteuid()

    @property
    def mode(self) -> str:
        return "accounts" if self.has_accounts else "landlock" if self.has_walls else "none"

    def apply_to(self, brief: JobDescriptor) -> bool:
        return self.has_walls or bool(self.cleaned) or self.switch_account_for(brief)

    def switch_account_for(self, brief: JobDescriptor) -> bool:
        is_own = self.run_as == "auto" and brief.personal and not brief.account
        return self.has_accounts and not is_own


class Premises:
    """Where tenants' folders are. Other accounts cannot enter the home, so theirs lie outside it.

    Anyone may pass through the folders here, but nobody may list them.
    """

    def __init__(self, node_folder: Path, terms: Terms) -> None:
        self.terms = terms
        self._link = node_folder / "tenants"
        self._parent = (terms.work_dir if terms.has_accounts else node_folder).resolve()
        self._lock: int | None = None
        self.folder: Path | None = None
        """None until the first tenant comes."""
        with contextlib.suppress(OSError):
            self._occupy(earlier := self._link.readlink())
            is_anothers = not self.folder and earlier.parent == node_folder.resolve()
            if is_anothers and not os.path.lexists(earlier / unstored.FOLDER):
                remove(earlier)  # An agent with another account made it, and its cache is no use.
        if (
            (old := self.folder)
            and old.parent != self._parent
            and not any(old.glob(f"{_KEEPERS}/*"))
        ):
            # The settings have changed, and no rank is left there.
            unstored.remove_except_unstored(old)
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
        if self.terms.has_walls:
            own = [f"{folder}/{name}" for name in layout.WRITABLE]
            walls = (list(self.terms.hidden), [str(folder), str(cache)], own)
        tenant = Tenant(account, walls, cache)
        for name in (*layout.REUSED, layout.TASK_SOCKET):
            tenant.hand_over(f"{folder}/{name}")
        return tenant

    def unmount_attempts(self, in_use: Collection[Path]) -> list[Path]:
        """Free the memory of all other attempts' shared folders, and return those for removal."""
        present = self.folder.glob(f"{ATTEMPTS}/*") if self.folder else ()
        for folder in (unused := [folder for folder in present if folder not in in_use]):
            mounts.unmount(f"{folder}/{ATTEMPTS_SHM}")
        return unused

    def discard_cache_if_changed(self, user: str, since: float) -> None:
        """Remove the user's cached folders in which anything changed after that time."""
        if self.caches and (cache := self.caches / subjects.token(user)).exists():
            cache.chmod(0o711)
            for entry in cache.iterdir():
                if _has_changed(entry, since):
                    remove(entry)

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


def _has_changed(top: Path, since: float) -> bool:
    paths = [str(top)]
    try:
        for path in paths:
            if (status := os.lstat(path)).st_ctime >= since:
                return True
            if stat.S_ISDIR(status.st_mode):
                paths += [f"{path}/{name}" for name in os.listdir(path)]
    except OSError:
        return True
    return False


def _passage(folder: Path) -> Path:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
        folder.chmod(0o711)
    return folder
