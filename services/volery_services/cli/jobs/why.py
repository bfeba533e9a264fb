"""`volery why`, and the printing that it shares with `volery plan`."""

import time

import typer

from volery.client.blocking import Client
from volery.messages.status import Explanation
from volery.text import short_list
from volery.units import format_seconds
from volery_services.cli.flags import Job
from volery_services.cli.terminal import JsonFlag, format_time, print_json, print_table

app = typer.Typer()


@app.command()
def why(job: Job, json: JsonFlag = False) -> None:
    """Say why a job waits: what rules out each node, who is ahead, and when it should start."""
    with Client() as client:
        explanation = client.why(job)
    return print_json(explanation) if json else print_explanation(explanation)


def print_explanation(explanation: Explanation) -> None:
    facts = [("state", str(explanation.state)), ("reason", explanation.reason)]
    if explanation.starts_on:
        facts.append(("start", f"at once, on {', '.join(explanation.starts_on)}"))
    elif explanation.expectation:
        facts.append(("start", _start(explanation)))
    print_table((), facts)
    if explanation.nodes:
        print()
        print_table(
            ("NODES", "STATE", "SUCH AS"),
            ((g.count, g.cause, short_list(g.names, g.count)) for g in explanation.nodes),
        )
    if explanation.ahead:
        print()
        print_table(
            ("AHEAD", "NAME", "USER", "TASKS", "WHY"),
            ((j.id, j.name or "-", j.user, f"{j.waiting:,}", j.cause) for j in explanation.ahead),
        )
    if more := explanation.jobs_ahead - len(explanation.ahead):
        print(f"and {more:,} more")


def _start(explanation: Explanation) -> str:
    if explanation.expected_start is None:
        return f"unknown: {explanation.expectation}"
    wait = format_seconds(max(explanation.expected_start - time.time(), 1))
    return f"in {wait}, at {format_time(explanation.expected_start)} ({explanation.expectation})"
