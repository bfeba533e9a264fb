"""Moves the replicas of long-running services off overloaded nodes, where they ask for it."""

from volery_services.scheduler.lifecycle import attempts
from volery_services.scheduler.placement.placer import Placement
from volery_services.scheduler.state.jobs import Blame, Fault, Job
from volery_services.scheduler.state.ledger import Ledger


def relieve_overloaded_nodes(ledger: Ledger, placement: Placement) -> None:
    state = ledger.state
    overloaded = {name for name, node in state.nodes.items() if node.condition.overloaded}
    for name in sorted(overloaded):
        for attempt in state.attempts_on(name):
            job = state.jobs[attempt.job]
            if _may_move_one(ledger, job) and placement.has_room(job, barred=overloaded):
                attempts.stop(ledger, attempt, Blame(Fault.EVICTION, f"node {name} is overloaded"))


def _may_move_one(ledger: Ledger, job: Job) -> bool:
    """One replica at a time, and only from a settled service, so that moves cannot cascade."""
    return (
        job.spec.move_when_overloaded
        and not job.idle_tasks
        and all(
            attempt.ranks[0].healthy
            and not attempt.stopping
            and ledger.now - attempt.placed_at >= ledger.rules.move_after_s
            for attempt in job.running.values()
        )
    )
