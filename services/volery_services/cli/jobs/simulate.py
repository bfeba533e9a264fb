"""`volery simulate`, which compares scheduling policies on a recorded workload."""

from pathlib import Path
from typing import Annotated, Any

import typer

from volery import limits
from volery.errors import VoleryError
from volery.units import format_seconds
from volery_services.cli.flags import named_as_flags, option
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say

app = typer.Typer()


@app.command()
def simulate(
    file: Annotated[Path, typer.Argument(metavar="TRACE.swf[.gz]", exists=True, dir_okay=False)],
    cpus: Annotated[
        int | None, option("Default: the trace's MaxProcs.", min=1, max=limits.CPUS)
    ] = None,
    policy: Annotated[
        list[str] | None, option("Such as default or easy+fair. To compare: fcfs,easy,default.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Replay a Standard Workload Format trace through the scheduler."""
    from volery_services.cli.jobs import trace
    from volery_services.scheduler import replay
    from volery_services.scheduler.state.policy import Policy
    from volery_services.scheduler.state.rules import Rules

    with named_as_flags(["policy"]):
        policies = {name: Policy.parse(name) for name in ",".join(policy or ["default"]).split(",")}
    recorded = trace.read(file)
    if (cpus := cpus or recorded.cpus) > limits.CPUS:
        raise VoleryError("too_large", f"--cpus: {file} has {cpus:,}; the limit is {limits.CPUS:,}")
    if not (jobs := [job for job in recorded.jobs if job.cpus <= cpus]):
        raise VoleryError("invalid", f"--cpus: every job of {file} needs more than {cpus}")
    if recorded.incomplete:
        say(f"left out {recorded.incomplete:,} job(s) with no submit time, run time or CPUs")
    if too_wide := len(recorded.jobs) - len(jobs):
        say(f"left out {too_wide:,} job(s) that need more than {cpus:,} CPUs")
    results = [
        {"policy": name, **dict(replay.figures(jobs, cpus, Rules(policy=parts, keep_jobs_count=1)))}
        for name, parts in policies.items()
    ]
    if json:
        return print_json(results if len(results) > 1 else results[0])
    header = ("POLICY", "JOBS", "MEAN WAIT", "LONGEST WAIT", "BOUNDED SLOWDOWN", "UTILISATION")
    return print_table(header, map(_row, results))


def _row(result: dict[str, Any]) -> tuple[object, ...]:
    waits = (format_seconds(result[name]) for name in ("mean_wait_s", "max_wait_s"))
    slowdown, used = f"{result['mean_bounded_slowdown']:.2f}", f"{result['utilisation']:.1%}"
    return result["policy"], result["jobs"], *waits, slowdown, used
