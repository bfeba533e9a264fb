"""`volery dashboard` and `volery alerts`, the commands that ask the dashboard service."""

import time
from typing import Annotated

import typer

from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.overview import LINK_LASTS_S, Alert, AskLink, ListAlerts, LoginLink
from volery.messages.verbs import Q, Verb
from volery.text import printable
from volery.transport.connection import Connection
from volery.units import format_seconds
from volery.wire import M
from volery_services.cli.connection import run_connected
from volery_services.cli.flags import option, switch
from volery_services.cli.terminal import JsonFlag, format_time, print_json, print_table, say
from volery_services.dashboard.web.messages import check_url

app = typer.Typer()

_LINK_TIMEOUT_S = 5
_FAILOVER_S = 8


@app.command()
def dashboard(
    url: Annotated[
        str | None, option("The dashboard's address, if you use a tunnel or a proxy.")
    ] = None,
) -> None:
    """Print a one-time link that logs you in to the dashboard."""

    async def ask_for_link(connection: Connection) -> LoginLink:
        # The password goes over the bus, which has it already, and never over HTTP.
        return await _ask(connection, verbs.LINK, AskLink(password=connection.credential.password))

    if url:
        check_url(url, "--url")
    link = run_connected(ask_for_link, _LINK_TIMEOUT_S)
    print(printable(f"{(url or link.url).rstrip('/')}/#ticket={link.ticket}"))
    say(f"open it within {LINK_LASTS_S // 60} minutes; it works once")


@app.command()
def alerts(
    cleared: Annotated[bool, switch("--cleared", "List recently cleared ones.")] = False,
    json: JsonFlag = False,
) -> None:
    """List the cluster's active alerts, the most severe first."""
    reply = run_connected(lambda to: _ask(to, verbs.ALERTS, ListAlerts()), _FAILOVER_S)
    found = reply.cleared if cleared else reply.active
    if json:
        print_json(found)
    elif found:
        print_table(("SEVERITY", "KIND", "SINCE", "FOR", "SUMMARY"), map(_alert_row, found))
    else:
        say("no alerts")


async def _ask(connection: Connection, verb: Verb[Q, M], request: Q) -> M:
    await connection.open()  # A bus that is down must not be blamed on the dashboard.
    try:
        return await connection.ask(verb, request)
    except VoleryError as error:
        hint = "; is `volery serve dashboard` running?" * (error.code == "unavailable")
        raise VoleryError(error.code, error.message + hint) from None


def _alert_row(alert: Alert) -> tuple[str, ...]:
    lasted = format_seconds(max((alert.cleared_at or time.time()) - alert.since, 1))
    return alert.severity, alert.kind, format_time(alert.since), lasted, alert.summary
