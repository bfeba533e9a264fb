"""The command that accounts for use, by user."""

import asyncio
from datetime import datetime
from typing import Annotated

import typer
from typer.models import OptionInfo

from volery.client.asynchronous import AsyncClient, connection_of
from volery.client.blocking import Client
from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.accounting import AskUsage, Usage, UserStorage, UserUsage
from volery.units import Size
from volery.wire import build
from volery_services.cli.flags import named_as_flags
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say

app = typer.Typer()

_STORE_PATIENCE_S = 5.0
_HEADER = (
    *("USER", "JOBS", "TASKS COMPLETED", "TASKS FAILED"),
    *("CPU RESERVED", "CPU USED", "GPU RESERVED", "GiB HOURS", "FILES", "QUOTA", "OUTPUT"),
)


def _day(about: str) -> OptionInfo:
    option: OptionInfo = typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=about)
    return option


@app.command()
def usage(
    since: Annotated[datetime | None, _day("The first day. Default: 30 days in all.")] = None,
    until: Annotated[datetime | None, _day("The last day. Default: today.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user.")] = None,
    json: JsonFlag = False,
) -> None:
    """Show what each user has had of the cluster. Only admins see others. Days are UTC's."""
    with named_as_flags(AskUsage.model_fields):
        request = build(AskUsage, since=since, until=until, user=user)
        found = asyncio.run(_ask(request))
    stored = {its.user: its for its in storage_or_nothing(user)}
    if json:
        return print_json(found.model_dump(exclude={"cursor"}) | {"storage": [*stored.values()]})
    rows = {its.user: _row(its) for its in sorted(found.users, key=lambda its: -its.cpu_s)}
    for name, its in stored.items():
        if its.files_bytes or its.output_bytes:
            rows.setdefault(name, (name, 0, 0, 0, *[_hours(0)] * 3, "0.00"))
    say(f"from {found.since} to {found.until}, UTC")
    return print_table(
        _HEADER, (row + storage_cells(stored.get(name)) for name, row in rows.items())
    )


def storage_or_nothing(user: str | None) -> list[UserStorage]:
    """The rest of an answer is worth showing even while the store is away."""
    try:
        with Client(timeout_s=_STORE_PATIENCE_S) as client:
            return client.storage(user)
    except VoleryError as error:
        if error.code != "unavailable":
            raise
        say("the store does not answer, so storage is not shown")
        return []


def storage_cells(its: UserStorage | None) -> tuple[str, ...]:
    """Each is one word, so that awk can pick a column."""
    sizes = (its.files_bytes, its.quota_bytes, its.output_bytes) if its else ()
    return tuple(str(Size(size)).replace(" ", "") for size in sizes) or ("-",) * 3


async def _ask(request: AskUsage) -> Usage:
    async with AsyncClient() as client:
        pages = [page async for page in connection_of(client).pages(verbs.USAGE, request)]
    return pages[0].model_copy(
        update={"users": [its for page in pages for its in page.users], "cursor": None}
    )


def _row(its: UserUsage) -> tuple[object, ...]:
    counts = (its.jobs, its.tasks_completed, its.tasks_failed)
    times = map(_hours, (its.cpu_s, its.cpu_used_s, its.gpu_s))
    return its.user, *counts, *times, f"{its.memory_gib_s / 3600:.2f}"


def _hours(seconds: float) -> str:
    """As `1234:05:06`, which is one word, and shows a first small job as well as a year's work."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
