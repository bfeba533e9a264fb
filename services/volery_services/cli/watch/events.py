"""`volery events` and `volery alerts`: what happens in the cluster, and what is wrong with it."""

import asyncio
import contextlib
import json as jsonlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import typer
from nats.aio.msg import Msg

from volery.client.asynchronous import AsyncClient, connection_of
from volery.errors import VoleryError
from volery.messages import subjects, verbs
from volery.messages.overview import Alert, Alerts, ListAlerts
from volery.transport.bus import Bus
from volery.units import format_seconds
from volery_services.cli.terminal import JsonFlag, print_json, print_table, printable, say
from volery_services.cli.words import some

app = typer.Typer()

_LOOK_S = 0.5
_BACKLOG = 1_000
_FAILOVER_S = 8.0

Body = dict[str, Any]
"""An event as it came, so that the fields and kinds of a later release are shown too."""


class Kind(StrEnum):
    JOB = "job"
    NODE = "node"
    ALERT = "alert"
    TOPOLOGY = "topology"
    REFUSED = "refused"


@dataclass(frozen=True)
class Filter:
    kinds: list[Kind]
    jobs: list[int]
    nodes: list[str]
    users: list[str]

    def passes(self, kind: str, body: Body) -> bool:
        """It must be of one of the kinds, and about any one of the jobs, nodes and users."""
        if self.kinds and kind not in self.kinds:
            return False
        alert = body.get("alert", {})
        topics: list[tuple[list[Any], list[Any]]] = [
            (self.jobs, [body.get("id"), *alert.get("jobs", ())]),
            (self.nodes, [body.get("name"), *alert.get("nodes", ()), *alert.get("hosts", ())]),
            (self.users, [body.get("user")]),
        ]
        matches = [any(map(wanted.__contains__, found)) for wanted, found in topics if wanted]
        return not matches or any(matches)


@app.command()
def events(
    kinds: Annotated[list[Kind] | None, typer.Argument(metavar="[KIND]...")] = None,
    job: Annotated[list[int] | None, typer.Option(metavar="ID", help="Repeatable.")] = None,
    node: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    user: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON line an event.")] = False,
) -> None:
    """Print events as they happen, until Ctrl-C. KIND: job, node, alert, topology, refused."""
    wanted = Filter(kinds or [], job or [], node or [], user or [])
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_follow(wanted, json))


@app.command()
def alerts(
    cleared: Annotated[bool, typer.Option("--cleared", help="The latest that are over.")] = False,
    json: JsonFlag = False,
) -> None:
    """List what is wrong with the cluster, the gravest first."""
    known = asyncio.run(_ask_for_alerts())
    found = known.cleared if cleared else known.active
    if json:
        print_json(found)
    elif found:
        print_table(("SEVERITY", "KIND", "SINCE", "FOR", "SUMMARY"), map(_alert_row, found))
    else:
        say("no alerts")


async def _follow(wanted: Filter, as_json: bool) -> None:
    async with AsyncClient() as client:
        async for message in _heard(await connection_of(client).open()):
            kind, body = message.subject.split(".")[2], jsonlib.loads(message.data)
            if not wanted.passes(kind, body):
                continue
            body = {"subject": message.subject, **body}
            if as_json:
                print_json(body, indent=None)
            else:
                print(printable(f"{_moment(body['at'])}  {describe(kind, body)}"), flush=True)


async def _heard(bus: Bus) -> AsyncIterator[Msg]:
    backlog: asyncio.Queue[Msg] = asyncio.Queue(_BACKLOG)
    async with bus.subscribed(subjects.EVENTS, backlog.put):
        await bus.ping()
        say("following events")
        telling = asyncio.create_task(_tell_of_gaps(bus))
        try:
            while True:
                yield await backlog.get()
        finally:
            telling.cancel()


async def _tell_of_gaps(bus: Bus) -> None:
    told: int | str = bus.connections
    while True:
        await asyncio.sleep(_LOOK_S)
        present = bus.connections if bus.is_connected else str(bus.refusal or "the bus is away")
        if present != told:
            say(present if isinstance(present, str) else "back; events may have been missed")
            told = present


def describe(kind: str, body: Body) -> str:
    match kind, body:
        case Kind.JOB, {"id": job, "user": user, "state": state, **rest}:
            code = f", exit code {rest['exit_code']}" if rest.get("exit_code") else ""
            return f"job {job} of {user}: {state}{code}"
        case Kind.NODE, {"name": name, "state": state, "reason": reason}:
            return f"node {name}: {state}, {reason}"
        case Kind.ALERT, {"state": state, "alert": {"summary": summary}}:
            return f"alert {state}: {summary}"
        case Kind.REFUSED, {"user": user, "error": {"message": message}}:
            return f"refused a job of {user}: {message}"
        case Kind.TOPOLOGY, {"cluster": cluster, "size": size, "joined": joined, "left": left}:
            return f"cluster {cluster}: {size} host(s){_listed(joined=joined, left=left)}"
        case Kind.TOPOLOGY, {"unreachable_pairs": count, "broken": broken, "healed": healed}:
            pairs = _listed(broken=[*map("/".join, broken)], healed=[*map("/".join, healed)])
            return f"reach: {count} unreachable pair(s){pairs}"
    return jsonlib.dumps(body)


def _listed(**groups: list[str]) -> str:
    return "".join(f"; {name}: {some(items)}" for name, items in groups.items() if items)


async def _ask_for_alerts() -> Alerts:
    async with AsyncClient(timeout_s=_FAILOVER_S) as client:
        try:
            return await connection_of(client).ask(verbs.ALERTS, ListAlerts())
        except VoleryError as error:
            hint = "; is `volery serve dashboard` running?" * (error.code == "unavailable")
            raise VoleryError(error.code, error.message + hint) from None


def _alert_row(alert: Alert) -> tuple[str, ...]:
    lasted = format_seconds(max((alert.cleared_at or time.time()) - alert.since, 1))
    return alert.severity, alert.kind, _moment(alert.since), lasted, alert.summary


def _moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"
