"""The command that accounts for use, by user."""

import asyncio
from datetime import datetime
from typing import Annotated

import typer
from typer.models import OptionInfo

from volery.accounting import AskUsage, Usage, UserUsage
from volery.client import AsyncClient, connection_of
from volery.wire import build
from volery_services.cli.flags import named_as_flags
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say

app = typer.Typer()

_HEADER = (
    *("USER", "JOBS", "TASKS COMPLETED", "TASKS FAILED"),
    *("CPU RESERVED", "CPU USED", "GPU RESERVED", "GiB HOURS"),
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
    if json:
        return print_json(found.model_dump(exclude={"cursor"}))
    say(f"from {found.since} to {found.until}, UTC")
    return print_table(_HEADER, map(_row, sorted(found.users, key=lambda its: -its.cpu_s)))


async def _ask(request: AskUsage) -> Usage:
    users: list[UserUsage] = []
    async with AsyncClient() as client:
        while True:
            page = await connection_of(client).ask("usage", request, Usage)
            users += page.users
            if page.cursor is None:
                return page.model_copy(update={"users": users})
            request = AskUsage(since=page.since, until=page.until, cursor=page.cursor)


def _row(its: UserUsage) -> tuple[object, ...]:
    counts = (its.jobs, its.tasks_completed, its.tasks_failed)
    times = map(_hours, (its.cpu_s, its.cpu_used_s, its.gpu_s))
    return its.user, *counts, *times, f"{its.memory_gib_s / 3600:.2f}"


def _hours(seconds: float) -> str:
    """As `1234:05:06`, which is one word, and shows a first small job as well as a year's work."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
