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
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential, credential_file, find_home
from volery_services.cli.terminal import printable, say

if TYPE_CHECKING:
    from volery_services.backup.checking import Backup
    from volery_services.backup.inventory import Gap

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, allow_dash=True)]

_STANDARD = Path("-")
_GAPS_SHOWN = 20


@app.command()
def backup(
    file: File,
    jobs_only: Annotated[
        bool, typer.Option("--jobs-only", help="Leave out all output, files and checkpoints.")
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
                report = await save(bus, to, _scratch())
                return f"{report.jobs} job(s), {report.nodes} node(s), {report.data}", report.gaps
            state, data = await take(bus)
        to.write(data)
        return f"{len(state.jobs)} job(s) and {len(state.nodes)} node(s)", []

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the draft is removed.
    with _written(file) as to, _naming_index_errors():
        saved, gaps = asyncio.run(work(to))
    say(f"saved {saved} to {'standard output' if file == _STANDARD else file}")
    if gaps:
        say("these had been discarded, removed for room or lost, so the backup lacks them:")
        for gap in gaps[:_GAPS_SHOWN]:
            say(f"  {gap}")
        if len(gaps) > _GAPS_SHOWN:
            say(f"  and {len(gaps) - _GAPS_SHOWN:,} more, which `volery restore` will list")


@app.command()
def restore(
    file: File,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the log's jobs.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only check the file. This needs no cluster.")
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
            report = await restoring.restore(bus, saved, replace=replace)
        data = f", {report.data}" if saved.file else " from a backup without files or output"
        say(f"restored {report.jobs} job(s){data}; start a scheduler to carry on")
        if report.gaps:
            say("neither the backup nor the store has these, so they were not brought back:")
        for gap in report.gaps:
            print(printable(str(gap)))

    with _checked(file) as saved, _naming_index_errors():
        if check:
            data = "with their files and output" if saved.file else "without files or output"
            say(f"the backup is whole, and holds {len(saved.state.jobs)} job(s) {data}")
        else:
            asyncio.run(work(saved))


@app.command()
def bootstrap(
    wait: Annotated[bool, typer.Option("--wait", help="Wait a minute for the bus.")] = False,
) -> None:
    """Start a cluster with no jobs, where schedulers refuse an empty log. Any other log is kept."""
    from volery_services.backup.streams import patiently
    from volery_services.scheduler.shell import backup

    async def work() -> bool:
        async with await (patiently(_connect) if wait else _connect()) as bus:
            return await backup.bootstrap(bus)

    say("began a log with no jobs" if asyncio.run(work()) else "there is a log; nothing changed")


@contextlib.contextmanager
def _written(path: Path) -> Iterator[IO[bytes]]:
    """An earlier backup under the same name stays until the new one is whole and on the disk."""
    if path == _STANDARD:
        if sys.stdout.isatty():
            cause = "standard output is a terminal, which would damage the backup"
            raise VoleryError("invalid", f"{cause}; redirect it, and in a container use no TTY")
        with open(sys.stdout.fileno(), "wb", closefd=False) as file:
            yield file
        return
    if path.is_symlink() or (path.exists() and not path.is_file()):
        cause = f"{path} is not a plain file, so it is not replaced"
        raise VoleryError("invalid", f"{cause}; for a pipe, use `volery backup -`")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(".partial", f"{path.name:.50}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
        os.fsync(folder := os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        os.close(folder)
    except OSError as error:
        raise VoleryError("failed", f"cannot write {path}: {error.strerror}") from None
    finally:
        Path(draft).unlink(missing_ok=True)


@contextlib.contextmanager
def _checked(path: Path) -> Iterator["Backup"]:
    from volery_services.backup.checking import checked

    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if path == _STANDARD else stack.enter_context(path.open("rb"))
        if file.isatty():
            raise VoleryError("invalid", "a backup cannot come from a terminal; redirect a file")
        name = "standard input" if path == _STANDARD else path
        try:
            saved = stack.enter_context(checked(file, _scratch()))
        except VoleryError as error:
            raise VoleryError(error.code, f"{name}: {error}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            cause = f"no room for a copy in {_scratch() or tempfile.gettempdir()}"
            raise VoleryError("failed", f"{name}: {cause}; set TMPDIR, or give a file") from None
        yield saved


@contextlib.contextmanager
def _naming_index_errors() -> Iterator[None]:
    import sqlite3

    try:
        yield
    except sqlite3.OperationalError as error:
        message = f"cannot write a temporary index: {error}; set TMPDIR to a directory with room"
        raise VoleryError("failed", message) from None


def _scratch() -> Path | None:
    """Large temporary files go to the home unless `TMPDIR` is set, as `/tmp` may be in memory."""
    home = find_home()
    return home if "TMPDIR" not in os.environ and os.access(home, os.W_OK) else None


async def _connect() -> Bus:
    from volery.runtime import logs

    logs.configure("error")
    return await Bus.connect(Credential.load(credential_file(SERVICE_CREDENTIAL)), "backup")
