"""Checks every step of a run against the promises.

It trusts only two things: what the simulated programs and machines really did, and what is stored
in the log. It restates the design's time limits, so that a change in the product makes it fail.
"""

import json
from collections import defaultdict

from tests.simulation.outage_audit import OutageAudit
from tests.simulation.promises import Promise, demand
from tests.simulation.world import DRIFT, WALL_SKEW_S
from volery.errors import VoleryError
from volery.messages.protocol import Cause
from volery.messages.status import JobState, JobStatus
from volery_services.scheduler.state import facts, fold, snapshot
from volery_services.scheduler.state.cluster import State

_HEARTBEAT_S = 1.0
_REQUEUE_SLACK_S = 2.0  # Within 7 s, for a grace of 5.
_TAKEOVER_S = 6.0  # An election, and one call that times out.
_AGE_ERROR_S = 2 * WALL_SKEW_S
_COMPARISONS_PER_BATCH = 0.05


class Audit:
    def __init__(self, cluster):
        self.logged = State()
        self._cluster = cluster
        self._world = cluster.world
        self.outages = OutageAudit(cluster, self.logged)
        self._programs = defaultdict(list)
        self._prepared = defaultdict(set)
        self._tasks = {}
        self._confirmed = defaultdict(set)
        self._placements = {}
        self._ended_tasks = set()
        self._losses = defaultdict(int)
        self._ids = {}

    def ranks_of(self, task, attempt):
        return [program for program in self._programs[task] if program.attempt == attempt]

    # What programs do.

    def on_prepared(self, assignment):
        self._prepared[assignment.token].add(assignment.rank)

    def on_start(self, program):
        spec, name = program.spec, program.name
        demand(Promise.END_IS_FINAL, program.task not in self._ended_tasks, f"{name} started")
        for earlier in self._programs[program.task]:
            may_rerun = earlier.attempt != program.attempt and (spec.requeues or spec.retries)
            is_peer = earlier.attempt == program.attempt and earlier.rank != program.rank
            demand(Promise.STARTS_ONCE, may_rerun or is_peer, f"{name} after {earlier.name}")
        self._programs[program.task].append(program)
        for parent in (*spec.after, *spec.after_any, *spec.after_failure):
            state = self.logged.jobs[parent].state
            is_met = state is JobState.COMPLETED if parent in spec.after else state.ended
            demand(Promise.IN_ORDER, is_met, f"{name} started while job {parent} was {state}")
        self._check_gang(program)
        self._check_room(program)
        self._check_checkpoint(program)
        self.on_running(program)

    def _check_gang(self, program):
        if (count := program.spec.rank_count) > 1:
            are_ready = len(self._prepared[program.token]) == count
            peers = self.ranks_of(program.task, program.attempt)
            agree = all(peer.rendezvous == program.rendezvous for peer in peers)
            demand(Promise.TOGETHER, are_ready and agree, f"{program.name} started")

    def _check_checkpoint(self, program):
        self._tasks[program.token] = (program.task, program.attempt)
        attempt, number, rank = map(int, (program.restored or "0 0 0").split())
        spec, evidence = program.spec, f"{program.name} starts from {program.restored}"
        by_all = spec.checkpoint_by != "first" and spec.launch == "each"
        if number:
            owed = set(range(spec.rank_count if by_all else 1))
            given = {p.rank for p in self.ranks_of(program.task, attempt) if number in p.commits}
            demand(Promise.RESTORES, owed <= given and rank == program.rank * by_all, evidence)
            self._world.totals["checkpoints restored"] += 1
        # Another rank may be ahead of this one, and have committed already.
        confirmed = [it for it in self._confirmed[program.task] if it[0] < program.attempt]
        demand(Promise.RESTORES, (attempt, number) >= max(confirmed, default=(0, 0)), evidence)

    def _check_room(self, program):
        node, name = program.node, program.name
        devices = [device for other in node.programs if other.on_exit for device in other.devices]
        has_enough = len(program.devices) == program.spec.gpus or program.spec.launch == "first"
        are_own = has_enough and len(set(devices)) == len(devices)
        demand(Promise.OWN_DEVICES, are_own, f"{name} has {program.devices} of {devices}")
        kept = [other.spec for other in node.programs if other.on_exit]
        fits = sum(spec.millicpus for spec in kept) <= node.profile.millicpus
        fits &= sum(spec.memory for spec in kept) <= node.profile.memory_bytes
        demand(Promise.WITHIN_CAPACITY, fits, f"{name} overfills {node.name}")

    def on_running(self, program):
        if not self._runs_on_lease(program):
            return
        name = program.name
        demand(Promise.END_IS_FINAL, program.task not in self._ended_tasks, f"{name} runs")
        for other in self._programs[program.task]:
            if other.attempt < program.attempt:
                if other.is_running and not other.on_exit:
                    self._world.count(other.name, "overlaps with a stray (a stated limit)")
                overlaps = self._runs_on_lease(other)
            else:
                overlaps = other.attempt > program.attempt
            demand(Promise.NO_OVERLAP, not overlaps, f"{name} runs, with {other.name} started")

    def _runs_on_lease(self, program):
        return program.is_running and program.spec.pauses_when_cut_off and program.on_exit

    # What the log is told.

    def on_record(self, message):
        head, (line, _, payload) = self.logged.head, message.partition(b"\n")
        frame = json.loads(line)
        assert frame["parts"] == 1
        if frame["kind"] == "snapshot":
            loaded = snapshot.load(payload)
            demand(Promise.ONE_HISTORY, loaded.head.position == head.position, "a stale snapshot")
            return self._compare("a stored snapshot", loaded)
        batch = facts.Batch.model_validate_json(payload)
        self._world.note("log", f"stores batch {batch.position}", *batch.facts)
        follows = batch.position == head.position + 1
        demand(Promise.ONE_HISTORY, follows, f"batch {batch.position} follows {head.position}")
        fold.replay(self.logged, batch)
        for fact in batch.facts:
            self._on_fact(fact)
        if any(isinstance(fact, facts.Placed) for fact in batch.facts):
            self._check_limit()
        return None

    def _check_limit(self):
        if (limit := self.logged.head.directory.defaults.cpus) is not None:
            self._world.totals["placements under a limit"] += 1
            held = sum(job.width * job.allocated_tasks for job in self.logged.jobs.values())
            demand(Promise.WITHIN_LIMIT, held <= limit, f"{held} CPUs are held, of {limit}")

    def on_stored(self, state):
        is_current = state.head.position == self.logged.head.position
        if is_current and self._world.chance(_COMPARISONS_PER_BATCH):
            self._compare("the leader", state)

    def on_serving(self, state):
        """Check that a leader which answers without writing to the log has the current state."""
        is_current = state.head.position == self.logged.head.position
        demand(Promise.JOB_KNOWN, is_current, "a leader answers from a state that is out of date")

    def _compare(self, whose, state):
        for name in sorted(
            vars(self.logged).keys() - {"openings"}
        ):  # That counter only invalidates caches.
            is_same = _contents(getattr(state, name)) == _contents(getattr(self.logged, name))
            demand(Promise.REPLAY, is_same, f"{whose} differs from the log in `{name}`")

    def _on_fact(self, fact):
        match fact:
            case facts.JobSubmitted(job=job, spec=spec):
                first = self._ids.setdefault(spec.key, job)
                demand(Promise.JOB_KEPT, first == job, f"jobs {first} and {job} are one submit")
            case facts.Placed():
                self._on_placed((fact.job, fact.task), fact.nodes)
            case facts.Prefetched():
                for task in fact.tokens:
                    self._on_placed((fact.job, task), [fact.node])
            case facts.TaskReturned():
                self._world.totals["tasks given back"] += 1
                number = self._placements[task := (fact.job, fact.task)][0]
                demand(Promise.STARTS_ONCE, not self.ranks_of(task, number), f"{task} had begun")
                self._placements[task] = (number - 1,)
            case facts.RankEnded() if fact.end.cause is Cause.LOST:
                self._on_rank_lost(fact)
            case facts.AttemptEnded():
                self._on_attempt_over(fact)

    def _on_placed(self, task, nodes):
        self._world.totals["attempts"] += 1
        number = self._placements.get(task, (0,))[0] + 1
        self._placements[task] = (number, self._world.now, nodes)

    def _on_rank_lost(self, fact):
        self._world.totals["ranks lost"] += 1
        number, placed_at, nodes = self._placements[task := (fact.job, fact.task)]
        node, now = self._cluster.nodes[nodes[fact.rank]], self._world.now
        was_silent = fact.end.detail.startswith("silent")
        harmed_at = node.faults.first_since(now if was_silent else placed_at)
        evidence = f"job {fact.job} lost on {node.name}, {fact.end.detail}"
        demand(Promise.SURVIVES_OUTAGE, harmed_at <= now, evidence)
        if was_silent:
            for program in self.ranks_of(task, number):
                runs_on = program.rank == fact.rank and self._runs_on_lease(program)
                demand(Promise.LAPSES_FIRST, not runs_on, evidence)
            heard_at = harmed_at - _HEARTBEAT_S * (1 + 2 * DRIFT)
            grace_s = self._grace(fact.job, (heard_at - placed_at) * (1 - DRIFT) - _AGE_ERROR_S)
            demand(Promise.SURVIVES_BLIP, now - heard_at >= grace_s * (1 - DRIFT), evidence)

    def _on_attempt_over(self, fact):
        task, spec = (fact.job, fact.task), self.logged.jobs[fact.job].spec
        number, outcome = self._placements[task][0], fact.outcome
        ranks, evidence = self.ranks_of(task, number), f"attempt {number} of {task}: {outcome}"
        demand(Promise.HAS_REASON, outcome.reason, evidence)
        if outcome.state is JobState.COMPLETED:
            done = sum(rank.has_completed for rank in ranks)
            owed = 1 if spec.launch == "first" else spec.rank_count
            demand(Promise.END_IS_TRUE, done == owed, evidence)
        if spec.service:
            return
        own = len({p.attempt for p in self._programs[task] if p.has_failed_by_itself})
        if fact.retry:
            demand(Promise.FAIR_CHARGE, fact.retry.failures <= own, evidence)
            self._losses[task] = fact.retry.losses
            return
        if outcome.state is JobState.FAILED:
            is_spent = own > spec.retries or self._losses[task] >= spec.requeues
            demand(Promise.FAIR_CHARGE, is_spent, evidence)
        self._ended_tasks.add(task)
        for program in self._programs[task]:
            self.on_running(program)

    def _grace(self, job, age_s):
        fixed = self.logged.jobs[job].spec.grace
        return fixed.total_seconds() if fixed else min(max(age_s / 10, 5), 300)

    # What users are told.

    def on_commit(self, commit, reply):
        if reply.whole:
            task, attempt = self._tasks[commit.token]
            self._confirmed[task].add((attempt, reply.whole))

    def on_answer(self, ask, reply):
        if isinstance(reply, VoleryError):
            is_about_a_job = hasattr(ask.request, "id")
            demand(Promise.JOB_KNOWN, not is_about_a_job or reply.code != "not_found", reply)
        elif ask.verb == "submit":
            logged = self._ids.get(ask.request.key)
            demand(Promise.JOB_KEPT, logged == reply.id, f"job {reply.id} is logged as {logged}")
        elif isinstance(reply, JobStatus):
            demand(Promise.HAS_REASON, reply.reason, f"job {reply.id} is {reply.state}")

    # What must have happened by now.

    def check_silent_nodes(self):
        now = self._world.now
        well_since = self._cluster.control_plane_faults.last_ended_at + _TAKEOVER_S
        for name, load in self.logged.loads.items():
            silent_since = max(self._cluster.nodes[name].silence.first_since(now), well_since)
            for attempt, _ in load.ranks.values() if silent_since < now else ():
                since = silent_since
                if self.logged.jobs[attempt.job].spec.pauses_when_cut_off:
                    since = self.outages.unconfirmed_since(name, silent_since)
                placed_at = self._placements[attempt.job, attempt.task][1]
                age_s = (since - placed_at) * (1 + DRIFT) + _AGE_ERROR_S
                due_at = max(since, placed_at) + self._grace(attempt.job, age_s) + _REQUEUE_SLACK_S
                self._world.totals["requeue deadlines checked"] += 1
                evidence = f"job {attempt.job} is still on {name}, silent since {since:.1f}"
                demand(Promise.MOVES_IN_TIME, now <= due_at, evidence)

    def leftovers(self):
        """Yield a description of each thing that keeps the cluster from being idle."""
        jobs = self.logged.jobs.values()
        yield from (f"job {job.id} is {job.state}" for job in jobs if not job.state.ended)
        for name, load in self.logged.loads.items():
            if load.ranks or load.free != load.offered:
                yield f"{name} has resources allocated"
        for name, node in self._cluster.nodes.items():
            yield from (f"{program.name} lives on {name}" for program in node.programs)
            yield from (f"{name} keeps {key}" for key in node.keepers)
            if name not in self.logged.open:
                yield f"{name} takes no work"


def _contents(value):
    """Return an index in a form for comparing, without the groups that have become empty."""
    if not isinstance(value, dict):
        return value
    return {key: _contents(item) for key, item in value.items() if item != {}}
