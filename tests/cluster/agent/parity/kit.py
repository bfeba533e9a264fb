"""Helpers for the tests that compare a job with the same command on the user's machine."""

import os
import subprocess
import sys

from tests.support.cluster import VOLERY


def in_a_shell(cluster, folder, script, stdin=subprocess.DEVNULL, **variables):
    """Run shell text in which `volery` is the command. Its stdout and stderr are text."""
    (programs := folder.parent / f"{folder.name}-bin").mkdir(exist_ok=True)
    (volery := programs / "volery").write_text(f'#!/bin/sh\nexec {" ".join(VOLERY)} "$@"\n')
    volery.chmod(0o755)
    path = os.pathsep.join((str(programs), os.path.dirname(sys.executable), os.environ["PATH"]))
    return subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=cluster.env | {"PATH": path} | variables,
        stdin=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=200,
    )
