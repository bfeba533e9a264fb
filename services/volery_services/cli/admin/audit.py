"""`volery audit`, which shows admins who did what."""

from typing import Annotated

import typer

from volery.messages import verbs
from volery.messages.feeds import ReadAudit
from volery.text import printable
from volery.transport.connection import Connection
from volery.wire import build
from volery_services.cli.connection import run_connected
from volery_services.cli.flags import option, since_time, switch
from volery_services.cli.terminal import format_time, print_json, say

app = typer.Typer()


@app.command()
def audit(
    since: Annotated[str | None, option("From then on: 2h, 08:00, 2030-01-31.", "WHEN")] = None,
    user: Annotated[str | None, option("Only what this user did.", "NAME")] = None,
    json: Annotated[bool, switch("--json", "Print each entry as JSON.")] = False,
) -> None:
    """Show who submitted, cancelled or changed what, oldest first."""
    request = build(ReadAudit, since=0 if since is None else since_time(since), user=user)

    async def show(connection: Connection) -> None:
        incomplete_until = None
        async for page in connection.pages(verbs.AUDIT, request):
            incomplete_until = incomplete_until or page.incomplete_until
            for it in page.entries:
                if json:
                    print_json(it, indent=None)
                else:
                    words = format_time(it.at), it.user, it.action, it.target, it.details
                    print(printable("  ".join(words)).rstrip())
        if incomplete_until:
            say(f"some entries up to {format_time(incomplete_until)} were dropped for room")

    run_connected(show)
