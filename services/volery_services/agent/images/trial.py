"""Finds out whether this node can run images, by copying, unpacking and running a tiny one."""

import contextlib
import gzip
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from volery.errors import VoleryError
from volery.files.unpacking import remove
from volery.messages.features import Feature
from volery.messages.profile import PROBLEM_CHARACTERS
from volery_services.agent.images import cdi, manifests, tools
from volery_services.agent.images.tools import Tools
from volery_services.agent.isolation.tenancy import IsolationSettings
from volery_services.agent.keeper.rights import Ids
from volery_services.agent.node.gpus import Gpus
from volery_services.agent.pool import environment

if TYPE_CHECKING:
    from volery_services.agent.keeper.container import Plan

_PACKAGES = {"skopeo": "skopeo", "umoci": "umoci", "bwrap": "bubblewrap"}
_OF_THE_NODE = ("/usr", "/bin", "/lib", "/lib64", "/nix")
_SCRIPT = "test -e /marker && echo written > /marker"
_STEP_S = 30
_TYPE = "application/vnd.oci.image"


class ImageSupport(NamedTuple):
    tools: Tools | None = None
    problem: str = ""
    """Why there are no `tools`, or else why GPUs cannot be passed into an image."""
    overlays_scratch: bool = False

    @property
    def lacking(self) -> set[Feature]:
        if not self.tools:
            return {Feature.IMAGES, Feature.IMAGE_GPUS}
        return {Feature.IMAGE_GPUS} if self.problem else set()

    @property
    def summary(self) -> str:
        if not self.tools:
            return f"jobs cannot run in images, as {self.problem}"
        return "jobs can run in images" + (
            self.problem and f", but not with GPUs, as {self.problem}"
        )


class _TrialError(Exception):
    pass


def check(isolation: IsolationSettings, home: Path) -> ImageSupport:
    """Return the tools if an image ran with a job's rights, and otherwise why none did."""
    found = {name: shutil.which(name) for name in _PACKAGES}
    if lacking := [_PACKAGES[name] for name, path in found.items() if not path]:
        verb = "is" if len(lacking) == 1 else "are"
        return ImageSupport(problem=f"{' and '.join(lacking)} {verb} not installed")
    own = Tools(*(os.path.abspath(path) for path in found.values() if path))
    guest = (isolation.guest_uid, isolation.guest_uid, ()) if isolation.has_accounts else None
    parent = isolation.work_dir if guest else home if home.is_dir() else None
    try:
        _check_version(own.bwrap)
        overlays_scratch = _try_in(parent, own, guest)
        if overlays_scratch and parent and home.is_dir() and _device(parent) != _device(home):
            overlays_scratch = False  # While there is one user, scratch folders are in the home.
            with contextlib.suppress(_TrialError, OSError):
                overlays_scratch = _try_in(home, own, None)
    except (_TrialError, OSError, subprocess.TimeoutExpired) as error:
        return ImageSupport(problem=str(error)[:PROBLEM_CHARACTERS])
    return ImageSupport(own, overlays_scratch=overlays_scratch)


def gpu_problem(gpus: Gpus, folders: Sequence[str]) -> str:
    try:
        cdi.edits_for(gpus.devices, gpus, folders if gpus.devices else ())
    except VoleryError as error:
        return error.message[:PROBLEM_CHARACTERS]
    return ""


def _check_version(bwrap: str) -> None:
    """Before 0.12, an image's links could make it create files on the node (CVE-2026-87766)."""
    said = subprocess.run([bwrap, "--version"], capture_output=True, timeout=_STEP_S).stdout
    version = [int(number) for number in re.findall(rb"\d+", said)]
    if version < [0, 12]:
        shown = ".".join(map(str, version)) or "of an unknown version"
        raise _TrialError(f"its bubblewrap is {shown}, and must be 0.12 or later")


def _device(folder: Path) -> int:
    return folder.stat().st_dev


def _try_in(parent: Path | None, own: Tools, ids: Ids | None) -> bool:
    folder = Path(tempfile.mkdtemp("", "volery-trial-", parent))
    try:
        return _run_an_image(own, folder, ids)
    finally:
        remove(folder)


def _run_an_image(own: Tools, folder: Path, ids: Ids | None) -> bool:
    """Return whether an overlay could also write to this folder's file system, as not all allow."""
    _write_image(source := folder / "source")
    for name in ("upper", "work"):
        (folder / name).mkdir()
    if ids:  # The top folder goes last, so that nothing below it can be swapped meanwhile.
        for path in (*folder.rglob("*"), folder):
            os.chown(path, *ids[:2])
    copy = own.copy(f"oci:{source}:{tools.TAG}", [], folder / "layout", has_policy=False)
    for argv in (copy, own.unpack(folder / "layout", folder / "root")):
        if failure := _run(argv, tools.environment(folder), ids):
            raise _TrialError(f"{os.path.basename(argv[0])} fails: {tools.cause_in(failure)}")
    mounts = [("--ro-bind-try", path, path) for path in _OF_THE_NODE]
    mounts += [("--bind", "/proc", "/proc"), ("--ro-bind", "/sys", "/sys")]
    mounts += [("--dir", "", str(folder / "upper"))]
    plan: Plan = {
        "bwrap": own.bwrap,
        "root": str(folder / "root"),
        "mounts": [*mounts, ("--tmpfs", "", "/dev"), ("--dir", "", "/dev/pts")],
        "hidden": [],
        "links": {},
        "additions": {},
        "scratch": None,
        "watched": "",
    }
    scratch = str(folder / "upper"), "/workdir", (str(source), str(folder / "work"))
    if not _enter({**plan, "scratch": scratch}, ids):
        return True
    if failure := _enter(plan, ids):
        raise _TrialError(_explained(" ".join(failure.split())))
    return False


def _enter(plan: "Plan", ids: Ids | None) -> str:
    argv = [*environment.bare_python("keeper.trial"), json.dumps((plan, ids, _SCRIPT))]
    return _run(argv, dict(environment.of_node()), None)


def _run(argv: list[str], env: dict[str, str], ids: Ids | None) -> str:
    """Run a program, and return its message if it fails."""
    uid, gid, groups = ids or (None, None, None)
    try:
        done = subprocess.run(
            argv,
            env=env,
            cwd="/",
            user=uid,
            group=gid,
            extra_groups=groups,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_STEP_S,
        )
    except subprocess.TimeoutExpired:
        return f"it took over {_STEP_S} s"
    message = done.stderr.decode(errors="replace") or f"exited with code {done.returncode}"
    return message if done.returncode else ""


def _explained(failure: str) -> str:
    if "overlay" in failure:
        return f"overlayfs needs Linux 5.11, and a local disk for the cache ({failure:.150})"
    return f"a job's account may not use user and mount namespaces ({failure:.200})"


def _write_image(layout: Path) -> None:
    def stored(data: bytes, kind: str) -> dict[str, object]:
        manifests.blob_path(layout, digest := manifests.digest_of(data)).write_bytes(data)
        return {"mediaType": f"{_TYPE}.{kind}", "digest": digest, "size": len(data)}

    (layout / "blobs/sha256").mkdir(parents=True)
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("marker"))
    files = {"type": "layers", "diff_ids": [manifests.digest_of(layer.getvalue())]}
    configuration = manifests.own_platform().model_dump(exclude_none=True) | {"rootfs": files}
    manifest = {
        "schemaVersion": 2,
        "config": stored(json.dumps(configuration).encode(), "config.v1+json"),
        "layers": [stored(gzip.compress(layer.getvalue()), "layer.v1.tar+gzip")],
    }
    stored(data := json.dumps(manifest).encode(), "manifest.v1+json")
    manifests.write_index(layout, data)
