"""Records the checkpoints that ranks commit. The data itself is on the nodes and in the store."""

from volery import limits
from volery.errors import VoleryError
from volery.messages.protocol import Commit, Committed
from volery_services.scheduler.lifecycle import attempts
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.fold import ONLY_RANK_0
from volery_services.scheduler.state.jobs import Attempt, FailureCause, Fault
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Liveness

FIRST_ROUND_S = 15.0
"""Once one rank of a gang has first committed, the others have at least this long to do so too."""


def commit(ledger: Ledger, node: str, request: Commit) -> Committed:
    """Record a rank's checkpoint, and reply with the checkpoints that the rank must keep."""
    if not (placed := ledger.state.rank_on(node, request.token, request.rank)):
        raise VoleryError("conflict", "this attempt has been superseded")
    attempt, rank = placed
    job = ledger.state.jobs[attempt.job]
    commits = attempt.ranks[rank].commits
    is_new = request.number > attempt.committed and request.number not in commits
    if is_new and rank < job.spec.committing_ranks:
        if commits and not (job.spec.checkpoint_by or attempt.committed or attempt.restores):
            _require_all_ranks_to_commit(ledger, attempt)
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
    return Committed(whole=attempt.committed, kept=[*whole, *attempt.ranks[rank].commits.values()])


def _require_all_ranks_to_commit(ledger: Ledger, attempt: Attempt) -> None:
    """Delay a rank's second commit until the others have made their first, or stop the task.

    Assuming that rank 0's checkpoint is meant for all could hand one rank's shard to another.
    """
    if not (late := [number for number, rank in enumerate(attempt.ranks) if not rank.commits]):
        return
    late_ranks = [attempt.ranks[number] for number in late]
    wait_s = max(FIRST_ROUND_S, attempt.grace.at(attempt.allocated_s(ledger.now)))
    is_early = ledger.now < (attempt.first_commit_at or 0) + wait_s
    nodes = (ledger.state.nodes[rank.node] for rank in late_ranks if not rank.has_exited)
    is_cut_off = any(node.liveness is not Liveness.HEARD for node in nodes)
    if (is_early or is_cut_off) and not any(rank.has_exited for rank in late_ranks):
        raise VoleryError("rate_limited", f"rank {late[0]} has yet to commit a checkpoint")
    reason = (
        f"rank {late[0]} commits no checkpoint, so none would count: {ONLY_RANK_0}, "
        "and if it is only slow, --checkpoint-by all"
    )
    attempts.stop(ledger, attempt, FailureCause(Fault.TASK, reason))
    raise VoleryError("conflict", reason)


def ref_for(refs: list[str], rank: int) -> str:
    """Return the ref that a rank restores: its own, or rank 0's if only rank 0 commits."""
    return refs[rank if rank < len(refs) else 0]
