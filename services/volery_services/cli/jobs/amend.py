"""The commands that change a job after its submit, or make a new job from it."""

from typing import Annotated, Any

import typer

from volery.client.blocking import Client
from volery.errors import VoleryError
from volery.messages.status import JobState, JobStatus
from volery_services.cli.flags import Job, Jobs, named_as_flags, option
from volery_services.cli.jobs.files import progress_bar
from volery_services.cli.jobs.job_flags import FLAGS, fields_from, with_flags, with_job_flags
from volery_services.cli.jobs.scripts import command_fields, sent_paths
from volery_services.cli.jobs.submit import job_fields
from volery_services.cli.terminal import say

app = typer.Typer()

NewCommand = Annotated[
    list[str] | None, typer.Argument(metavar="[-- COMMAND | SCRIPT]", show_default=False)
]

_RESOURCES = ("cpus", "memory", "gpus", "disk", "bandwidth", "resource", "pool")
_OF_SERVICES = (
    *("env", "env_file", "secrets", "send", "requirements", "project"),
    *("image", "image_secret", "entrypoint", "health_command"),
)


@app.command()
@with_flags(("priority", "max_running", *_RESOURCES, *_OF_SERVICES))
def update(
    job: Job,
    command: NewCommand = None,
    time: Annotated[
        str | None, option("A new time limit, more as in +12h, or none.", "TIME")
    ] = None,
    **flags: Any,
) -> None:
    """Change an unfinished job's time limit, priority or resources.

    A service also takes a new command, image, variables and files, and its replicas are replaced
    in turn.
    """
    with named_as_flags(FLAGS):
        fields = fields_from(flags | {"time": time})
        if command:
            fields |= command_fields(command, sent_paths(flags))
            fields.pop("name", None)
        if not fields:
            raise VoleryError("invalid", "say what to change, such as --time +1h")
        with Client() as client, progress_bar() as progress:
            found = client.update(job, **fields, progress=progress)
    say(f"job {job} is updated, and is {found.state}: {found.reason}")
    if _has_tasks_placed(found) and fields.keys() & _RESOURCES and "replicas" not in found.reason:
        say("tasks that have started keep their resources")


@app.command()
def hold(ids: Jobs) -> None:
    """Start no more of these jobs' tasks until `release`. Their dependants wait on."""
    with Client() as client:
        for job in ids:
            has_tasks = _has_tasks_placed(client.hold(job))
            say(f"job {job} is held" + "; its tasks that have started run on" * has_tasks)


@app.command()
def release(ids: Jobs) -> None:
    """Let held jobs start."""
    with Client() as client:
        for job in ids:
            found = client.release(job)
            say(f"job {job} is {found.state}: {found.reason}")


@app.command()
@with_job_flags
def resubmit(job: Job, command: NewCommand = None, **flags: Any) -> None:
    """Queue a new job like an old one, with its sent files and these changes. Print its id."""
    with named_as_flags(FLAGS):
        fields = job_fields(command, flags)
        with Client() as client, progress_bar() as progress:
            print(client.resubmit(job, **fields, progress=progress))


def _has_tasks_placed(job: JobStatus) -> bool:
    return bool(job.tasks[JobState.RUNNING] or job.tasks[JobState.SCHEDULED])
