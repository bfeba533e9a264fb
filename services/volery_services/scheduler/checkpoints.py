"""Which checkpoint a task's next attempt starts from. The nodes and the store hold the bytes."""

from volery import limits
from volery.errors import VoleryError
from volery.protocol import Commit, Committed
from volery_services.scheduler import facts
from volery_services.scheduler.ledger import Ledger


def commit(ledger: Ledger, node: str, request: Commit) -> Committed:
    if not (placed := ledger.state.rank_on(node, request.token, request.rank)):
        raise VoleryError("conflict", "this attempt has been superseded")
    attempt, rank = placed
    job = ledger.state.jobs[attempt.job]
    commits = attempt.ranks[rank].commits
    is_new = request.number > attempt.whole and request.number not in commits
    if is_new and rank < job.spec.committing_ranks:
        if len(commits) >= limits.CHECKPOINTS_AHEAD:
            message = f"this rank is {len(commits)} checkpoints ahead of another; all must commit"
            raise VoleryError("conflict", f"{message}, unless the job has checkpoint_by first")
        ledger.record(
            facts.CheckpointCommitted(
                job=job.id, task=attempt.task, rank=rank, number=request.number, ref=request.ref
            )
        )
    whole = [ref_for(refs, rank) for refs in job.checkpoints.get(attempt.task, ())]
    return Committed(whole=attempt.whole, kept=[*whole, *attempt.ranks[rank].commits.values()])


def ref_for(refs: list[str], rank: int) -> str:
    """Where rank 0 alone commits, every rank gets its checkpoint."""
    return refs[rank if rank < len(refs) else 0]
