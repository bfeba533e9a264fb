"""Tells a script, which is copied into its job, from a command."""

import shutil
import sys
from pathlib import Path

from volery import limits
from volery.errors import VoleryError


def command_fields(command: list[str]) -> dict[str, object]:
    """A first argument that is a file, with no `--` before it, is a script."""
    if not command or sys.argv[-len(command) - 1] == "--":
        return {"command": command}
    path = Path(command[0])
    if path.is_file():
        return {"script": _read(path), "command": command[1:], "name": path.name}
    if not shutil.which(command[0]):
        raise VoleryError("invalid", f"there is no script {path}; put -- before a command")
    return {"command": command}


def _read(path: Path) -> str:
    if (size := path.stat().st_size) > limits.JOB_BYTES:
        message = f"{path} has {size:,} bytes, over the limit of {limits.JOB_BYTES:,}"
        raise VoleryError("too_large", f"{message}; put -- before a program")
    try:
        script = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        message = f"the script {path} is not UTF-8 text; put -- before a program"
        raise VoleryError("invalid", message) from None
    if path.suffix.lower() in (".yaml", ".yml", ".json") and not script.startswith("#!"):
        raise VoleryError("invalid", f"{path} is no script; a job file goes after `submit --file`")
    if path.suffix == ".py" and not script.startswith("#!"):
        return f"#!/usr/bin/env python3\n{script}"
    return script
