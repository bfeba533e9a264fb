"""`volery events`, which prints the cluster's events as they happen."""

import asyncio
import contextlib
import json as jsonlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer
from nats.aio.msg import Msg

from volery.client.blocking import Client
from volery.errors import VoleryError
from volery.messages import subjects
from volery.text import printable, short_list
from volery.transport.bus import Bus
from volery.transport.connection import Connection
from volery_services.cli.connection import run_connected
from volery_services.cli.flags import named_as_flags, option, since_time, switch
from volery_services.cli.terminal import format_time, print_json, say

app = typer.Typer()

_CHECK_EVERY_S = 0.5
_BACKLOG = 1_000

Body = dict[str, Any]
"""An event as raw JSON, so that the fields and kinds of a later release are shown too."""
EventKind = StrEnum("EventKind", "JOB NODE ALERT TOPOLOGY REFUSED")


@dataclass(frozen=True)
class Filter:
    kinds: list[EventKind]
    jobs: list[int]
    nodes: list[str]
    users: list[str]

    def matches(self, kind: str, body: Body) -> bool:
        """Return whether the event has a wanted kind, and any wanted job, node or user."""
        if self.kinds and kind not in self.kinds:
            return False
        alert = body.get("alert", {})
        topics: list[tuple[list[Any], list[Any]]] = [
            (self.jobs, [body.get("id"), *alert.get("jobs", ())]),
            (self.nodes, [body.get("name"), *alert.get("nodes", ()), *alert.get("hosts", ())]),
            (self.users, [body.get("user")]),
        ]
        hits = [any(map(wanted.__contains__, found)) for wanted, found in topics if wanted]
        return not hits or any(hits)


@app.command()
def events(
    kinds: Annotated[list[EventKind] | None, typer.Argument(metavar="[KIND]...")] = None,
    job: Annotated[list[int] | None, option("Repeatable.", "ID")] = None,
    node: Annotated[list[str] | None, option("Repeatable.", "NAME")] = None,
    user: Annotated[list[str] | None, option("Repeatable.", "NAME")] = None,
    since: Annotated[
        str | None,
        option("Your own jobs' changes from then on, with none missed: 2h, 08:00.", "WHEN"),
    ] = None,
    json: Annotated[bool, switch("--json", "Print each event as JSON.")] = False,
) -> None:
    """Print events as they happen, until Ctrl-C. KIND: job, node, alert, topology, refused."""
    wanted = Filter(kinds or [], job or [], node or [], user or [])
    with contextlib.suppress(KeyboardInterrupt):
        if since is None:
            run_connected(lambda connection: _follow(connection, wanted, json))
        else:
            _follow_changes(since_time(since), wanted, json)


def _follow_changes(since: float, wanted: Filter, as_json: bool) -> None:
    if wanted.nodes or wanted.users or {*wanted.kinds} - {EventKind.JOB, EventKind.REFUSED}:
        raise VoleryError("invalid", "--since: only the changes of your own jobs are kept")
    with Client() as client, named_as_flags({"since"}):
        for change in client.changes(since=datetime.fromtimestamp(since, UTC), follow=True):
            body = change.model_dump(mode="json")
            if not wanted.matches(EventKind.JOB if change.id else EventKind.REFUSED, body):
                continue
            which = f"job {change.id}" if change.id else f"job {change.key or change.name}".strip()
            _print(body, f"{which}: {change.state}, {change.reason}", as_json)


def _print(body: Body, description: str, as_json: bool) -> None:
    if as_json:
        print_json(body, indent=None)
    else:
        print(printable(f"{format_time(body['at'])}  {description}"), flush=True)


async def _follow(connection: Connection, wanted: Filter, as_json: bool) -> None:
    async for message in _subscribe(await connection.open()):
        kind, body = message.subject.split(".")[2], jsonlib.loads(message.data)
        if wanted.matches(kind, body):
            body = {"subject": message.subject, **body}
            _print(body, describe(kind, body), as_json)


async def _subscribe(bus: Bus) -> AsyncIterator[Msg]:
    backlog: asyncio.Queue[Msg] = asyncio.Queue(_BACKLOG)
    async with bus.subscribed(subjects.EVENTS, backlog.put):
        await bus.ping()
        say("following events")
        reporting = asyncio.create_task(_report_disconnects(bus))
        try:
            while True:
                yield await backlog.get()
        finally:
            reporting.cancel()


async def _report_disconnects(bus: Bus) -> None:
    reported: int | str = bus.connections
    while True:
        await asyncio.sleep(_CHECK_EVERY_S)
        present = bus.connections if bus.is_connected else str(bus.refusal or "the bus is down")
        if present != reported:
            say(present if isinstance(present, str) else "reconnected; events may have been missed")
            reported = present


def describe(kind: str, body: Body) -> str:
    match kind, body:
        case EventKind.JOB, {"id": job, "user": user, "state": state, **rest}:
            code = f", exit code {rest['exit_code']}" if rest.get("exit_code") else ""
            return f"job {job} of {user}: {state}{code}"
        case EventKind.NODE, {"name": name, "state": state, "reason": reason}:
            return f"node {name}: {state}, {reason}"
        case EventKind.ALERT, {"state": state, "alert": {"summary": summary}}:
            return f"alert {state}: {summary}"
        case EventKind.REFUSED, {"user": user, "error": {"message": message}}:
            return f"refused a job of {user}: {message}"
        case EventKind.TOPOLOGY, {"cluster": cluster, "size": size, "joined": joined, "left": left}:
            return f"cluster {cluster}: {size} host(s){_listed(joined=joined, left=left)}"
        case EventKind.TOPOLOGY, {"unreachable_pairs": count, "broken": broken, "healed": healed}:
            pairs = _listed(broken=[*map("/".join, broken)], healed=[*map("/".join, healed)])
            return f"reach: {count} unreachable pair(s){pairs}"
    return jsonlib.dumps(body)


def _listed(**groups: list[str]) -> str:
    return "".join(f"; {name}: {short_list(items)}" for name, items in groups.items() if items)
