"""`volery status` and `volery jobs`, which show one job and list all of them."""

import time
from collections.abc import Iterator
from typing import Annotated

import typer

from volery.client.blocking import Client
from volery.messages.status import AttemptStatus, Failures, JobState, JobStatus
from volery.text import printable, short_list
from volery.units import Size, format_seconds
from volery_services.cli.flags import KeyFlag, TagFlag, exactly_one, option, pairs, switch
from volery_services.cli.terminal import JsonFlag, format_time, print_json, print_table

app = typer.Typer()


@app.command()
def status(
    job: Annotated[int | None, typer.Argument(metavar="[ID]", min=1, show_default=False)] = None,
    key: KeyFlag = None,
    spec: Annotated[
        bool, switch("--spec", "Print what was submitted, with its environment.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Show a job's state, reason, failures and attempts."""
    exactly_one(id=job, key=key)
    with Client() as client:
        found = client.status(job, key=key)
        if spec:
            return print_json(client.spec(found.id).model_dump(mode="json", exclude_defaults=True))
    if json:
        return print_json(found)
    print_table((), _facts(found))
    for failures in found.failures:
        _print_failures(failures)
    if len(found.attempts) > 1:
        print()
        header = ("TASK", "ATTEMPT", "FROM", "STATE", "NODES", "CPU TIME", "PEAK MEMORY", "REASON")
        print_table(header, sorted(map(_attempt_row, found.attempts)))
    return None


@app.command()
def jobs(
    state: Annotated[list[JobState] | None, option("Only jobs in this state.")] = None,
    user: Annotated[str | None, option("Only this user's jobs.")] = None,
    tag: TagFlag = None,
    limit: Annotated[int | None, option("Only this many latest jobs.", min=1)] = None,
    json: JsonFlag = False,
) -> None:
    """List the jobs that are kept, oldest first."""
    with Client() as client:
        found = client.jobs(user=user, states=state or (), tags=pairs("--tag", tag), limit=limit)
    if json:
        return print_json(found)
    return print_table(("ID", "NAME", "USER", "STATE", "TIME", "REASON"), map(_job_row, found))


def _job_row(job: JobStatus) -> tuple[object, ...]:
    """Return a job's row for `volery jobs`. Other users' jobs have no name."""
    return job.id, job.name or "-", job.user, job.state, _run_time(job), job.reason


def _facts(job: JobStatus) -> Iterator[tuple[str, object]]:
    yield "job", f"{job.id} ({job.name}), by {job.user}" if job.name else f"{job.id}, by {job.user}"
    if job.tags:
        yield "tags", ", ".join(f"{name}={value}" for name, value in job.tags.items())
    yield "state", job.state
    yield "reason", job.reason
    if job.exit_code is not None:
        yield "exit code", job.exit_code
    if sum(job.tasks.values()) > 1:
        yield "tasks", ", ".join(f"{n:,} {state}" for state, n in job.tasks.items() if n)
    yield "submitted", format_time(job.submitted_at)
    if job.started_at is not None:
        yield "waited", format_seconds(job.started_at - job.submitted_at)
        yield "ran", _run_time(job)
    if paused_s := sum(attempt.paused_s for attempt in job.attempts):
        yield "paused", f"{format_seconds(paused_s)}, while cut off from the cluster"
    if job.speedup is not None:
        yield "speed-up", f"{job.speedup:.1f} times, with an efficiency of {job.efficiency:.0%}"
    if len(job.attempts) == 1 and job.attempts[0].cpu_s is not None:
        yield from zip(("CPU time", "peak memory"), _usage_cells(job.attempts[0]), strict=True)
    if job.hosts:
        yield "hosts", short_list(job.hosts)
    if len(job.hosts) > 1 and len(job.attempts[-1].nodes) > 1:
        yield "diameter", _diameter(job)
    if job.in_scratch:
        yield "folder", "its scratch folder, not the submitter's"


def _print_failures(failures: Failures) -> None:
    print(f"\n{failures.count:,} failed: {printable(failures.reason)}")
    print_table((), ((f"  task {failed.task}", failed.entry or "") for failed in failures.first))
    if others := failures.count - len(failures.first):
        print(f"  and {others:,} more")


def _attempt_row(attempt: AttemptStatus) -> tuple[object, ...]:
    which = attempt.task, attempt.attempt, "checkpoint" if attempt.from_checkpoint else "nothing"
    return (
        *which,
        attempt.state,
        short_list(attempt.nodes),
        *_usage_cells(attempt),
        attempt.reason
        + f"; paused for {format_seconds(attempt.paused_s)}" * bool(attempt.paused_s),
    )


def _usage_cells(attempt: AttemptStatus) -> tuple[str, str]:
    return (
        "-" if attempt.cpu_s is None else format_seconds(attempt.cpu_s),
        str(Size(attempt.peak_memory_bytes)) if attempt.peak_memory_bytes else "-",
    )


def _diameter(job: JobStatus) -> str:
    if job.diameter_us is None:
        return "unknown: these hosts had not been measured"
    if job.measured_at is None:
        return f"{format_seconds(job.diameter_us / 1e6)}, estimated"
    age = format_seconds(max(time.time() - job.measured_at, 0))
    return f"{format_seconds(job.diameter_us / 1e6)}, measured {age} ago"


def _run_time(job: JobStatus) -> str:
    if job.started_at is None:
        return "-"
    return format_seconds(max((job.ended_at or time.time()) - job.started_at, 0))
