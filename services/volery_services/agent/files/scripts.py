"""Runs a submitted script's text as if it were at the path of the user's original file.

A script finds its modules and its data beside itself, but the user may edit or delete the original
as soon as it is submitted. So:

- In the scratch folder, the text is written to the script's own path.
- Python and the Bourne shells read a private copy, and are told the original's path.
- Any other script runs from a hidden copy beside the original, which is removed afterwards. If it
  asks for its own name and the original is unchanged, the original runs.
"""

import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from volery.files.blobs import off_loop
from volery.messages.stored_job import StoredJob
from volery_services.agent import layout
from volery_services.agent.files.checkpoints import on_shared_fs
from volery_services.agent.files.trees import open_no_follow
from volery_services.agent.isolation.tenant import Tenant

_SHELL = re.compile(r"(ba|da|z|k|a)?sh")
_PYTHON = re.compile(r"(python|pypy)(3[\d.]*)?")
_KNOWS_IF_SOURCED = re.compile(r"BASH_SOURCE|ZSH_EVAL_CONTEXT|\(return\b")
_IMPORTS_ITSELF = re.compile("multiprocessing|spawn|ProcessPool")
_NAMES_ITSELF = re.compile(r"\$0\b|PROGRAM_(NAME|FILE)|__FILE__|__filename|argv\[1\]|commandArgs")
_RUN_AS_ORIGINAL = """\
def run(os, sys):
    del globals()["run"], sys.argv[0]
    with open(sys.argv.pop(0), "rb") as copy:
        text = copy.read()
    globals()["__file__"] = path = os.path.join(os.getcwd(), sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(text, path, "exec"), globals())
    except Exception as error:
        error.__traceback__ = error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
run(__import__("os"), __import__("sys"))
"""


class Script(NamedTuple):
    argv: list[str]
    """The interpreter and script, which go before the job's arguments."""
    exec_cwd: str | None = None
    """Where the interpreter must start, if not in the job's start folder."""
    hidden_copy: str | None = None


def interpreter_of(text: str, path: str = "") -> list[str]:
    """Return the interpreter and its one optional argument, as Linux parses the `#!` line."""
    line = text.partition("\n")[0].removeprefix("#!") if text.startswith("#!") else ""
    return line.strip().split(maxsplit=1) or (["python3"] if path.endswith(".py") else ["/bin/sh"])


def install_privately(text: str, folder: Path, tenant: Tenant) -> Script:
    """Write a script that was submitted without a path into the keeper's folder."""
    return Script([*interpreter_of(text), _private_copy(text, folder, tenant)])


async def install(spec: StoredJob, start: str, folder: Path, tenant: Tenant, key: str) -> Script:
    """Install a script that has a path, for a rank starting in `start`. Use the rank's rights."""
    assert spec.script is not None and spec.script_path is not None  # noqa: PT018
    text, scratch = spec.script, folder / layout.SCRATCH
    interpreter = interpreter_of(text, spec.script_path)
    is_unmounted = spec.image and not (spec.submit_dir == start and _stays_inside(spec.script_path))
    is_in_scratch = spec.brings_files or start == str(scratch) or is_unmounted
    name, base = spec.script_path, str(scratch) if is_in_scratch else spec.submit_dir or start
    if is_in_scratch and not _stays_inside(name):
        name = os.path.basename(name)
    path = os.path.join(base, name)
    typed = (f"./{name}" if name.startswith("-") else name) if base == start else path
    if is_in_scratch and await off_loop(_write_inside, scratch, path, text):
        return Script([*interpreter, typed])
    program, is_unchanged = _program_of(interpreter), await on_shared_fs(_has_text, path, text)
    if _SHELL.fullmatch(program):
        return _for_a_shell(interpreter, text, typed, start, folder, tenant)
    if _PYTHON.fullmatch(program) and (is_unchanged or not _IMPORTS_ITSELF.search(text)):
        copy = _private_copy(text, folder, tenant)
        return Script([*interpreter, "-c", _RUN_AS_ORIGINAL, copy, typed])
    if is_unchanged and _NAMES_ITSELF.search(text) and not program.endswith("awk"):
        return Script([*interpreter, typed])
    hidden = os.path.join(os.path.dirname(path), f".volery-{key}-{os.path.basename(path)[-200:]}")
    try:
        await on_shared_fs(_write, hidden, text)
    except OSError:  # A user who cannot write there is not about to edit the original either.
        path = typed if is_unchanged else _private_copy(text, folder, tenant)
        return Script([*interpreter, path])
    return Script([*interpreter, hidden], hidden_copy=hidden)


def _private_copy(text: str, folder: Path, tenant: Tenant) -> str:
    tenant.write(path := folder / layout.SCRIPT, text.encode(), 0o700)
    return str(path)


def _program_of(interpreter: list[str]) -> str:
    words = (os.path.basename(word) for word in " ".join(interpreter).split())
    return next((w for w in words if w != "env" and not w.startswith("-") and "=" not in w), "")


def _stays_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in path.split("/")


def _for_a_shell(
    interpreter: list[str], text: str, typed: str, start: str, folder: Path, tenant: Tenant
) -> Script:
    """Install a shell script so that `$0` and `BASH_SOURCE` name the original.

    `BASH_SOURCE` is the path that the shell opened, so the shell starts in an empty folder with a
    copy at that relative path. The copy's first line also does a `cd`, so line numbers stay right.
    """
    if os.path.isabs(typed) and not _KNOWS_IF_SOURCED.search(text):
        copy = shlex.quote(_private_copy(text, folder, tenant))
        return Script([*interpreter, "-c", f". {copy}", typed])
    if not _stays_inside(typed):
        typed = os.path.relpath(os.path.join(start, typed), start)
    top = folder / layout.SCRIPT
    mirror = top.joinpath(*["up"] * Path(typed).parts.count(".."))
    copy_path = Path(os.path.normpath(mirror / typed))
    for place in sorted({mirror, *mirror.parents, *copy_path.parents} - set(top.parents)):
        place.mkdir()
        place.chmod(0o711)
    prologue = f"{{ cd -- {shlex.quote(start)} || exit; unset OLDPWD; }} 2>/dev/null; "
    tenant.write(copy_path, (prologue + text).encode(), 0o700)
    return Script([*interpreter, typed], str(mirror))


def _write_inside(scratch: Path, path: str, text: str) -> bool:
    """Write the script unless it is already there. Return False if a link leads out of scratch."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(scratch)):
        return False
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if Path(path).read_bytes() == text.encode():
            return True
        os.unlink(path := os.path.realpath(path))
    _write(path, text)
    return True


def _has_text(path: str, text: str) -> bool:
    """Return whether the file still holds the script, ignoring line ends and a byte-order mark."""
    try:
        with open(os.path.realpath(path), encoding="utf-8-sig", opener=open_no_follow) as file:
            found = file.read(len(text) + 1)
    except (OSError, UnicodeError):
        return False
    return found == text


def _write(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
        file.write(text.encode())
