"""Stands in for the agent's shell and its ranks' stays, around the real `Agent`."""

from dataclasses import dataclass

from tests.simulation.keeper import Keeper
from tests.simulation.world import Bell, Process
from volery.messages.protocol import (
    Cause,
    Heartbeat,
    HeartbeatAck,
    Join,
    RankEnd,
    RankReady,
    StatusReport,
)
from volery_services.agent.core.agent import Agent
from volery_services.agent.core.effects import Discard, GiveUp, Launch, Prepare, Renew, Resume, Stop
from volery_services.agent.core.held_rank import STOPPED_EARLY

_DETACH_S, _EVICT_S = 1.0, 25.0
_FRESH_S = 0.05
_LOST = RankEnd(cause=Cause.LOST, detail="the task's keeper died")


@dataclass
class _Tended:
    keeper: Keeper
    has_started: bool = False
    is_ending: bool = False
    has_ended: bool = False
    is_discarded: bool = False


class AgentProcess(Process):
    DELICATE_POINTS = (
        "before a launch",
        "before a renew",
        "before a resume",
        "before a report",
        "before a prepare",
    )

    def __init__(self, node):
        super().__init__(node.world, node.name, node.clock)
        self._node = node
        self._core = Agent(node.identity, self.world.token(), node.profile, node.devices)
        self._unlaunched = set()
        self._tended = {}
        self._unsettled = set()
        self._keepers = {}
        """By key, for each task that has passed or is tended."""
        self._news = Bell(self)
        node.network.subscribe(self, node.name, self._receive)
        for keeper in node.keepers.values():
            self.world.count(self.name, "ranks adopted", keeper.assignment.key)
            pauses = keeper.brief.spec.pauses_when_cut_off
            self._core.adopt(
                *(keeper.tasks[0], keeper.rank_start, keeper.launched_at, pauses, keeper.devices),
                keeper.tasks[1:],
            )
            self._tend(keeper)
        self.start(self._loop())

    def crash(self):
        super().crash()
        for keeper in self._node.keepers.values():
            keeper.disconnect()

    def leave(self, evict):
        """Exit as on SIGTERM. The caller runs this routine, to learn when it is over."""
        core, began_at = self._core, self.clock.now()
        core.leave(evict, began_at)
        self._news.ring()
        while not core.has_left and (waited_s := self.clock.now() - began_at) < _EVICT_S:
            are_running = any(not tended.has_ended for tended in self._tended.values())
            is_worth_waiting = evict and (are_running or core.session.is_live(self.clock.now()))
            if waited_s > _DETACH_S and not is_worth_waiting:
                break
            yield 0.1
        for tended in self._tended.values() if evict else ():
            tended.keeper.send(tended.keeper.kill)
        self.crash()

    def _receive(self, _sender, message):
        self._core.receive(message, now := self.clock.now())
        is_fresh = isinstance(message, HeartbeatAck) and now - message.sent_at < _FRESH_S
        if is_fresh and self._core.session.is_live(now):
            self._node.harm.recover()
        self._news.ring()

    def _loop(self):
        while True:
            for effect in self._core.flush(self.clock.now()):
                yield from self.passing(f"before a {type(effect).__name__.lower()}")
                self._perform(effect)
            yield self._news.within(max(self._core.next_deadline - self.clock.now(), 0.001))

    def _perform(self, effect):
        match effect:
            case Heartbeat():
                self._node.network.publish(self, "heartbeat", effect)
            case Join() | StatusReport():
                self._node.network.publish(self, "scheduler", effect)
            case Prepare():
                self._unlaunched.add(effect.assignment.key)
                self.start(self._prepare(effect.assignment, effect.brief.spec))
            case Stop() | Discard() if effect.key in self._unlaunched:
                self.world.count(self.name, "ranks stopped before their launch", effect.key)
                self._unlaunched.remove(effect.key)
                self.after(self.world.between(0.001, 0.5), self._end_early, effect.key)
            case Launch():
                self._unlaunched.discard(effect.assignment.key)
                keeper = self._node.keepers[effect.assignment.key] = Keeper(self._node, effect)
                keeper.send(keeper.run, effect.lease_until)
                self._tend(keeper)
            case Renew() | Resume() | Stop() | Discard() if effect.key in self._tended:
                self._instruct(self._tended[effect.key], effect)
            case Discard():
                self._let_go(effect.key)
            case GiveUp():
                self.after(0, self._node.restart_agent)

    def _prepare(self, assignment, spec):
        yield self.world.between(0.001, 6)
        if assignment.key in self._unlaunched:
            self._node.audit.on_prepared(assignment)
            port = self.world.random.randrange(1024, 60_000)
            ready = RankReady(port=port, master_port=port + 1) if spec.rank_count > 1 else None
            self._core.on_prepared(assignment.key, ready, self.clock.now())
            self._news.ring()

    def _end_early(self, key):
        self._core.on_gone(key, self.clock.now())
        self._tell_end(key, STOPPED_EARLY)

    def _instruct(self, tended, effect):
        self.world.note(self.name, "tells a keeper", effect)
        keeper = tended.keeper
        match effect:
            case Renew():
                keeper.send(keeper.renew, effect.until)
            case Resume():
                keeper.send(keeper.resume, effect.until)
            case Stop():
                keeper.send(keeper.stop, effect.cause)
            case Discard():
                keeper.send(keeper.kill)
                tended.is_discarded = True
                self._release_if_gone(tended)

    def _tend(self, keeper):
        self._tended[keeper.key], self._keepers[keeper.key] = _Tended(keeper), keeper
        if keeper.tasks[1:]:
            self._unsettled.add(keeper.key)
        keeper.connect(self)
        if keeper.brief.spec.service:
            self._core.on_health(keeper.assignment.key, True, self.clock.now())

    def on_status(self, keeper, status):
        """A status of None means that the keeper has died and left no word."""
        if keeper.key in self._unsettled:
            self._unsettled.remove(keeper.key)
            self.advance(self._settle(keeper, status))
        key = keeper.assignment.key
        if (tended := self._tended.get(key)) is None or tended.is_ending:
            return
        if status and status.has_started and not tended.has_started:
            tended.has_started = True
            self._core.on_started(key, keeper.rank_start, self.clock.now())
        if status is None or status.end:
            tended.is_ending = True
            self.advance(self._see_out(tended, status))
        elif status.is_paused:
            self._core.on_paused(key)
        self._news.ring()

    def _settle(self, keeper, status):
        tended = self._tended.pop(keeper.key)
        ends = keeper.passed if status else [_LOST] * len(keeper.tasks)
        if status:
            self._tended[keeper.assignment.key] = tended
        else:
            yield from _kill_stray(keeper)
        self._keepers |= {task.key: keeper for task in keeper.tasks[: len(ends) + 1]}
        self._core.on_settled(keeper.key, len(ends), self.clock.now())
        for task, end in zip(keeper.tasks, ends, strict=False):
            if status:
                self._core.on_started(task.key, keeper.rank_start, self.clock.now())
            storing_s = self.world.between(0.001, 2) if self.world.chance(0.05) else 0
            self.after(storing_s, self._tell_end, task.key, end)
        self._news.ring()

    def _tell_end(self, key, end):
        self._core.on_ended(key, end, self.clock.now())
        self._news.ring()

    def _see_out(self, tended, status):
        yield from _kill_stray(tended.keeper)
        tended.has_ended = True
        self._release_if_gone(tended)
        if self.world.chance(0.3):
            yield self.world.between(0.001, 2)  # Its output and results are being stored.
        self._tell_end(tended.keeper.assignment.key, status.end if status else _LOST)

    def _release_if_gone(self, tended):
        if tended.has_ended and tended.is_discarded:
            del self._tended[key := tended.keeper.assignment.key]
            self._let_go(key)

    def _let_go(self, key):
        if (keeper := self._keepers.pop(key, None)) and keeper not in self._keepers.values():
            del self._node.keepers[keeper.key]
        self._core.on_gone(key, self.clock.now())
        self._news.ring()


def _kill_stray(keeper):
    while (stray := keeper.program) and stray.is_alive:
        stray.kill()
        yield 0.02
