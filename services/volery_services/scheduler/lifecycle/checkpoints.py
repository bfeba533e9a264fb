"""Which checkpoint a task's next attempt starts from. The nodes and the store hold the bytes."""

from volery import limits
from volery.errors import VoleryError
from volery.messages.protocol import Commit, Committed
from volery_services.scheduler.lifecycle import attempts
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.fold import ONLY_RANK_0
from volery_services.scheduler.state.jobs import Attempt, Blame, Fault
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Liveness

FIRST_ROUND_S = 15.0
"""The least time that a gang's other ranks have for their first commit, after one has made its."""


def commit(ledger: Ledger, node: str, request: Commit) -> Committed:
    if not (placed := ledger.state.rank_on(node, request.token, request.rank)):
        raise VoleryError("conflict", "this attempt has been superseded")
    attempt, rank = placed
    job = ledger.state.jobs[attempt.job]
    commits = attempt.ranks[rank].commits
    is_new = request.number > attempt.whole and request.number not in commits
    if is_new and rank < job.spec.committing_ranks:
        if commits and not (job.spec.checkpoint_by or attempt.whole or attempt.restores):
            _check_that_all_ranks_commit(ledger, attempt)
        if len(commits) >= limits.CHECKPOINTS_AHEAD:
            message = f"this rank is {len(commits)} checkpoints ahead of another; {ONLY_RANK_0}"
            raise VoleryError("conflict", message)
        ledger.record(
            facts.CheckpointCommitted(
                job=job.id,
                task=attempt.task,
                rank=rank,
                number=request.number,
                ref=request.ref,
                has_results=request.has_results,
            )
        )
    whole = [ref_for(refs, rank) for refs in job.checkpoints.get(attempt.task, ())]
    return Committed(whole=attempt.whole, kept=[*whole, *attempt.ranks[rank].commits.values()])


def _check_that_all_ranks_commit(ledger: Ledger, attempt: Attempt) -> None:
    """Hold back a rank's second commit until the others have made their first, or stop the task.

    Guessing that rank 0's checkpoint is meant for all could hand one rank's shard to another.
    """
    if not (late := [number for number, rank in enumerate(attempt.ranks) if not rank.commits]):
        return
    late_ranks = [attempt.ranks[number] for number in late]
    patience_s = max(FIRST_ROUND_S, attempt.grace.at(attempt.seated_s(ledger.now)))
    is_early = ledger.now < (attempt.first_commit_at or 0) + patience_s
    nodes = (ledger.state.nodes[rank.node] for rank in late_ranks if not rank.has_exited)
    is_cut_off = any(node.liveness is not Liveness.HEARD for node in nodes)
    if (is_early or is_cut_off) and not any(rank.has_exited for rank in late_ranks):
        raise VoleryError("rate_limited", f"rank {late[0]} has yet to commit a checkpoint")
    reason = (
        f"rank {late[0]} commits no checkpoint, so none would count: {ONLY_RANK_0}, "
        "and if it is only slow, --checkpoint-by all"
    )
    attempts.stop(ledger, attempt, Blame(Fault.TASK, reason))
    raise VoleryError("conflict", reason)


def ref_for(refs: list[str], rank: int) -> str:
    """Where rank 0 alone commits, every rank gets its checkpoint."""
    return refs[rank if rank < len(refs) else 0]
