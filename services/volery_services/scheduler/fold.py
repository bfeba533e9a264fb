"""How each fact changes the state. The leader, its standbys and a restart all use this alone."""

from volery.protocol import Condition
from volery.status import JobState
from volery_services.scheduler import facts
from volery_services.scheduler.jobs import Attempt, Job, Rank, size_of
from volery_services.scheduler.nodes import Liveness, Node
from volery_services.scheduler.state import State
from volery_services.scheduler.tasks import Row

HISTORY = 20


def replay(state: State, batch: facts.Batch) -> None:
    for fact in batch.facts:
        apply(state, fact, batch.at)
    state.head.position, state.head.at = batch.position, batch.at


def apply(state: State, fact: facts.Fact, at: float) -> None:
    head = state.head
    match fact:
        case facts.TaskFact():
            _apply_to_task(state, state.jobs[fact.job], fact, at)
        case facts.Submitted(spec=spec):
            awaited = {*spec.after, *spec.after_any, *spec.after_failure}
            state.add_job(Job(fact.job, fact.token, fact.user, spec, at, size_of(spec), awaited))
            head.last_job = fact.job
        case facts.JobFact():
            _apply_to_job(state, state.jobs[fact.job], fact, at)
        case facts.NodeJoined():
            _join(state, fact)
        case facts.NodeForgotten():
            state.drop_node(fact.node)
        case facts.NodeFact():
            _apply_to_node(state, state.nodes[fact.node], fact, at)
        case facts.Elected():
            head.lineage = fact.lineage
        case facts.Restored():
            head.lineage, head.unaccounted = fact.lineage, dict(fact.unaccounted)
            head.last_job, head.last_epoch = fact.last_job, fact.last_epoch
            for node in state.nodes.values():
                node.epoch = fact.last_epoch  # No agent has this one, so each must rejoin.


def _apply_to_job(state: State, job: Job, fact: facts.JobFact, at: float) -> None:
    match fact:
        case facts.ParentEnded():
            state.stop_awaiting(job, fact.parent)
        case facts.Abandoned():
            job.abandoned = fact.ending
            job.setbacks.clear()
            for parent in list(job.awaited):
                state.stop_awaiting(job, parent)
            _end_if_finished(state, job, at)
        case facts.Scaled():
            job.size, job.cursor = fact.replicas, min(job.cursor, fact.replicas)
            job.setbacks = {task: s for task, s in job.setbacks.items() if task < job.size}
            job.advance()
        case facts.JobForgotten():
            state.drop_job(job.id)


def _apply_to_task(state: State, job: Job, fact: facts.TaskFact, at: float) -> None:
    if isinstance(fact, facts.Placed):
        return _place(state, job, fact, at)
    attempt = job.running[fact.task]
    match fact:
        case facts.RankEnded():
            state.vacate(attempt, fact.rank)
            attempt.ranks[fact.rank].end = fact.end
        case facts.AttemptOver():
            _close(state, job, attempt, fact, at)
        case facts.RankStarted():
            attempt.ranks[fact.rank].start = fact.start
        case facts.HealthChanged():
            attempt.ranks[fact.rank].healthy = fact.healthy
        case facts.Stopping():
            attempt.stopping = fact.blame
    return None


def _place(state: State, job: Job, fact: facts.Placed, at: float) -> None:
    job.running[fact.task] = attempt = Attempt(
        job=job.id,
        task=fact.task,
        number=job.table[job.indices.position(fact.task)].attempt + 1,
        token=fact.token,
        placed_at=at,
        grace=fact.grace,
        ranks=[Rank(node, state.nodes[node].profile.host) for node in fact.nodes],
        diameter_us=fact.diameter_us,
        measured_at=fact.measured_at,
    )
    state.occupy(attempt)
    job.advance()
    if job.started_at is None:
        job.started_at = at


def _close(state: State, job: Job, attempt: Attempt, fact: facts.AttemptOver, at: float) -> None:
    del job.running[attempt.task]
    attempt.ended_at, attempt.outcome = at, fact.outcome
    job.history = [*job.history[1 - HISTORY :], attempt]
    # A replica never ends on its own: it is restarted, scaled away, or cancelled with its job.
    ending = None if fact.setback or job.spec.service else fact.outcome
    row = Row(ending, attempt.number, attempt.token, attempt.output_bytes)
    job.table.write(job.indices.position(attempt.task), row)
    if fact.setback:
        job.setbacks[attempt.task] = fact.setback
    else:
        job.setbacks.pop(attempt.task, None)
    if fact.outcome.state is JobState.COMPLETED:
        for rank in attempt.ranks:
            if node := state.nodes.get(rank.node):
                node.strikes, node.succeeded_at = 0, at
    _end_if_finished(state, job, at)


def _end_if_finished(state: State, job: Job, at: float) -> None:
    if job.is_finished:
        job.ended_at = state.ended[job.id] = at


def _join(state: State, fact: facts.NodeJoined) -> None:
    node = Node(fact.node, fact.identity, fact.epoch, fact.profile, fact.timing)
    if known := state.nodes.get(fact.node):
        node.hold, node.strikes, node.succeeded_at = known.hold, known.strikes, known.succeeded_at
        node.condition = Condition(problem=known.condition.problem)
    state.add_node(node)
    state.head.last_epoch = fact.epoch


def _apply_to_node(state: State, node: Node, fact: facts.NodeFact, at: float) -> None:
    match fact:
        case facts.NodeJudged():
            node.liveness = fact.liveness
            node.failed_at = at if fact.liveness is Liveness.FAILED else None
        case facts.NodeReported():
            node.condition = fact.condition
        case facts.NodeHeld():
            node.hold, node.strikes = fact.hold, 0
        case facts.NodeStruck():
            node.strikes += 1
        case facts.NodeAccounted():
            del state.head.unaccounted[node.name]
    state.reconsider(node)
