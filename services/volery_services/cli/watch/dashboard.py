"""`volery dashboard`: a link that logs in to the dashboard."""

import asyncio
from typing import Annotated

import typer

from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.dashboard import LINK_LASTS_S, AskLink, LoginLink
from volery.transport.connection import Connection
from volery.transport.home import CLIENT_CREDENTIAL, Credential, credential_file
from volery_services.cli.terminal import printable, say
from volery_services.dashboard.web.messages import check_url

app = typer.Typer()

_PATIENCE_S = 5


@app.command()
def dashboard(
    url: Annotated[
        str | None,
        typer.Option(help="Where you reach it, if that is through a port-forward or the like."),
    ] = None,
) -> None:
    """Print a link that logs you in to the dashboard, once."""
    if url:
        check_url(url, "--url")
    link = asyncio.run(_ask(Credential.load(credential_file(CLIENT_CREDENTIAL))))
    print(printable(f"{(url or link.url).rstrip('/')}/#ticket={link.ticket}"))
    say(f"open it within {LINK_LASTS_S // 60} minutes; it works once")


async def _ask(credential: Credential) -> LoginLink:
    """Over the bus, so that the password goes nowhere that it does not go anyway."""
    connection = Connection(credential, _PATIENCE_S)
    await connection.open()
    try:
        return await connection.ask(verbs.LINK, AskLink(password=credential.password))
    except VoleryError as error:
        if error.code != "unavailable":
            raise
        message = "no dashboard answered; is `volery serve dashboard` running?"
        raise VoleryError("unavailable", message) from None
    finally:
        await connection.close()
