"""`volery why`, and the printing that it shares with `volery plan`."""

import time
from datetime import datetime

import typer

from volery.client.blocking import Client
from volery.messages.status import Explanation
from volery.units import format_seconds
from volery_services.cli.flags import Job
from volery_services.cli.terminal import JsonFlag, print_json, print_table
from volery_services.cli.words import some

app = typer.Typer()


@app.command()
def why(job: Job, json: JsonFlag = False) -> None:
    """Say why a job waits: what rules out each node, who is ahead, and when it should start."""
    with Client() as client:
        explanation = client.why(job)
    return print_json(explanation) if json else print_explanation(explanation)


def print_explanation(told: Explanation) -> None:
    facts = [("state", str(told.state)), ("reason", told.reason)]
    if told.starts_on:
        facts.append(("start", f"at once, on {', '.join(told.starts_on)}"))
    elif told.expectation:
        facts.append(("start", _start(told)))
    print_table((), facts)
    if told.nodes:
        print()
        print_table(
            ("NODES", "STATE", "SUCH AS"),
            ((g.count, g.cause, some(g.names, g.count)) for g in told.nodes),
        )
    if told.ahead:
        print()
        print_table(
            ("AHEAD", "NAME", "USER", "TASKS", "WHY"),
            ((j.id, j.name or "-", j.user, f"{j.waiting:,}", j.cause) for j in told.ahead),
        )
    if more := told.jobs_ahead - len(told.ahead):
        print(f"and {more:,} more")


def _start(told: Explanation) -> str:
    if told.expected_start is None:
        return f"unknown: {told.expectation}"
    wait = format_seconds(max(told.expected_start - time.time(), 1))
    at = datetime.fromtimestamp(told.expected_start)
    return f"in {wait}, at {at:%Y-%m-%d %H:%M:%S} ({told.expectation})"
