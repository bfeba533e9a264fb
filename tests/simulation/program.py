"""A rank's processes. What they really did is the truth that the promises are held against."""

import itertools
import math
from dataclasses import dataclass, replace

from tests.simulation.world import Bell, Process
from volery.messages.protocol import Commit

_SIGKILL_CODE, _SIGTERM_CODE = 137, 143


@dataclass(frozen=True)
class Script:
    """How a job's program behaves."""

    work_s: float = math.inf
    failing_attempts: int = 0
    """So many of each task's first attempts end in a failure of its own."""
    obeys_term: bool = True
    is_fragile: bool = False
    """It fails when it has been paused, or when a fellow rank dies, as if by a broken socket."""
    checkpoint_every_s: float = math.inf
    slow_every: int = 0
    """Of so many tasks, one works for a hundred times as long."""


class Program(Process):
    def __init__(self, node, launch, on_exit):
        assignment, brief = launch.assignment, launch.brief
        name = f"{brief.id}[{assignment.task}]#{assignment.attempt}.{assignment.rank}"
        super().__init__(node.world, name, node.clock)
        self.node = node
        self.spec = brief.spec
        self.task = (brief.id, assignment.task)
        self.attempt = assignment.attempt
        self.rank = assignment.rank
        self.token = assignment.token
        self.devices = launch.devices
        self.restored = assignment.checkpoint
        self.commits = set()
        self.stands_by = brief.spec.launch == "first" and assignment.rank > 0
        self.muster = launch.muster
        self.on_exit = on_exit
        """None once its keeper has died, which makes it a stray."""
        self.has_completed = self.has_failed_by_itself = False
        self._audit = node.audit
        self._script = node.scripts[brief.spec.key]
        if self.stands_by:
            self._script = Script()
        elif (every := self._script.slow_every) and assignment.task % every == 0:
            self._script = replace(self._script, work_s=100 * self._script.work_s)
        self._is_paused = self._is_killed = False
        self._worked_s, self._working_since = 0.0, self.clock.now()
        self._exit_code = None
        self._disturbed = Bell(self)
        node.programs.append(self)
        self.world.count(name, "ranks started", node.name)
        self._audit.on_start(self)
        self.start(self._live())
        if self._script.checkpoint_every_s < math.inf:
            self.start(self._checkpoint())

    @property
    def is_running(self):
        return self.is_alive and not (self._is_paused or self._is_killed or self.is_stalled)

    @property
    def worked_s(self):
        return self._worked_s + (0 if self._is_paused else self.clock.now() - self._working_since)

    def pause(self):
        self.world.count(self.name, "ranks paused")
        self._worked_s, self._is_paused = self.worked_s, True
        self._disturbed.ring()

    def resume(self):
        self.world.count(self.name, "ranks resumed")
        self._working_since, self._is_paused = self.clock.now(), False
        self._audit.on_running(self)
        self._disturbed.ring()
        self.disturb()

    def wake(self):
        super().wake()
        self._audit.on_running(self)

    def disturb(self):
        if self._script.is_fragile:
            self._exit_soon(1)

    def terminate(self):
        self._note_overrun()
        if self._script.obeys_term:
            self._exit_soon(self.world.random.choice([0, _SIGTERM_CODE]))

    def kill(self):
        """It runs no more, but may be slow to let go of its resources."""
        if not self._is_killed:
            self._note_overrun()
            self._is_killed = True
            self.after(self.world.between(0.001, 1), self._exit, _SIGKILL_CODE)

    def crash(self):
        super().crash()
        self.node.programs.remove(self)
        if not self.has_completed:
            for fellow in self._audit.ranks_of(self.task, self.attempt):
                fellow.deliver(fellow.disturb)

    def _live(self):
        while not self._is_killed:
            left_s = self._script.work_s - self.worked_s
            if self._is_paused:
                yield self._disturbed.within(math.inf)
            elif self._exit_code is not None:
                return self._exit(self._exit_code)
            elif left_s > 0:
                yield self._disturbed.within(left_s + 1e-6)
            else:
                fails = self.rank == 0 and self.attempt <= self._script.failing_attempts
                self.has_completed = not fails
                self.has_failed_by_itself |= fails
                return self._exit(int(fails))
        return None

    def _checkpoint(self):
        """A commit that is dropped has failed, and one that is late may have been superseded."""
        for number in itertools.count(1):
            yield self._script.checkpoint_every_s
            if self.is_running and self.node.agent.is_alive:
                self.commits.add(number)
                ref = f"{self.attempt} {number} {self.rank}"
                commit = Commit(token=self.token, rank=self.rank, number=number, ref=ref)
                self.node.network.publish(self.node.agent, "scheduler", commit)

    def _exit_soon(self, code):
        def decide():
            self._exit_code = code
            self._disturbed.ring()

        self.after(self.world.between(0.001, 2), decide)

    def _note_overrun(self):
        if (
            self.spec.time
            and not self.stands_by
            and self.worked_s >= self.spec.time.total_seconds()
        ):
            self.has_failed_by_itself = True

    def _exit(self, code):
        self.world.note(self.name, "exits with", code)
        self.crash()
        if self.on_exit:
            self.on_exit(code)
