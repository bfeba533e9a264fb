"""A simulated keeper process: the real `KeeperCore`, running simulated programs."""

import marshal
import math
from dataclasses import replace

from tests.simulation.program import Program
from tests.simulation.world import Process
from volery.messages.protocol import RankStart
from volery_services.agent.keeper import protocol
from volery_services.agent.keeper.core import KeeperCore, Task
from volery_services.agent.keeper.deadlines import CONTINUE, KILL, PAUSE, TERMINATE

SOCKET_S = 0.0005

_ABANDON_AFTER_S = 20.0  # Far sooner than a real keeper, so that a short run sees it.
_ACTIONS = {PAUSE: "pause", CONTINUE: "resume", TERMINATE: "terminate", KILL: "kill"}


class Keeper(Process):
    def __init__(self, node, launch):
        super().__init__(node.world, f"{node.name} keeper", node.clock)
        self.node = node
        self.launch = launch
        self.launched_at = node.clock.now()
        self.rank_start = RankStart(port=8000 if launch.job.spec.service else None)
        self.program = None
        self._tasks = (launch.assignment, *launch.batched)
        self._core = KeeperCore(self._start, self._clean_up)
        self._saved_status = self._to_agent = None
        self._alarm_at = math.inf

    def connect(self, to_agent):
        """Call `to_agent` with each status, and with the saved one or None if the keeper exits."""
        self._to_agent = to_agent
        if self.is_alive:
            self.soon(lambda _now: self._core.on_connected())
        else:
            self._send_status(self._saved_status)

    def disconnect(self):
        self._to_agent = None
        self.soon(self._core.on_disconnected)

    def send(self, verb, argument):
        if verb == protocol.RUN:
            ids = [task.key for task in self._tasks]
            self.soon(self._core.run, ids, self._deadlines(), _ABANDON_AFTER_S, argument)
        else:
            self.soon(self._core.on_message, verb, argument)

    def soon(self, action, *args):
        """Wake the keeper after a socket's delay, to call `action` with `args` and the time."""
        self.world.after(SOCKET_S, self.deliver, self._on_input, action, args)

    def crash(self):
        if self.is_alive:
            super().crash()
            self._send_status(self._saved_status)
            if self.program:
                self.program.on_exit = None

    def _deadlines(self):
        spec = self.launch.job.spec
        is_limited = spec.time and not (spec.launch == "first" and self.launch.assignment.rank)
        limit_s = spec.time.total_seconds() if is_limited else math.inf
        return {"kill_wait_s": spec.kill_wait.total_seconds(), "time_limit_s": limit_s}

    def _start(self, index, timers, _now):
        return _ProgramTask(self, replace(self.launch, assignment=self._tasks[index]), timers)

    def _clean_up(self, _index, _end):
        if is_clean := self.world.chance(0.95):
            self.world.count(self.name, "tasks finished within a launch batch")
        return is_clean

    def _on_input(self, action, args):
        action(*args, self.clock.now())
        self._step()

    def _on_alarm(self, deadline):
        if deadline == self._alarm_at:
            self._alarm_at = math.inf
            self._step()

    def _step(self):
        core, now = self._core, self.clock.now()
        core.tick(now)
        while core.advance_batch(now):
            pass
        if status := core.unsent_status():
            core.sent_status = status
            self._send_status(status)
        if not core.is_needed:
            self._saved_status = core.status()
            self.crash()
        elif (deadline := core.next_deadline) < self._alarm_at:
            self._alarm_at = deadline
            self.after(max(deadline - now, 0) + SOCKET_S, self._on_alarm, deadline)

    def _send_status(self, status):
        if self._to_agent:
            self.world.after(SOCKET_S, self._to_agent, marshal.loads(marshal.dumps(status)))


class _ProgramTask(Task):
    def __init__(self, keeper, launch, timers):
        super().__init__(timers)
        self.pid = 1
        self._keeper = keeper
        self._program = keeper.program = Program(keeper.node, launch, self._on_exit)

    def perform(self, actions, _now):
        for action in actions:
            getattr(self._program, _ACTIONS[action])()

    def _on_exit(self, code):
        self.end = {
            "cause": self.timers.cause or "exit",
            "exit_code": code,
            "was_paused": self.timers.was_paused,
            "output_bytes": int(self._keeper.world.chance(0.15)),
        }
        self._keeper.soon(lambda _now: None)
