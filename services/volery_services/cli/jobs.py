"""The commands that ask about jobs, and those that change them."""

import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from volery.blocking import Client
from volery.errors import VoleryError
from volery.status import JobState, JobStatus, LogChunk
from volery.units import format_seconds, parse_duration
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say

app = typer.Typer()

Job = Annotated[int, typer.Argument(metavar="ID", min=1)]
Jobs = Annotated[list[int], typer.Argument(metavar="ID...", min=1)]

_HOSTS_SHOWN = 16


@app.command()
def status(job: Job, json: JsonFlag = False) -> None:
    """Show a job's state, the reason for it, and its attempts."""
    with Client() as client:
        found = client.status(job)
    if json:
        return print_json(found)
    print_table((), _facts(found))
    if len(found.attempts) > 1:
        print()
        print_table(
            ("TASK", "ATTEMPT", "STATE", "NODES", "REASON"),
            ((a.task, a.attempt, a.state, _some(a.nodes), a.reason) for a in found.attempts),
        )
    return None


@app.command()
def jobs(
    state: Annotated[list[JobState] | None, typer.Option(help="Only jobs in this state.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's jobs.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the latest so many.")] = None,
    json: JsonFlag = False,
) -> None:
    """List the jobs that are kept, oldest first."""
    with Client() as client:
        found = client.jobs(user=user, states=state or (), limit=limit)
    if json:
        return print_json(found)
    return print_table(
        ("ID", "NAME", "USER", "STATE", "TIME", "REASON"),
        ((job.id, job.name, job.user, job.state, _run_time(job), job.reason) for job in found),
    )


@app.command()
def wait(
    ids: Jobs,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this.")] = None,
    json: JsonFlag = False,
) -> None:
    """Wait for jobs to end. Exits 0 only if all of them completed."""
    try:
        patience_s = parse_duration(timeout).total_seconds() if timeout else float("inf")
    except ValueError as error:
        raise VoleryError("invalid", f"--timeout: {error}") from None
    deadline = time.monotonic() + patience_s
    with Client() as client:
        for job in ids[1:]:
            client.status(job)  # A mistyped id should not show only after a long wait.
        ended = [client.wait(job, deadline - time.monotonic()) for job in ids]
    if json:
        print_json(ended)
    unsuccessful = [job for job in ended if job.state is not JobState.COMPLETED]
    for found in unsuccessful:
        say(f"job {found.id} {found.state}: {found.reason}")
    raise typer.Exit(1 if unsuccessful else 0)


@app.command()
def logs(
    job: Job,
    task: Annotated[int | None, typer.Option(min=0, help="Only this task of an array.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank.")] = None,
    attempt: Annotated[int | None, typer.Option(min=1, help="Not the latest attempt.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON line a chunk.")] = False,
) -> None:
    """Print a job's output as it was written: stdout on stdout, and stderr on stderr."""
    with Client() as client:
        for chunk in client.logs(job, task=task, rank=rank, attempt=attempt, follow=follow):
            if json:
                print(chunk.model_dump_json(), flush=True)
            else:
                write_chunk(chunk)


@app.command()
def cancel(ids: Jobs) -> None:
    """Stop jobs: TERM, a wait, then KILL. A job that has ended is left as it is."""
    unknown = []
    with Client() as client:
        for job in ids:
            try:
                client.cancel(job)
            except VoleryError as error:
                if error.code != "not_found":
                    raise
                unknown.append(error.message)
    if unknown:
        raise VoleryError("not_found", "; ".join(unknown))


@app.command()
def scale(job: Job, replicas: Annotated[int, typer.Argument(metavar="REPLICAS", min=0)]) -> None:
    """Change how many replicas a service keeps."""
    with Client() as client:
        client.scale(job, replicas)


@app.command()
def endpoints(job: Job, json: JsonFlag = False) -> None:
    """Print the address of each healthy replica of a service."""
    with Client() as client:
        found = client.endpoints(job)
    if json:
        return print_json(found)
    hosts = (f"[{e.address}]" if ":" in e.address else e.address for e in found)
    return print_table((), ([f"{host}:{e.port}"] for host, e in zip(hosts, found, strict=True)))


def write_chunk(chunk: LogChunk) -> None:
    stream = (sys.stdout if chunk.stream == "stdout" else sys.stderr).buffer
    stream.write(chunk.data)
    stream.flush()


def _facts(job: JobStatus) -> Iterator[tuple[str, object]]:
    yield "job", f"{job.id} ({job.name}), by {job.user}"
    yield "state", job.state
    yield "reason", job.reason
    if job.exit_code is not None:
        yield "exit code", job.exit_code
    if sum(job.tasks.values()) > 1:
        yield "tasks", ", ".join(f"{n:,} {state}" for state, n in job.tasks.items() if n)
    yield "submitted", f"{datetime.fromtimestamp(job.submitted_at):%Y-%m-%d %H:%M:%S}"
    if job.started_at is not None:
        yield "waited", format_seconds(job.started_at - job.submitted_at)
        yield "ran", _run_time(job)
    if job.hosts:
        yield "hosts", _some(job.hosts)
    if len(job.hosts) > 1 and len(job.attempts[-1].nodes) > 1:
        yield "diameter", _diameter(job)
    if job.in_scratch:
        yield "folder", "its scratch folder, as the node lacks the submitter's"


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


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _HOSTS_SHOWN} more" if len(names) > _HOSTS_SHOWN else ""
    return ", ".join(names[:_HOSTS_SHOWN]) + more
