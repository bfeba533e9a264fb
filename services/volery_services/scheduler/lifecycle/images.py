"""Pins one digest for a job's image. Nodes resolve the name, since only they reach the registry."""

from volery.messages.images import AskImage, PinnedImage
from volery.messages.protocol import Cause
from volery.messages.status import JobState
from volery_services.scheduler.lifecycle import secrets
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.attempt import Attempt
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.ledger import Ledger


def pin(ledger: Ledger, node: str, request: AskImage) -> PinnedImage:
    """Log the node's digest if it is the first, and reply with the one that holds for the job.

    The reply is sent only once the log has that digest, so a failover cannot change it.
    """
    attempt = secrets.attempt_of(ledger.state, node, request)
    job = ledger.state.jobs[attempt.job]
    spec = job.spec_at(attempt.revision)
    login = secrets.value_of(ledger, job.user, spec.image_secret) if spec.image_secret else b""
    if spec.image and request.digest and not job.digest_of(spec.image):
        ledger.record(facts.ImagePinned(job=job.id, image=spec.image, digest=request.digest))
    digest = job.digest_of(spec.image) or ""
    return PinnedImage(sealed=secrets.sealed_for(ledger, request, [digest.encode(), login]))


def is_refused(attempt: Attempt) -> bool:
    """Return whether the attempt ended because its image cannot run, which no retry would mend."""
    return any(end.cause is Cause.BAD_IMAGE for end in attempt.ends)


def has_ever_run(job: Job) -> bool:
    attempts = (*job.history, *job.running.values())
    return bool(job.table.count(JobState.COMPLETED)) or any(it.has_started for it in attempts)
