"""The command that accounts for use, by user."""

import asyncio
from typing import Annotated

import typer

from volery.accounting import AskUsage, Usage, UserUsage
from volery.client import AsyncClient, connection_of
from volery.wire import build
from volery_services.cli.flags import named_as_flags
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say

app = typer.Typer()

_HEADER = ("USER", "CPU HOURS", "USED", "GPU HOURS", "GiB HOURS", "JOBS", "COMPLETED", "FAILED")


@app.command()
def usage(
    since: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="Default: 30 days in all.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day. Default: today.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="Only this user.")] = None,
    json: JsonFlag = False,
) -> None:
    """Show what each user has had of the cluster. Only admins see others. Days are UTC's."""
    with named_as_flags(AskUsage.model_fields):
        found = asyncio.run(_ask(build(AskUsage, since=since, until=until, user=user)))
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
    times = (its.cpu_s, its.cpu_used_s, its.gpu_s, its.memory_gib_s)
    hours = (f"{seconds / 3600:.2f}" for seconds in times)
    return its.user, *hours, its.jobs, its.tasks_completed, its.tasks_failed
