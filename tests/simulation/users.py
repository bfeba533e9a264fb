"""Simulated users, who submit, watch and cancel jobs, and resume nodes."""

import itertools
import math

from tests.simulation.program import Script
from tests.simulation.scheduler import Ask
from tests.simulation.world import Clock, Process, Wakeup
from volery.errors import VoleryError
from volery.messages import api
from volery.messages.directory import NewLimits, SetDefaults
from volery.messages.spec import JobSpec
from volery.messages.status import NodeState

_RESEND_S = 1.2
_EARLY_S = 5
_SEEDS_PER_LIMIT = 5
_SEEDS_PER_GPU_CLUSTER = 4
_SHAPES = ({}, {}, {}, {"array": "0-2"}, {"array": "1-11:2"}, {"ranks": 3}, {"nodes": 2})
_GANGS = ({}, {"checkpoint_by": "all"}, {"launch": "first"}, {"checkpoint_by": "first"})


class Users(Process):
    def __init__(self, cluster):
        super().__init__(cluster.world, "users", Clock(cluster.world))
        self.waiting = []
        """The keys of the jobs whose submitters have yet to see them end."""
        self._cluster = cluster
        self._numbers = itertools.count()
        self._open = {}
        self._acknowledged = []
        cluster.network.subscribe(self, self.name, self._on_answer)
        for number in range(self.world.random.randint(4, 10)):
            self.waiting.append(key := f"key-{number}")
            self.start(self._use(key))
        self.start(self._keep_nodes_in_service())
        if self.world.seed % _SEEDS_PER_LIMIT == _SEEDS_PER_LIMIT - 1:
            self.start(self._change_limits())

    def ask(self, verb, request):
        """Resend until there is an answer, as the real client does."""
        ask, replies, wakeup = Ask(next(self._numbers), verb, request), [], Wakeup(self)
        self._open[ask.number] = (replies, wakeup)
        while not replies:
            self._cluster.network.publish(self, "scheduler", ask)
            yield wakeup.within(_RESEND_S)
        return replies[0]

    def _on_answer(self, _sender, answer):
        self._cluster.audit.on_answer(*answer)
        if isinstance(answer.reply, VoleryError) and answer.reply.code == "unavailable":
            return
        if waiter := self._open.pop(answer.ask.number, None):
            waiter[0].append(answer.reply)
            waiter[1].notify()

    def _use(self, key):
        world = self.world
        yield world.random.choice([_EARLY_S, self._cluster.storm_ends_at]) * world.random.random()
        spec, self._cluster.scripts[key] = self._invent_job(key)
        while isinstance(reply := (yield from self.ask("submit", spec)), VoleryError):
            yield _RESEND_S
        world.count(self.name, "jobs", reply.id, self._cluster.scripts[key])
        self._acknowledged.append(reply.id)
        job = api.AboutJob(id=reply.id)
        yield from self.ask("status", job)
        if spec.service:
            yield from self._run_service(job, spec.replicas)
        elif world.chance(0.15):
            yield world.between(0.001, 20)
            yield from self.ask("cancel", api.Cancel(id=job.id))
        while not (status := (yield from self.ask("status", job))).state.ended:
            yield world.between(1, 8)
        world.count(self.name, f"jobs {status.state}", status.id)
        self.waiting.remove(key)

    def _run_service(self, job, replicas):
        """Scale the service until the faults stop and all replicas are healthy, then cancel it."""
        while True:
            yield self.world.between(2, 15)
            if not self._cluster.is_storm_over:
                replicas = self.world.random.randint(0, min(len(self._cluster.nodes), 3))
            yield from self.ask("scale", api.Scale(id=job.id, replicas=replicas))
            healthy = (yield from self.ask("endpoints", job)).endpoints
            if len(healthy) == replicas and self._cluster.is_storm_over:
                return (yield from self.ask("cancel", api.Cancel(id=job.id)))

    def _keep_nodes_in_service(self):
        """After the storm, undo quarantines, and drains that were delayed past their resume."""
        yield self._cluster.storm_ends_at
        while True:
            yield 5
            for node in (yield from self.ask("nodes", api.ListNodes())).nodes:
                if node.state in (NodeState.DRAINING, NodeState.MAINTENANCE):
                    yield from self.ask("resume", api.AboutNode(node=node.name))

    def _change_limits(self):
        """Change the quota at random. Afterwards keep lifting it, as old changes may arrive."""
        while True:
            cpus = None if self._cluster.is_storm_over else self.world.random.choice([1, 2, 3.5])
            yield from self.ask("set-defaults", SetDefaults(limits=NewLimits(cpus=cpus)))
            yield self.world.between(2, 10)

    def _invent_job(self, key):
        world, pick = self.world, self.world.random.choice
        fields = {"command": ["work"], "key": key, "memory": pick([0, 0, "512M", "1G"])}
        fields |= {"kill_wait": pick([0, 1, 10]), "grace": pick([None] * 8 + [5, 12])}
        if world.chance(0.1):
            replicas = min(pick([1, 2, 3]), len(self._cluster.nodes))
            fields |= {"service": True, "replicas": replicas, "cpus": 0.5, "memory": 0}
            return JobSpec(**fields), Script(math.inf, obeys_term=world.chance(0.7))
        if world.chance(0.04):  # Short enough to be prefetched, apart from a few slow tasks.
            fields |= {"array": "1-150", "retries": 1, "cpus": pick([0.5, 1])}
            return JobSpec(**fields), Script(world.between(0.005, 0.06), slow_every=pick([23, 999]))
        shape = pick(_SHAPES if len(self._cluster.nodes) > 1 else _SHAPES[:-2])
        is_long = "array" not in shape and world.chance(0.4)
        work_s = self._cluster.storm_ends_at - 5 if is_long else world.between(0.01, 12)
        fields |= shape | {"cpus": pick([0.5, 1, 1]), "retries": pick([0, 0, 1, 2])}
        fields |= {"requeues": pick([0, 1, 5, 5, 5]), "gpus": pick([0, 0, 1])}
        if world.seed % _SEEDS_PER_GPU_CLUSTER == 1:
            fields["gpus"] = 1
        if shape.keys() & {"ranks", "nodes"}:
            fields |= pick(_GANGS)
        if world.chance(0.1):
            fields["on_disconnect"] = "continue"
        fields |= pick([{}, {}, {"preemptible": True}, {"priority": 1}])
        if world.chance(0.25):
            fields["time"] = f"{math.ceil(work_s * pick([0.5, 1.1]))}s"
        if self._acknowledged and world.chance(0.25):
            fields[pick(["after", "after_any", "after_failure"])] = [pick(self._acknowledged)]
        failing = 0 if is_long else pick([0, 0, 0, 1, 2])
        habits = (world.chance(0.7), world.chance(0.3), pick([math.inf, math.inf, work_s / 4.5]))
        return JobSpec(**fields), Script(work_s, failing, *habits)
