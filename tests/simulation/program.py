"""A rank's simulated processes. The audit checks the promises against what they really did."""

import itertools
import math
from dataclasses import dataclass, replace

from tests.simulation.world import Process, Wakeup
from volery.messages.protocol import Commit

_SIGKILL_CODE, _SIGTERM_CODE = 137, 143


@dataclass(frozen=True)
class Script:
    """How a job's program behaves."""

    work_s: float = math.inf
    failing_attempts: int = 0
    """How many of each task's first attempts fail by the program's own fault."""
    obeys_term: bool = True
    is_fragile: bool = False
    """Whether it fails after a pause, or when another rank dies, as if by a broken socket."""
    checkpoint_every_s: float = math.inf
    slow_every: int = 0
    """Each task whose index is a multiple of this works a hundred times as long."""


class Program(Process):
    def __init__(self, node, launch, on_exit):
        assignment, job = launch.assignment, launch.job
        name = f"{job.id}[{assignment.task}]#{assignment.attempt}.{assignment.rank}"
        super().__init__(node.world, name, node.clock)
        self.node = node
        self.spec = job.spec
        self.task = (job.id, assignment.task)
        self.attempt = assignment.attempt
        self.rank = assignment.rank
        self.token = assignment.token
        self.devices = launch.devices
        self.restored = assignment.checkpoint
        self.commits = set()
        self.stands_by = job.spec.launch == "first" and assignment.rank > 0
        self.rendezvous = launch.rendezvous
        self.on_exit = on_exit
        """The keeper's callback, or None once the keeper has died and left this process orphaned.
        """
        self.has_completed = self.has_failed_by_itself = False
        self._audit = node.audit
        self._script = node.scripts[job.spec.key]
        if self.stands_by:
            self._script = Script()
        elif (every := self._script.slow_every) and assignment.task % every == 0:
            self._script = replace(self._script, work_s=100 * self._script.work_s)
        self._is_paused = self._is_killed = False
        self._worked_s, self._working_since = 0.0, self.clock.now()
        self._exit_code = None
        self._wakeup = Wakeup(self)
        node.programs.append(self)
        self.world.count(name, "ranks started", node.name)
        self._audit.on_start(self)
        self.start(self._work())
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
        self._audit.outages.on_paused(self)
        self._worked_s, self._is_paused = self.worked_s, True
        self._wakeup.notify()

    def resume(self):
        self.world.count(self.name, "ranks resumed")
        self._working_since, self._is_paused = self.clock.now(), False
        self._audit.on_running(self)
        self._wakeup.notify()
        self.disturb()

    def wake(self):
        super().wake()
        self._audit.on_running(self)

    def disturb(self):
        if self._script.is_fragile:
            self._exit_soon(1)

    def terminate(self):
        self._note_time_limit()
        if self._script.obeys_term:
            self._exit_soon(self.world.random.choice([0, _SIGTERM_CODE]))

    def kill(self):
        """Stop running at once, but take a while to exit and free the resources."""
        if not self._is_killed:
            self._note_time_limit()
            self._is_killed = True
            self.after(self.world.between(0.001, 1), self._exit, _SIGKILL_CODE)

    def crash(self):
        super().crash()
        self.node.programs.remove(self)
        if not self.has_completed:
            for peer in self._audit.ranks_of(self.task, self.attempt):
                peer.deliver(peer.disturb)

    def _work(self):
        while not self._is_killed:
            left_s = self._script.work_s - self.worked_s
            if self._is_paused:
                yield self._wakeup.within(math.inf)
            elif self._exit_code is not None:
                return self._exit(self._exit_code)
            elif left_s > 0:
                yield self._wakeup.within(left_s + 1e-6)
            else:
                fails = self.rank == 0 and self.attempt <= self._script.failing_attempts
                self.has_completed = not fails
                self.has_failed_by_itself |= fails
                return self._exit(int(fails))
        return None

    def _checkpoint(self):
        """Commit checkpoints periodically. The network may drop or delay each commit."""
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
            self._wakeup.notify()

        self.after(self.world.between(0.001, 2), decide)

    def _note_time_limit(self):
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
