"""Decides what a rank sees as TMPDIR, /tmp, /var/tmp and /dev/shm. `keeper.mounts` mounts them."""

import contextlib
import functools
import hashlib
import itertools
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from volery.errors import VoleryError
from volery.messages.protocol import Assignment
from volery.messages.stored_job import StoredJob
from volery_services.agent import layout
from volery_services.agent.isolation import tmpdir
from volery_services.agent.isolation.tenancy import ATTEMPTS, ATTEMPTS_SHM
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.keeper import mounts
from volery_services.agent.settings import AgentSettings

_TMP, _VAR_TMP, _SHM = "/tmp", "/var/tmp", "/dev/shm"


class PrivateFolders(NamedTuple):
    tmpdir: str
    mounts: mounts.Mounts | None
    """The mounts to make, or None if the rank sees the machine's own folders."""
    reused: list[str]
    """The folders that must be empty before the next task of a batch may start."""


def for_rank(
    spec: StoredJob,
    assignment: Assignment,
    folder: Path,
    start: str,
    tenant: Tenant,
    settings: AgentSettings,
) -> PrivateFolders:
    """Plan the rank's mounts. Raise `VoleryError` if the node would clean away the job's files."""
    written = [os.path.join(start, path) for path in (spec.output, spec.checkpoint_dir) if path]
    _refuse_if_cleaned(written, folder, settings)
    reused = [f"{folder}/{name}" for name in layout.REUSED]
    if not (tenant.account and settings.isolation.has_mounts):
        return PrivateFolders(tmpdir.short_path(folder), None, reused)

    script = spec.script_path and os.path.join(spec.submit_dir or start, spec.script_path)
    read = [*_programs(), *settings.variables.values(), str(folder), script or start]
    kept = {top: _entries_to_keep(top, [start, *written], read) for top in _temporary_folders()}
    # A gang's ranks on one node use these folders to talk, and a health command reads them.
    is_shared = spec.rank_count > 1 or spec.health_command
    shared = _attempt_folder(folder, assignment) if is_shared else None
    planned: mounts.Mounts = []
    if (in_shm := kept[_SHM]) is not None:
        planned.append((_SHM, shared and f"{shared}/{ATTEMPTS_SHM}", in_shm))
    # TMPDIR is /tmp only if emptying it would delete nothing that the machine or another rank has.
    own = _TMP if kept[_TMP] == [] and not shared else tmpdir.short_path(folder)
    for top, name in ((_TMP, layout.SYSTEM_TMP), (_VAR_TMP, layout.VAR_TMP)):
        if top == own:
            planned.append((top, f"{folder}/{layout.TMP}", []))
        elif (entries := kept.get(top)) is not None:
            tenant.make_folder(source := Path(shared or folder, name))
            if (link := Path(own).parent).parent == Path(top) and link != folder:
                _link_in(source, link.name, folder)
            planned.append((top, str(source), entries))
            reused.append(str(source))
    return PrivateFolders(own, planned, reused)


def _refuse_if_cleaned(written: Iterable[str], folder: Path, settings: AgentSettings) -> None:
    for path in written:
        cleaned = settings.isolation.cleaned_folder_of(path)
        if cleaned and not Path(path).is_relative_to(folder):
            cause = f"{path:.200} would be deleted, since the node cleans {cleaned} between jobs"
            raise VoleryError("invalid", f"{cause}; give a path elsewhere")


@functools.cache
def _temporary_folders() -> tuple[str, ...]:
    """Return the folders to replace. A /var/tmp that leads into another is replaced with it."""
    others = (_TMP, _SHM)
    is_covered = any(Path(_VAR_TMP).resolve().is_relative_to(Path(it).resolve()) for it in others)
    return others if is_covered else (*others, _VAR_TMP)


def _entries_to_keep(top: str, needed: Iterable[str], read: Iterable[str]) -> list[str] | None:
    """Return the names of the host's folders in `top` that contain any of the paths.

    Return None if the job must see the host's `top` itself, because it starts or writes there.
    """
    kept = set()
    # If `top` is a link, a mount on it also covers the folder that it leads to.
    spellings = {top, os.path.realpath(top)}
    for paths, is_needed in ((needed, True), (read, False)):
        for path, prefix in itertools.product(map(os.path.normpath, paths), spellings):
            if f"{path}/".startswith(f"{prefix}/"):
                name = path[len(prefix) + 1 :].partition("/")[0]
                if name and _is_folder(f"{top}/{name}"):
                    kept.add(name)
                elif is_needed:
                    return None
    return sorted(kept) if os.path.isdir(top) else None


def _attempt_folder(folder: Path, assignment: Assignment) -> str:
    """Make the root-only folder that an attempt's ranks share. It goes when the last one exits."""
    (attempts := folder.parent.parent / ATTEMPTS).mkdir(0o700, exist_ok=True)
    # Anyone can read the list of mounts, so the attempt's token is not put into it.
    memory = attempts / hashlib.sha256(assignment.token.encode()).hexdigest()[:16] / ATTEMPTS_SHM
    memory.mkdir(parents=True, exist_ok=True)
    if not os.path.ismount(memory):
        mounts.mount_tmpfs(str(memory))
    return str(memory.parent)


def _link_in(source: Path, name: str, folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        (source / name).symlink_to(folder)


def _is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        return False


@functools.cache
def _programs() -> list[str]:
    """Return the paths of Volery and its Python, which jobs must be able to run."""
    paths = (sys.executable, sys.prefix, sys.base_prefix, __file__)
    return [*paths, *map(os.path.realpath, paths)]
