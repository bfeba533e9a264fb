"""`volery status`, which shows one job."""

import shlex
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from volery.client.blocking import Client
from volery.messages.status import Asked, AttemptStatus, Failures, JobState, JobStatus
from volery.text import plural, printable, short_list
from volery.units import Size, format_seconds
from volery_services.cli.flags import KeyFlag, exactly_one, switch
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
        _print_failures(found.id, failures)
    if len(found.attempts) > 1:
        print()
        header = ("TASK", "ATTEMPT", "FROM", "STATE", "NODES", "CPU TIME", "PEAK MEMORY", "REASON")
        print_table(header, sorted(map(_attempt_row, found.attempts)))
    return None


def _what_it_runs(job: JobStatus) -> Iterator[tuple[str, object]]:
    if job.command:
        yield "command", _shell_line(job.command)
    if job.image:
        yield "image", job.image
    if job.image_digest:
        yield "digest", job.image_digest


def _facts(job: JobStatus) -> Iterator[tuple[str, object]]:
    yield "job", f"{job.id} ({job.name}), by {job.user}" if job.name else f"{job.id}, by {job.user}"
    yield from _what_it_runs(job)
    if job.asked:
        yield "resources", _resources(job.asked)
    if job.tags:
        yield "tags", ", ".join(f"{name}={value}" for name, value in job.tags.items())
    if job.team:
        yield "team", job.team
    yield "state", job.state
    yield "reason", job.reason
    if job.exit_code is not None:
        yield "exit code", job.exit_code
    if sum(job.tasks.values()) > 1:
        yield "tasks", ", ".join(f"{n:,} {state}" for state, n in job.tasks.items() if n)
    yield "submitted", format_time(job.submitted_at)
    if job.started_at is not None:
        yield "waited", format_seconds(job.started_at - job.submitted_at)
        yield "ran", run_time(job)
    if paused_s := sum(attempt.paused_s for attempt in job.attempts):
        yield "paused", f"{format_seconds(paused_s)}, while cut off from the cluster"
    if job.speedup is not None and job.state is JobState.COMPLETED:
        yield "speed-up", f"{job.speedup:.1f} times, with an efficiency of {job.efficiency:.0%}"
    if len(job.attempts) == 1 and job.attempts[0].cpu_s is not None:
        yield from zip(("CPU time", "peak memory"), _usage_cells(job.attempts[0]), strict=True)
    if job.hosts:
        more = job.host_count - len(job.hosts)
        yield "hosts", ", ".join(job.hosts) + (f", and {more:,} more" if more > 0 else "")
    if len(job.hosts) > 1 and len(job.attempts[-1].nodes) > 1:
        yield "diameter", _diameter(job)
    if job.in_scratch:
        yield "folder", "its scratch folder, not the submitter's"


def _shell_line(words: list[str]) -> str:
    return " ".join(word if word in ("(script)", "…") else shlex.quote(word) for word in words)


def _resources(asked: Asked) -> str:
    each = [
        f"{asked.cpus:g} CPU{'s' * (asked.cpus != 1)}",
        asked.memory_bytes and f"{Size(asked.memory_bytes)} of memory",
        asked.gpus and plural(asked.gpus, "GPU"),
        asked.disk_bytes and f"{Size(asked.disk_bytes)} of disk",
    ]
    ranks = f" for each of {plural(asked.ranks, 'node' if asked.one_per_host else 'rank')}"
    parts = [
        ", ".join(part for part in each if part) + ranks * (asked.ranks > 1),
        asked.time_s and f"time limit {format_seconds(asked.time_s)}",
        asked.priority and f"priority {asked.priority}",
        asked.pool and f"pool {asked.pool}",
        asked.max_running and f"{asked.max_running:,} at once",
        asked.preemptible and "preemptible",
    ]
    return "; ".join(str(part) for part in parts if part)


def _print_failures(job: int, failures: Failures) -> None:
    print(f"\n{failures.count:,} failed: {printable(failures.reason)}")
    print_table((), ((f"  task {failed.task}", failed.entry or "") for failed in failures.first))
    if others := failures.count - len(failures.first):
        print(f"  and {others:,} more, which `volery tasks {job} --state failed` lists")


def _attempt_row(attempt: AttemptStatus) -> tuple[object, ...]:
    which = attempt.task, attempt.attempt, "checkpoint" if attempt.from_checkpoint else "nothing"
    return (
        *which,
        attempt.stopped_as or attempt.state,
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


def run_time(job: JobStatus) -> str:
    if job.started_at is None:
        return "-"
    return format_seconds(max((job.ended_at or time.time()) - job.started_at, 0))
