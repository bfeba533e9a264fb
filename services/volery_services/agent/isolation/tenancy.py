"""Decides which jobs are isolated and how, and manages the folders in which they run.

A *tenant* is a rank that gets another account, a Landlock sandbox, or cleaned shared folders.
"""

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
from volery_services.agent import layout
from volery_services.agent.isolation.accounts import UnixAccount
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.keeper import landlock, mounts
from volery_services.agent.node import unstored

ATTEMPTS, ATTEMPTS_SHM = "attempts", "shm"
"""The folder for what an attempt's ranks on one node share, and the tmpfs in each subfolder."""
_KEEPERS, _CACHES = "keepers", "cache"


@dataclass(frozen=True)
class IsolationSettings:
    """The node's isolation settings. With the defaults, jobs have all the agent's rights."""

    run_as: Literal["auto", "submitter", "agent"] = "agent"
    min_uid: int = 1000
    guest_uid: int = 2_000_000_000
    work_dir: Path = Path("/var/tmp")
    hidden: tuple[str, ...] = ()
    """The real paths that Landlock hides. If there are any, they include Volery's home."""
    trusts_users: bool = False
    cleaned: tuple[str, ...] = ()
    """The real paths of the folders in the setting `clean`."""
    spared: tuple[str, ...] = ()
    """The paths that the node itself needs, which are never cleaned."""
    data_account: int | None = None

    @functools.cached_property
    def has_accounts(self) -> bool:
        return self.run_as != "agent" and os.geteuid() == 0

    @functools.cached_property
    def has_sandbox(self) -> bool:
        return bool(self.hidden) and landlock.is_available()

    @functools.cached_property
    def has_mounts(self) -> bool:
        """Whether jobs can get their own temporary folders and /proc, as tried once in a thread."""
        if not self.has_accounts:
            return False
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(mounts.can_enter).result()

    @functools.cached_property
    def takes_turns(self) -> bool:
        """Whether the node runs only one user's jobs at a time."""
        return self.sharing(hides_credential=True) is Sharing.SERIAL

    @property
    def takes_turns_under_one_account(self) -> bool:
        """Whether users take turns under one uid, so can change the modes of each other's files."""
        return self.takes_turns and not self.has_accounts

    @property
    def groups(self) -> tuple[int, ...]:
        """The supplementary groups that every job's account gets."""
        return (self.data_account,) if self.data_account else ()

    def sharing(self, hides_credential: bool) -> Sharing:
        if hides_credential and self.has_mounts:
            return Sharing.ISOLATED
        if self.trusts_users or self.run_as == "agent":
            return Sharing.TRUSTED
        return Sharing.SERIAL if hides_credential and self.cleaned else Sharing.ADMIN

    def cleaned_folder_of(self, path: str) -> str | None:
        """Return the cleaned folder whose cleaning would delete the path, if there is one."""
        for top in self.cleaned:
            if (inner := f"{os.path.normpath(path)}/").startswith(f"{top}/"):
                entry = f"{top}/{inner[len(top) + 1 :].partition('/')[0]}"
                is_spared = any(f"{it}/".startswith(f"{entry}/") for it in self.spared)
                return None if is_spared else top
        return None

    def is_job_uid(self, uid: int) -> bool:
        """Return whether a job on this node could run under the uid."""
        if self.has_accounts:
            return uid >= min(self.min_uid or 1, self.guest_uid)
        return uid == os.geteuid()

    @property
    def mode(self) -> str:
        return "accounts" if self.has_accounts else "landlock" if self.has_sandbox else "none"

    def is_tenant(self, job: JobDescriptor) -> bool:
        """Return whether the job's ranks run as tenants."""
        return self.has_sandbox or bool(self.cleaned) or self.switches_account(job)

    def switches_account(self, job: JobDescriptor) -> bool:
        is_own = self.run_as == "auto" and job.personal and not job.account
        return self.has_accounts and not is_own


class WorkFolders:
    """Manages tenants' keeper and cache folders, which others can traverse but not list.

    With accounts they are in `work_dir`, because other accounts cannot enter Volery's home.
    """

    def __init__(self, node_folder: Path, isolation: IsolationSettings) -> None:
        self.isolation = isolation
        self._link = node_folder / "tenants"
        self._parent = (isolation.work_dir if isolation.has_accounts else node_folder).resolve()
        self._lock: int | None = None
        self.folder: Path | None = None
        """The root of these folders, or None before the first tenant."""
        with contextlib.suppress(OSError):
            self._lock_folder(earlier := self._link.readlink())
            is_anothers = not self.folder and earlier.parent == node_folder.resolve()
            if is_anothers and not os.path.lexists(earlier / unstored.FOLDER):
                remove(earlier)  # An agent of another account made it, so its cache is useless.
        old = self.folder
        if old and old.parent != self._parent and not any(old.glob(f"{_KEEPERS}/*")):
            # The settings have changed, and no rank is left there.
            unstored.remove_except_unstored(old)
            self._unlock_folder()

    @property
    def keepers(self) -> Path | None:
        return self.folder and self.folder / _KEEPERS

    @property
    def caches(self) -> Path | None:
        return self.folder and self.folder / _CACHES

    def open(self) -> Path:
        """Return the folder for tenants' keepers, and create it if it is missing."""
        if self._lock is None or not os.fstat(self._lock).st_nlink:
            self._lock_folder(folder := Path(tempfile.mkdtemp(prefix="volery-", dir=self._parent)))
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(folder)
        assert self.keepers
        return _make_traversable(self.keepers)

    def close(self) -> None:
        """Unlock the folders, and remove those that hold no running rank or cached files."""
        if folder := self.folder:
            for empty in (*folder.glob(f"{_CACHES}/*"), *folder.glob("*"), folder):
                with contextlib.suppress(OSError):
                    empty.rmdir()
        self._unlock_folder()

    def admit(self, user: str, account: UnixAccount | None, folder: Path) -> Tenant:
        """Give a rank's account the writable parts of a keeper's folder, and return its rights."""
        cache, sandbox = folder.parent.parent / _CACHES / subjects.token(user), None
        if not cache.is_dir():
            _make_traversable(cache.parent)
            _make_traversable(cache)
        if self.isolation.has_sandbox:
            own = [f"{folder}/{name}" for name in layout.WRITABLE]
            sandbox = (list(self.isolation.hidden), [str(folder), str(cache)], own)
        tenant = Tenant(account, sandbox, cache)
        for name in (*layout.REUSED, layout.TASK_SOCKET):
            tenant.hand_over(f"{folder}/{name}")
        return tenant

    def unmount_attempts(self, in_use: Collection[Path]) -> list[Path]:
        """Unmount the shared memory of attempts not `in_use`, and return their folders."""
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

    def _lock_folder(self, folder: Path) -> None:
        """Use and lock the folder if it is ours. Another account may have taken its name."""
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
            self._unlock_folder()
            folder.chmod(0o711)
            self.folder, self._lock = folder, os.open(folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH)  # systemd-tmpfiles then leaves it alone.

    def _unlock_folder(self) -> None:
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


def _make_traversable(folder: Path) -> Path:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
        folder.chmod(0o711)
    return folder
