"""`volery schedule`, which submits a job at the times of a cron expression."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from volery.draft import Draft, Packer, as_sent
from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.messages import verbs
from volery.messages.schedules import AddSchedule, ChooseSchedule, ListSchedules, ScheduleStatus
from volery.submitter import surroundings
from volery.transport.connection import Connection
from volery.wire import build
from volery_services.cli.connection import ask, ask_all_pages, run_connected
from volery_services.cli.flags import named_as_flags, option, switch
from volery_services.cli.jobs.files import progress_bar
from volery_services.cli.jobs.job_flags import FLAGS, with_job_flags
from volery_services.cli.jobs.submit import Command, job_fields
from volery_services.cli.terminal import JsonFlag, format_time, print_json, print_table, say

app = typer.Typer(help="Submit jobs at set times.", no_args_is_help=True)

ScheduleName = Annotated[str, typer.Argument(metavar="NAME")]
UserFlag = Annotated[str | None, option("Whose schedule it is. Only for admins.", "NAME")]


@app.command()
@with_job_flags
def add(
    schedule: ScheduleName,
    cron: Annotated[str, option("When, as in a crontab: '30 2 * * 1-5' or @daily.", "EXPR")],
    command: Command = None,
    timezone: Annotated[str, option("Such as Europe/Paris.", "ZONE")] = "UTC",
    overlap: Annotated[
        str, option("What a tick does while the last job runs.", "skip|allow")
    ] = "skip",
    replace: Annotated[bool, switch("--replace", "Replace the schedule of this name.")] = False,
    **flags: Any,
) -> None:
    """Add a schedule. It takes the options of `submit`."""
    when = {"cron": cron, "timezone": timezone, "overlap": overlap}

    if "--" in sys.argv and len(sys.argv) - sys.argv.index("--") - 1 > len(command or ()):
        raise VoleryError("invalid", "give the schedule's name before --")
    if len(cron.split()) == 1 and not cron.startswith("@"):
        raise VoleryError("invalid", "--cron: give all of its fields in quotes, as '0 2 * * *'")

    async def send(connection: Connection) -> ScheduleStatus:
        with progress_bar() as progress:
            job = await Packer(await StoreLink.over(connection), progress).pack(draft)
        return await connection.ask(
            verbs.ADD_SCHEDULE, as_sent(request.model_copy(update={"job": job}))
        )

    with named_as_flags({*FLAGS, *when}):
        draft = Draft.of(surroundings(Path.cwd()) | job_fields(command, flags))
        request = build(AddSchedule, schedule=schedule, job=draft.spec, replace=replace, **when)
        try:
            _say_when_next(run_connected(send))
        except VoleryError as error:
            hint = "; --replace replaces it" * (error.code == "conflict")
            raise VoleryError(error.code, error.message + hint) from None


@app.command("list")
def list_schedules(json: JsonFlag = False) -> None:
    """List your schedules, with their next and last ticks. An admin sees everyone's."""
    found = [
        it for page in ask_all_pages(verbs.SCHEDULES, ListSchedules()) for it in page.schedules
    ]
    if json:
        return print_json(found)
    rows = (
        (it.name, it.user, it.cron, it.timezone, _next(it), it.command[:40], it.last_tick or "-")
        for it in found
    )
    return print_table(("NAME", "USER", "CRON", "ZONE", "NEXT", "COMMAND", "LAST"), rows)


@app.command()
def pause(name: ScheduleName, user: UserFlag = None) -> None:
    """Make no jobs until `resume`."""
    ask(verbs.PAUSE_SCHEDULE, build(ChooseSchedule, schedule=name, user=user))


@app.command()
def resume(name: ScheduleName, user: UserFlag = None) -> None:
    """Go on with the next tick."""
    _say_when_next(ask(verbs.RESUME_SCHEDULE, build(ChooseSchedule, schedule=name, user=user)))


@app.command()
def remove(name: ScheduleName, user: UserFlag = None) -> None:
    """Delete a schedule. The jobs that it has made are left alone."""
    ask(verbs.REMOVE_SCHEDULE, build(ChooseSchedule, schedule=name, user=user))


def _say_when_next(schedule: ScheduleStatus) -> None:
    if schedule.next_at is None:
        say(f"schedule {schedule.name} is paused")
    else:
        say(f"schedule {schedule.name} makes its next job at {_next(schedule)}, your time")
    if schedule.warning:
        say(f"its job: {schedule.warning}")


def _next(schedule: ScheduleStatus) -> str:
    return "paused" if schedule.next_at is None else format_time(schedule.next_at)
