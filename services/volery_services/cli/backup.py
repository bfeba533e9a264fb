"""`volery backup` and `volery restore`. Both need the services' credential, so run them there."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from volery.bus import Bus
from volery.errors import VoleryError
from volery.home import SERVICE_CREDENTIAL, Credential, credential_file, write_private
from volery_services.cli.terminal import say

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)]


@app.command()
def backup(file: File) -> None:
    """Save all jobs and nodes to a file, while the cluster runs. Output is not included."""
    from volery_services.scheduler.backup import take

    async def work() -> None:
        async with await _connect() as bus:
            state, data = await take(bus)
        write_private(file, data)
        say(f"saved {len(state.jobs)} job(s) and {len(state.nodes)} node(s) to {file}")

    asyncio.run(work())


@app.command()
def restore(
    file: File,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the log's jobs.")] = False,
) -> None:
    """Replace the scheduler's log with a backup.

    The bus must be running, and no scheduler. Job ids skip ahead. Nothing starts until each node
    has rejoined or its grace has passed, and attempts that the backup does not know are killed.
    """
    from volery_services.scheduler import backup, snapshot

    try:
        state = snapshot.load(file.read_bytes())
    except VoleryError as error:
        raise VoleryError(error.code, f"{file}: {error}") from None

    async def work() -> None:
        async with await _connect() as bus:
            await backup.restore(bus, state, replace=replace)

    asyncio.run(work())
    say(f"restored {len(state.jobs)} job(s); start a scheduler to carry on")


async def _connect() -> Bus:
    from volery.runtime import logs

    logs.configure("error")
    return await Bus.connect(Credential.load(credential_file(SERVICE_CREDENTIAL)), "backup")
