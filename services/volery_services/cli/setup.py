"""The commands that fill a home with credentials."""

from pathlib import Path
from typing import Annotated

import typer

from volery.blocking import Client
from volery.errors import VoleryError
from volery.home import CLIENT_CREDENTIAL, SERVICE_CREDENTIAL, Credential, find_home
from volery_services.cli.terminal import say

app = typer.Typer()

Port = Annotated[int | None, typer.Option(min=1, max=65530, help="The bus's port. Default 4747.")]


@app.command()
def init(
    port: Port = None,
    servers: Annotated[
        int | None, typer.Option(metavar="1|3", help="Bus servers, on consecutive ports.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Not 127.0.0.1. The bus has no TLS.")
    ] = None,
) -> None:
    """Write the bus's configuration and credentials. It is safe to repeat."""
    from volery_services.bus.server import configure

    if servers not in (None, 1, 3):
        raise typer.BadParameter("must be 1 or 3", param_hint="--servers")
    home = find_home()
    credential = configure(home, port, servers, listen)
    say(f"{home} is set up for user {credential.user} at {credential.url}")


@app.command()
def connect(file: Annotated[Path, typer.Argument(metavar="FILE", exists=True)]) -> None:
    """Use the cluster that this credential file names."""
    home, credential = find_home(), Credential.read(file)
    if (home / SERVICE_CREDENTIAL).exists():
        raise VoleryError("conflict", f"{home} has a cluster of its own; set another VOLERY_HOME")
    with Client(file) as client:
        count = len(client.nodes())
    credential.write(home / CLIENT_CREDENTIAL)
    say(f"connected to {credential.url} as {credential.user}; it has {count} node(s)")
