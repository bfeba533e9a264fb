"""Builds a job's virtual environment with uv, and gives each rank a layer of its own over it."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from uv import find_uv_bin

import volery
from volery.errors import VoleryError
from volery.files.parcels import digest_of
from volery.runtime.processes import die_with_parent
from volery.spec import JobSpec
from volery_services.agent.files import trees

_VENV = "venv"
_INSTALL_S = 3600
_POLL_S = 0.02
_MESSAGE_CHARACTERS = 450
_FOR_INSTALLER = re.compile(r"UV_\w+|SSL_CERT_\w+|(?i:\w+_proxy)")
_FOR_ANY_PROGRAM = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH")


class Recipe:
    """All that decides what an environment holds."""

    def __init__(self, spec: JobSpec, files: Path | None) -> None:
        assert spec.packages is not None
        self._text = spec.packages
        self._env = {name: spec.env[name] for name in spec.env if _FOR_INSTALLER.fullmatch(name)}
        self._files = files if files and _names_any(self._text, os.listdir(files)) else None
        facts = [self._text, self._env, self._files and spec.files, sys.version, sys.base_prefix]
        self.digest = digest_of(json.dumps(facts, sort_keys=True).encode())

    async def build(self, folder: Path) -> None:
        """Among a copy of the sent files if the requirements name one, as `./tool.whl` does."""
        (project := folder / "project").mkdir()
        if self._files:
            await trees.copy(self._files, project)
        (project / ".requirements.txt").write_text(self._text, encoding="utf-8")
        venv = str(folder / _VENV)
        (downloads := folder / "tmp").mkdir()  # Here it goes with the rest if uv is killed.
        env = _installers_environment() | self._env | {"TMPDIR": str(downloads)}
        await _uv(project, env, "venv", "--no-project", "--python", sys.executable, venv)
        options = ("--python", venv, "--compile-bytecode", "--requirement", ".requirements.txt")
        await _uv(project, env, "pip", "install", *options)


def overlay(shared: Path, own: Path) -> None:
    """What a task installs goes here. It finds the job's packages next, and Volery's last."""
    shared /= _VENV
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(own)}))
    packages.mkdir(parents=True)
    (own / "bin").mkdir()
    (own / "pyvenv.cfg").write_bytes((shared / "pyvenv.cfg").read_bytes())
    for name in ("python", "python3", f"python3.{sys.version_info.minor}"):
        (own / "bin" / name).symlink_to((shared / "bin" / "python").resolve())
    for name in ("pip", "pip3"):  # Or the node's own would be found, and install there.
        (own / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(find_uv_bin())} pip "$@"\n')
        (own / "bin" / name).chmod(0o755)
    job = str(shared / packages.relative_to(own))
    volerys = [str(Path(volery.__file__).parent.parent), *sys.path[1:]]
    script = f"import site, sys; site.addsitedir({job!a}); sys.path += {volerys!a}\n"
    (packages / "volery.pth").write_text(script)


def programs_of(shared: Path, own: Path) -> list[str]:
    return [str(own / "bin"), str(shared / _VENV / "bin")]


def _names_any(requirements: str, files: list[str]) -> bool:
    words = re.split(r"[\s/=:\[]+", requirements)
    return not {".", *files}.isdisjoint(words)


def _installers_environment() -> dict[str, str]:
    """A build runs the user's code, so the agent's other variables are kept from it."""
    names = (n for n in os.environ if n in _FOR_ANY_PROGRAM or _FOR_INSTALLER.fullmatch(n))
    return {name: os.environ[name] for name in names}


async def _uv(cwd: Path, env: dict[str, str], *arguments: str) -> None:
    command = [find_uv_bin(), "--quiet", "--no-cache", "--color=never", *arguments]
    if complaint := await _run(command, cwd, env):
        raise VoleryError("invalid", complaint)


def _run_in_a_group(
    command: list[str], cwd: Path, env: dict[str, str], output: int
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        process_group=0,
        preexec_fn=die_with_parent(signal.SIGKILL),
    )


async def _run(command: list[str], cwd: Path, env: dict[str, str]) -> str | None:
    """The program's complaint, if it fails."""
    with tempfile.TemporaryFile(dir=cwd) as output:
        process = _run_in_a_group(command, cwd, env, output.fileno())
        try:
            async with asyncio.timeout(_INSTALL_S):
                while not _has_exited(process.pid):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            return "the installer took over an hour"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not process.returncode:
            return None
        output.seek(0)
        return _gist(output.read(1 << 20).decode(errors="replace")) or "the installer was killed"


def _has_exited(pid: int) -> bool:
    """It is not collected here, so that its id goes on naming its group."""
    return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def _gist(output: str) -> str:
    """On one line. uv says first what it could not do, and a failed build says last why."""
    text = " ".join(re.sub("[×│├╰─▶]", " ", output).split())  # noqa: RUF001
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= _MESSAGE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
