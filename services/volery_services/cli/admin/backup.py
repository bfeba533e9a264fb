"""`volery backup`, `restore` and `bootstrap`. They need the services' credential."""

import asyncio
import contextlib
import errno
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from volery.errors import VoleryError
from volery.text import printable
from volery.transport.bus import Bus
from volery.transport.home import (
    SERVICE_CREDENTIAL,
    Credential,
    credential_file,
    find_home,
    replacing,
)
from volery_services.cli.flags import switch
from volery_services.cli.terminal import say

if TYPE_CHECKING:
    from volery_services.backup.checking import Backup
    from volery_services.backup.inventory import Gap
    from volery_services.store.bucket import Bucket

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, allow_dash=True)]

_STDIO = Path("-")
_GAPS_SHOWN = 20


@app.command()
def backup(
    file: File,
    jobs_only: Annotated[
        bool, switch("--jobs-only", "Leave out all output, files and checkpoints.")
    ] = False,
) -> None:
    """Save jobs, users, nodes, results, output, sent files and checkpoints while the cluster runs.

    With - for FILE, write to standard output.
    """
    from volery_services.backup.saving import save
    from volery_services.scheduler.shell.backup import take

    async def work(to: IO[bytes]) -> tuple[str, list["Gap"]]:
        async with await _connect() as bus:
            if not jobs_only:
                report = await save(bus, to, _temporary_folder(), _bucket(bus))
                return f"{report.jobs} job(s), {report.nodes} node(s), {report.data}", report.gaps
            state, data = await take(bus)
        to.write(data)
        return f"{len(state.jobs)} job(s) and {len(state.nodes)} node(s)", []

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Remove the partial file on TERM.
    with _open_output(file) as to, _explaining_index_errors():
        saved, gaps = asyncio.run(work(to))
    say(f"saved {saved} to {'standard output' if file == _STDIO else file}")
    if gaps:
        say("these had been discarded, evicted or lost, so the backup lacks them:")
        for gap in gaps[:_GAPS_SHOWN]:
            say(f"  {gap}")
        if len(gaps) > _GAPS_SHOWN:
            say(f"  and {len(gaps) - _GAPS_SHOWN:,} more, which `volery restore` will list")


@app.command()
def restore(
    file: File,
    replace: Annotated[bool, switch("--replace", "Replace existing jobs.")] = False,
    check: Annotated[
        bool, switch("--check", "Only check the file. This needs no cluster.")
    ] = False,
) -> None:
    """Check a backup, add its files and output to the store, and replace the scheduler's log.

    The bus must be running, and no scheduler. With - for FILE, read standard input. What could not
    be brought back is listed on standard output. An interrupted restore can be run again.

    Job ids skip ahead. Nothing starts until each node has rejoined or its grace has passed, and
    attempts that the backup does not know are killed.
    """
    from volery_services.backup import restoring

    async def work(saved: "Backup") -> None:
        async with await _connect() as bus:
            report = await restoring.restore(bus, saved, replace=replace, bucket=_bucket(bus))
        data = f", {report.data}" if saved.file else " from a backup without files or output"
        say(f"restored {report.jobs} job(s){data}; start a scheduler to carry on")
        if report.gaps:
            say("neither the backup nor the store has these, so they were not brought back:")
        for gap in report.gaps:
            print(printable(str(gap)))

    with _open_verified(file) as saved, _explaining_index_errors():
        if check:
            data = "with their files and output" if saved.file else "without files or output"
            say(f"the backup is whole, and holds {len(saved.state.jobs)} job(s) {data}")
        else:
            asyncio.run(work(saved))


@app.command()
def bootstrap(
    wait: Annotated[bool, switch("--wait", "Wait a minute for the bus.")] = False,
) -> None:
    """Start a cluster with no jobs, if schedulers refuse an empty log. An existing log is kept."""
    from volery_services.backup.streams import with_retries
    from volery_services.scheduler.shell import backup

    async def work() -> bool:
        async with await (with_retries(_connect) if wait else _connect()) as bus:
            return await backup.bootstrap(bus)

    say("began a log with no jobs" if asyncio.run(work()) else "there is a log; nothing changed")


@contextlib.contextmanager
def _open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open the backup for writing. An older file is replaced only once the new one is on disk."""
    if path == _STDIO:
        if sys.stdout.isatty():
            cause = "standard output is a terminal, which would damage the backup"
            raise VoleryError("invalid", f"{cause}; redirect it, and in a container use no TTY")
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            yield stdout
        return
    try:
        with replacing(path, remedy="; for a pipe, use `volery backup -`") as file:
            yield file
        os.fsync(folder := os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        os.close(folder)
    except OSError as error:
        raise VoleryError("failed", f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _open_verified(path: Path) -> Iterator["Backup"]:
    """Read the backup through to verify it, and yield it. Errors name the file."""
    from volery_services.backup.checking import checked

    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if path == _STDIO else stack.enter_context(path.open("rb"))
        if file.isatty():
            raise VoleryError("invalid", "a backup cannot come from a terminal; redirect a file")
        name = "standard input" if path == _STDIO else path
        try:
            saved = stack.enter_context(checked(file, _temporary_folder()))
        except VoleryError as error:
            raise VoleryError(error.code, f"{name}: {error}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            cause = f"no room for a copy in {_temporary_folder() or tempfile.gettempdir()}"
            raise VoleryError("failed", f"{name}: {cause}; set TMPDIR, or give a file") from None
        yield saved


@contextlib.contextmanager
def _explaining_index_errors() -> Iterator[None]:
    import sqlite3

    try:
        yield
    except sqlite3.OperationalError as error:
        message = f"cannot write a temporary index: {error}; set TMPDIR to a directory with room"
        raise VoleryError("failed", message) from None


def _temporary_folder() -> Path | None:
    """Return the home for large temporary files unless `TMPDIR` is set, as `/tmp` may be RAM."""
    home = find_home()
    return home if "TMPDIR" not in os.environ and os.access(home, os.W_OK) else None


def _bucket(bus: Bus) -> "Bucket | None":
    from volery_services.cli.hosting.settings import Settings
    from volery_services.store.bucket import Bucket

    settings = Settings.load(find_home()).bucket
    return settings and Bucket(bus, settings)


async def _connect() -> Bus:
    from volery.runtime import logs

    logs.configure("error")
    return await Bus.connect(Credential.load(credential_file(SERVICE_CREDENTIAL)), "backup")
