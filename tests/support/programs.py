"""Other nats-server programs than the current one that the suite runs on."""

import shutil

from volery_services.bus.program import version_of


def find_old_server():
    """Return the path of the system's nats-server if it is a 2.9."""
    program = shutil.which("nats-server", path="/usr/sbin:/usr/bin")
    return program if program and version_of(program)[:2] == (2, 9) else None


def stand_in(version):
    """Return a script that prints a version as nats-server does, and serves nothing."""
    return f"#!/bin/sh\necho 'nats-server: v{version}'\n".encode()


def write_stand_in(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "nats-server").write_bytes(stand_in(version))
    path.chmod(0o755)
    return path
