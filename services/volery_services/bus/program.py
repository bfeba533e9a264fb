"""Finds the nats-server program on this machine, and reads its version."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from volery.errors import VoleryError
from volery.transport.bus import Version, parse_version

NAME = "nats-server"
VARIABLE = "VOLERY_NATS_SERVER"

_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin")
"""These are searched after PATH, since Debian's /usr/sbin is not on an ordinary user's."""


def own_folders() -> list[Path]:
    """Return the folders in which `volery install-server` may put a server, the best first.

    A virtual environment's server is found by every account that runs that Volery, such as a
    systemd unit's. Neither folder depends on `$VOLERY_HOME`, so all clusters share the program.
    """
    environment = [Path(sys.prefix, "bin")] if sys.prefix != sys.base_prefix else []
    return [*environment, platformdirs.user_data_path("volery") / "bin"]


def default_program() -> str | None:
    """Return the server that Volery installed, or else the system's, if there is either."""
    return _look_up(NAME, own_folders())


def find_program() -> str:
    """Return the server that `$VOLERY_NATS_SERVER` names, or else the default one."""
    if name := os.environ.get(VARIABLE):
        if program := _look_up(name, []):
            return program
        raise VoleryError("not_found", f"${VARIABLE} names {name}, which is not installed")
    if program := default_program():
        return program
    raise VoleryError("not_found", f"{NAME} is not installed; run `volery install-server`")


def version_of(program: str | Path) -> Version:
    """Run the program to learn its version. Raise if it does not run on this machine."""
    try:
        done = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise VoleryError("failed", f"{NAME} does not run: {error}") from None
    version = parse_version(done.stdout.decode(errors="replace"))
    if done.returncode or not version:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise VoleryError("failed", f"{program} does not run: {cause or 'it printed no version'}")
    return version


def _look_up(name: str, first: list[Path]) -> str | None:
    folders = (*map(str, first), os.environ.get("PATH", os.defpath), *_SYSTEM_FOLDERS)
    return shutil.which(name, path=os.pathsep.join(folders))
