"""Builds a job's virtual environment with uv, and gives each rank a layer of its own over it."""

import json
import os
import re
import shlex
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from uv import find_uv_bin

import volery
from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import digest_of, off_loop
from volery.messages.protocol import Cause
from volery.messages.stored_job import StoredJob
from volery.notices import INDEX_REMEDY
from volery_services.agent.files import trees
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.pool import helper_commands
from volery_services.agent.pool.helper_commands import Errand, Share
from volery_services.agent.pool.keeper_pool import Pool

_VENV = "venv"
_INSTALL_S = 3600
_LEAST_MEMORY_BYTES = 2 * limits.GIB  # A small job may need a package that is hard to build.
_MESSAGE_CHARACTERS = 450
_FOR_INSTALLER = re.compile(r"UV_\w+|SSL_CERT_\w+|(?i:\w+_proxy)")
_FOR_ANY_PROGRAM = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH")


class Recipe:
    """All that decides what an environment holds."""

    def __init__(self, spec: StoredJob, files: Path | None) -> None:
        assert spec.packages is not None
        self._text = spec.packages
        self._env = {name: spec.env[name] for name in spec.env if _FOR_INSTALLER.fullmatch(name)}
        self._files = files if files and _names_any(self._text, os.listdir(files)) else None
        facts = [self._text, self._env, self._files and spec.files, sys.version, sys.base_prefix]
        self.digest = digest_of(json.dumps(facts, sort_keys=True).encode())

    async def build(self, folder: Path, pool: Pool, tenant: Tenant, share: Share) -> None:
        """Among a copy of the sent files if the requirements name one, as `./tool.whl` does."""
        project, downloads, venv = folder / "project", folder / "tmp", str(folder / _VENV)
        await off_loop(project.mkdir)
        await off_loop(downloads.mkdir)  # Here they go with the rest if uv is killed.
        if self._files:
            await trees.copy(self._files, project)
        await off_loop(trees.write_new, project / ".requirements.txt", self._text)
        env = _installers_environment() | (
            {} if tenant == AGENT else tenant.surroundings(downloads)
        )
        cpus, memory, processes = share
        installer = Errand(
            [find_uv_bin(), "--quiet", "--no-cache", "--color=never"],
            cwd=str(project),
            env=env | self._env | {"TMPDIR": str(downloads)},
            timeout_s=_INSTALL_S,
            output_cap=limits.MIB,
            ids=tenant.ids,
            walls=tenant.may_write(folder).walls,
            limits=(cpus and max(cpus, 1), memory and max(memory, _LEAST_MEMORY_BYTES), processes),
        )
        await _uv(pool, installer, "venv", "--no-project", "--python", sys.executable, venv)
        options = ("--python", venv, "--compile-bytecode", "--requirement", ".requirements.txt")
        await _uv(pool, installer, "pip", "install", *options)


def overlay(shared: Path, own: Path) -> None:
    """What a task installs goes here. It finds the job's packages next, and Volery's last.

    Nothing is read from `shared`, which the job's user may have changed.
    """
    python = Path(sys._base_executable).resolve()  # type: ignore[attr-defined]
    shared /= _VENV
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(own)}))
    packages.mkdir(parents=True)
    (own / "bin").mkdir()
    config = f"home = {python.parent}\ninclude-system-site-packages = false\n"
    trees.write_new(own / "pyvenv.cfg", config)
    for name in ("python", "python3", f"python3.{sys.version_info.minor}"):
        (own / "bin" / name).symlink_to(python)
    for name in ("pip", "pip3"):  # Or the node's own would be found, and install there.
        trees.write_new(
            own / "bin" / name, f'#!/bin/sh\nexec {shlex.quote(find_uv_bin())} pip "$@"\n'
        )
        (own / "bin" / name).chmod(0o755)
    job = str(shared / packages.relative_to(own))
    volerys = [str(Path(volery.__file__).parent.parent), *sys.path[1:]]
    script = f"import site, sys; site.addsitedir({job!a}); sys.path += {volerys!a}\n"
    trees.write_new(packages / "volery.pth", script)


def programs_of(shared: Path, own: Path) -> list[str]:
    return [str(own / "bin"), str(shared / _VENV / "bin")]


def _names_any(requirements: str, files: list[str]) -> bool:
    words = re.split(r"[\s/=:\[]+", requirements)
    return not {".", *files}.isdisjoint(words)


def _installers_environment() -> dict[str, str]:
    """A build runs the user's code, so the agent's other variables are kept from it."""
    names = (n for n in os.environ if n in _FOR_ANY_PROGRAM or _FOR_INSTALLER.fullmatch(n))
    return {name: os.environ[name] for name in names}


async def _uv(pool: Pool, installer: Errand, *arguments: str) -> None:
    end, output = await helper_commands.run(
        pool, replace(installer, argv=[*installer.argv, *arguments])
    )
    if end.cause in (Cause.RETURNED, Cause.LOST):
        raise VoleryError("unavailable", end.detail)
    if end.cause is Cause.TIME_LIMIT:
        raise VoleryError("invalid", "the installer took over an hour")
    if end.cause is Cause.OUT_OF_MEMORY:
        raise VoleryError("invalid", end.detail)
    if end.exit_code:
        raise VoleryError("invalid", _gist(output) or end.detail or "the installer was killed")


def _gist(output: str) -> str:
    """On one line. uv says first what it could not do, and a failed build says last why."""
    text = " ".join(re.sub("[×│├╰─▶]", " ", output).split())  # noqa: RUF001
    if "--index-strategy" in text:  # Its hint names a flag that a job cannot give.
        rule = "Only the first index that has a package is searched; if you trust them all, use"
        text = f"{text.partition(' hint:')[0]} {rule} {INDEX_REMEDY}"
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= _MESSAGE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
