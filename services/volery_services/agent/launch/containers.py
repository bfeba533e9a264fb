"""Plans a rank's container: its command, its variables, and what it sees of the node.

The rank's own folders have the same paths inside as outside, so nothing else in the agent needs to
know whether it runs in an image.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from volery.errors import VoleryError
from volery.messages.stored_job import StoredJob
from volery_services.agent import layout
from volery_services.agent.files.images import Image
from volery_services.agent.images import cdi, own_python
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.keeper.container import CHECKED, OPTIONAL
from volery_services.agent.node.gpus import VISIBLE
from volery_services.agent.settings import AgentSettings

if TYPE_CHECKING:
    from volery_services.agent.keeper.container import Plan

Mount = tuple[str, str, str]

TMPDIR = f"{own_python.OURS}/tmp"

_GPU_LIBRARIES = f"{own_python.OURS}/gpu"
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "infiniband")
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": "pts/ptmx",
    **{f"/dev/std{name}": f"/proc/self/fd/{n}" for n, name in enumerate(("in", "out", "err"))},
}
_MOST_LINKS = 40
_NODE_FOLDERS = ("/proc", "/sys", "/dev", own_python.OURS)
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts")


@dataclass
class ContainerBuilder:
    """Raises `VoleryError` if the job cannot run in this image."""

    image: Image
    spec: StoredJob
    user: str
    folder: Path
    tenant: Tenant
    settings: AgentSettings
    devices: Sequence[str]

    def __post_init__(self) -> None:
        folders = self.settings.images.cdi_dirs if self.devices else ()
        self._edits = cdi.edits_for(self.devices, self.settings.gpus, folders)
        self._libraries = {n: path for it in self._edits for n, path in it.libraries().items()}
        self.workdir: str | None = None
        """The image's WORKDIR, if the rank starts there."""
        self.keeps_workdir = False
        """Whether the scratch folder is mounted there, so that what the rank writes is kept."""
        self._has_files_there = False
        self._choose_start()

    def _choose_start(self) -> None:
        spec, path = self.spec, self._behind_links(self.image.defaults.workdir or "/")
        if spec.cwd or path == "/" or path in map(self._behind_links, layout.IMAGE_TMP.values()):
            return
        if (has_files := self._files_under_scratch(path)) is not None:
            self.workdir, self.keeps_workdir, self._has_files_there = path, True, has_files
            return
        writes_there = spec.results or (spec.output and not spec.output.startswith("/"))
        if not (spec.brings_files or spec.script_path or writes_there):
            self.workdir = path

    def _files_under_scratch(self, path: str) -> bool | None:
        """Return whether the image has files there, or None if scratch cannot be mounted there."""
        mounted = [*_NODE_FOLDERS, *self.settings.variables.values(), str(self.folder)]
        below = [*mounted, str(self.image.root), *(it[2] for it in self._gpu_mounts())]
        below += map(self._behind_links, (*_NETWORK_FILES, *layout.IMAGE_TMP.values()))
        if any(map(Path(path).is_relative_to, mounted)):
            return None
        if any(Path(it).is_relative_to(path) for it in below):
            return None
        try:
            with os.scandir(f"{self.image.root}{path}") as entries:
                has_files = any(entries)
        except OSError as error:
            return False if isinstance(error, FileNotFoundError) else None
        return has_files if self.settings.images.overlays_scratch or not has_files else None

    def argv(self, given: list[str]) -> list[str]:
        """Put the entry point before the job's words, or before the image's own if it has none."""
        defaults, spec = self.image.defaults, self.spec
        if spec.entrypoint is None:
            entry, words = defaults.entrypoint or [], given or defaults.command or []
        else:
            entry, words = [spec.entrypoint] if spec.entrypoint else [], given
        if not (entry or words):
            raise VoleryError("invalid", "its image has no command of its own; give one after --")
        if entry and spec.is_array and not spec.script:
            try:  # Only now is it known whether the entry point would run a task's line as code.
                spec.placeholders.check_command(
                    [*(it.replace("{", "").replace("}", "") for it in entry), *spec.command]
                )
            except ValueError as error:
                raise VoleryError("invalid", f"command: {error}") from None
        return [*entry, *words]

    def variables(self) -> dict[str, str]:
        """Return the variables that replace the node's. The job's own override them."""
        own = {"PATH": _USUAL_PATH, "HOME": str(self.folder / layout.SCRATCH)}
        own |= dict.fromkeys(("USER", "LOGNAME"), self._account_name)
        of_gpus = (entry.partition("=") for it in self._edits for entry in it.env)
        return own | self.image.defaults.variables | {name: text for name, _, text in of_gpus}

    def fixed_variables(self, env: dict[str, str]) -> dict[str, str]:
        """Return what must replace the values in `env`, which describe the node."""
        fixed = {"VOLERY_PYTHON": own_python.PYTHON}
        if self.devices and not any(it.startswith("MIG-") for it in self.devices):
            fixed[VISIBLE] = ",".join(map(str, range(len(self.devices))))  # It sees no others.
        if self._libraries:
            paths = env.get("LD_LIBRARY_PATH"), _GPU_LIBRARIES
            fixed["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        return fixed

    def plan(self, home: str, cache: Path | None) -> "Plan":
        """Make the rank's temporary folders, and return the plan. `cache` is mounted if given."""
        if not (programs := self.settings.images.programs):
            raise VoleryError("unavailable", "the node can no longer run images")
        python, mounts = own_python.find(), [*self._system(), *self._own_folders()]
        mounts += [("--ro-bind", str(cache), str(cache))] if cache else []
        mounts += [*self._shared_folders(), *self._gpu_mounts()]
        links = {f"{_GPU_LIBRARIES}/{name}": path for name, path in self._libraries.items()}
        links |= {path: to for it in self._edits for path, to in it.links.items()}
        is_data = any(
            map(Path(self.workdir or "/").is_relative_to, self.settings.variables.values())
        )
        return {
            "bwrap": programs[-1],
            "root": str(self.image.root),
            "mounts": sorted(dict.fromkeys(mounts), key=lambda it: len(Path(it[2]).parts)),
            "hidden": self.tenant.sandbox[0] if self.tenant.sandbox else [],
            "links": _DEVICE_LINKS | python.links | links,
            "additions": python.programs | self._account_entries(home),
            "scratch": self._scratch(),
            "watched": "" if is_data or self.keeps_workdir else self.workdir or "",
        }

    def _scratch(self) -> tuple[str, str, tuple[str, str] | None] | None:
        if not (self.workdir and self.keeps_workdir):
            return None
        overlay = None
        if self._has_files_there:
            self.tenant.make_folder(work := self.folder / layout.OVERLAY_WORK)
            overlay = f"{self.image.root}{self.workdir}", str(work)
        return str(self.folder / layout.SCRATCH), self.workdir, overlay

    def _system(self) -> Iterator[Mount]:
        """The node's /proc is kept, so that process ids mean the same inside and outside."""
        yield from (("--bind", "/proc", "/proc"), ("--ro-bind", "/sys", "/sys"))
        yield from (("--tmpfs", "", "/dev"), ("--dir", "", "/dev/pts"))
        yield from (("--dev-bind-try", f"/dev/{name}", f"/dev/{name}") for name in _DEVICES)
        yield from (("--ro-bind-try", path, self._behind_links(path)) for path in _NETWORK_FILES)
        if workdir := self.workdir:
            yield "--dir", "", workdir

    def _behind_links(self, path: str) -> str:
        """Follow the image's links within it. None can be mounted on, or may lead to the node."""
        real, left, followed = Path("/"), list(Path(path).parts), 0
        while left:
            step = Path("/" + os.path.normpath(real / left.pop(0)).lstrip("/"))
            try:
                left[:0] = Path(os.readlink(f"{self.image.root}{step}")).parts
            except OSError:
                real = step
                continue
            if (followed := followed + 1) > _MOST_LINKS:
                raise VoleryError("invalid", f"its image's {path:.200} is a loop of links")
        return str(real)

    def _own_folders(self) -> Iterator[Mount]:
        """Under another account, file modes guard the keeper's files. Otherwise the mounts must.

        One mount is better where it is safe, since a file cannot be renamed from one to another.
        """
        folder = self.folder
        for name, target in layout.IMAGE_TMP.items():
            self.tenant.make_folder(folder / name)
            yield "--bind", f"{folder}/{name}", self._behind_links(target)
        yield "--bind", f"{folder}/{layout.TMP}", TMPDIR
        if self.tenant.sandbox and not self.tenant.account:
            yield "--ro-bind", str(folder), str(folder)
            for path in (f"{folder}/{name}" for name in (*layout.REUSED, layout.MPI_SESSION)):
                yield "--bind-try", path, path
        else:
            yield "--bind", str(folder), str(folder)

    def _shared_folders(self) -> Iterator[Mount]:
        """These are opened with the job's rights, and must hold nothing that the node hides."""
        for path in own_python.find().folders:
            yield f"--ro-bind{CHECKED}{OPTIONAL}", path, own_python.HOST + path
        for path in ("/dev/shm", *self.settings.variables.values()):
            yield f"--bind{CHECKED}{OPTIONAL}", path, path
        if cwd := self.spec.cwd:
            yield f"--bind{CHECKED}", cwd, os.path.normpath(cwd)

    def _gpu_mounts(self) -> Iterator[Mount]:
        for edits in self._edits:
            yield from (
                ("--dev-bind", it.host_path or it.path, it.path) for it in edits.device_nodes
            )
            for it in edits.mounts:
                if not it.host_path.startswith("/"):
                    yield "--tmpfs", "", it.container_path
                else:
                    option = "--ro-bind" if "ro" in it.options else "--bind"
                    yield option, it.host_path, it.container_path

    @property
    def _account_name(self) -> str:
        return self.tenant.account.name if self.tenant.account else self.user

    def _account_entries(self, home: str) -> dict[str, str]:
        """List the job's uid in the image, since `whoami` and many libraries fail without that."""
        uid, gid, _ = self.tenant.ids or (os.geteuid(), os.getegid(), ())
        name, home = self._account_name, home if home.isprintable() and ":" not in home else "/"
        passwd = f"{name}:x:{uid}:{gid}::{home}:/bin/sh\n"
        return {"/etc/passwd": passwd, "/etc/group": f"{name}:x:{gid}:\n"}
