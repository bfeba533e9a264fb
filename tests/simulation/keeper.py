"""Stands in for a keeper and its folder, around the real `Watch` and `Sprint`."""

import math
from dataclasses import replace
from typing import NamedTuple

from tests.simulation.program import Program
from tests.simulation.world import Process
from volery.messages.protocol import Cause, RankEnd, RankStart
from volery_services.agent.keeper import watch
from volery_services.agent.keeper.batch import Sprint
from volery_services.agent.keeper.watch import Watch

SOCKET_S = 0.0005

_ABANDON_AFTER_S = 20.0  # Far sooner than a real keeper, so that a short run sees it.


class Status(NamedTuple):
    has_started: bool
    is_paused: bool
    end: RankEnd | None


class Keeper(Process):
    def __init__(self, node, launch):
        super().__init__(node.world, f"{node.name} keeper", node.clock)
        self.assignment = launch.assignment
        """That of its present task."""
        self.tasks = (launch.assignment, *launch.followers)
        self.key = launch.assignment.key
        self.passed = []
        self.brief = launch.brief
        self.devices = launch.devices
        self._launch = launch
        self.launched_at = node.clock.now()
        self.rank_start = RankStart(port=8000 if launch.brief.spec.service else None)
        self.program = None
        self.last_word = None
        """The status that it wrote to its folder on exiting, if it did."""
        self._node = node
        self._watch = self._sprint = self._end = self._agent = self._told = None
        self._agent_left_at = self._alarm_at = math.inf

    def send(self, verb, *args):
        self.world.after(SOCKET_S, self.deliver, self._obey, verb, args)

    def crash(self):
        if self.is_alive:
            super().crash()
            self._tell(self.last_word)
            if self.program:
                self.program.on_exit = None

    def connect(self, agent):
        self._agent, self._told, self._agent_left_at = agent, None, math.inf
        if self.is_alive:
            self.send(self._greet)
        else:
            self._tell(self.last_word)

    def disconnect(self):
        self._agent, self._agent_left_at = None, self.clock.now()
        self.send(self._greet)

    def run(self, lease_until, now):
        order = {"followers": [{} for _ in self.tasks[1:]], "env": {}}
        self._sprint = Sprint(order, "", lease_until, now)
        self._sprint._make_way = lambda *_: self.world.chance(0.95)
        self._begin(lease_until, now)

    def _sprint_on(self, now):
        if self._sprint.advance(self._end and dict(self._end), now):
            self.passed.append(self._end)
            self.assignment, self._end = self.tasks[len(self.passed)], None
            self.world.count(self.name, "tasks passed in a sprint")
            self._begin(self._sprint.lease_until, now)

    def _begin(self, lease_until, now):
        spec, launch = self.brief.spec, replace(self._launch, assignment=self.assignment)
        is_limited = spec.time and not (spec.launch == "first" and self.assignment.rank)
        limit_s = spec.time.total_seconds() if is_limited else math.inf
        if now >= lease_until:
            detail = "its lease lapsed before it could start"
            self._end = RankEnd(cause=Cause.RETURNED, detail=detail)
        else:
            self.program = Program(self._node, launch, self._on_exit)
            self._watch = Watch(now, lease_until, spec.kill_wait.total_seconds(), limit_s)

    def renew(self, until, now):
        self._watch.renew(until, now)

    def resume(self, until, now):
        self._perform(self._watch.resume(until, now))

    def stop(self, cause, now):
        self._perform(self._watch.stop(cause, now))

    def kill(self, _now):
        self._perform(self._watch.kill(Cause.STOPPED))

    def _greet(self, _now):
        pass

    def _obey(self, verb, args):
        if not self._end:
            verb(*args, self.clock.now())
        self._tick()

    def _on_exit(self, code):
        cause, was_paused = Cause(self._watch.cause or Cause.EXIT), self._watch.was_paused
        detail = "its agent was away for too long" if cause is Cause.LOST else ""
        self._end = RankEnd(cause=cause, detail=detail, exit_code=code, was_paused=was_paused)
        self.send(self._greet)

    def _tick(self):
        if self._sprint and not self._sprint.is_settled:
            self._sprint_on(self.clock.now())
        if self._watch and not self._end:
            self._keep_deadlines(self.clock.now())
        if self._sprint and not self._sprint.is_settled:
            return
        is_paused = bool(self._watch) and self._watch.paused_at is not None
        status = Status(self.program is not None, is_paused, self._end)
        if status != self._told and (self.program or self._end):
            self._tell(status)
        if self._end and not self._agent:
            self.last_word = status
            self.crash()

    def _keep_deadlines(self, now):
        self._perform(self._watch.tick(now))
        settle_at = math.inf if self._sprint.is_settled else self._sprint.settle_at
        deadline = min(self._watch.next_deadline, settle_at)
        if (paused_at := self._watch.paused_at) is not None:
            abandon_at = max(paused_at, self._agent_left_at) + _ABANDON_AFTER_S
            if now >= abandon_at:
                self._perform(self._watch.kill(Cause.LOST))
            else:
                deadline = min(deadline, abandon_at)
        if deadline < self._alarm_at:
            self._alarm_at = deadline
            self.after(max(deadline - now, 0) + SOCKET_S, self._on_alarm, deadline)

    def _on_alarm(self, deadline):
        if deadline == self._alarm_at:
            self._alarm_at = math.inf
            self._tick()

    def _perform(self, actions):
        for action in actions:
            match action:
                case watch.PAUSE:
                    self.program.pause()
                case watch.CONTINUE:
                    self.program.resume()
                case watch.TERMINATE:
                    self.program.terminate()
                case watch.KILL:
                    self.program.kill()

    def _tell(self, status):
        if agent := self._agent:
            self._told = status
            self.world.after(SOCKET_S, agent.deliver, agent.on_status, self, status)
