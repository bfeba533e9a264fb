"""Jobs that wait for other jobs to end."""

from volery.status import JobState
from volery_services.scheduler import facts
from volery_services.scheduler.jobs import Job
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.tasks import Ending


def on_job_ended(ledger: Ledger, ended: Job) -> None:
    """Release or abandon its dependants at once, so that they need not keep it from retention."""
    parents = [ended]
    while parents:
        parent = parents.pop()
        for child_id in sorted(ledger.state.dependants.get(parent.id, ())):
            child = ledger.state.jobs[child_id]
            if obstacle := _obstacle(child, parent):
                ending = Ending(JobState.CANCELLED, obstacle)
                ledger.record(facts.Abandoned(job=child_id, ending=ending))
                parents.append(child)
            else:
                ledger.record(facts.ParentEnded(job=child_id, parent=parent.id))


def _obstacle(child: Job, parent: Job) -> str | None:
    state = parent.state
    if parent.id in child.spec.after and state is not JobState.COMPLETED:
        return f"its dependency, job {parent.id}, ended as {state}"
    if parent.id in child.spec.after_failure and state is not JobState.FAILED:
        return f"it was to run if job {parent.id} failed, which ended as {state}"
    return None
