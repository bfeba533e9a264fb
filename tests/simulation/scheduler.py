"""Stands in for the scheduler's shell, around the real `Scheduler` and its verbs."""

from typing import NamedTuple

from tests.simulation.leadership import Contender
from tests.simulation.log import Deposed, Log
from tests.simulation.world import Wakeup
from volery.errors import VoleryError
from volery.messages.protocol import Commit, Join, StatusReport, Verdicts
from volery.messages.verbs import VERBS
from volery.wire import Request
from volery_services.scheduler.api import handlers
from volery_services.scheduler.core import TICK_S, Scheduler, Sighting
from volery_services.scheduler.lifecycle import checkpoints
from volery_services.scheduler.state.rules import Rules

_RULES = Rules(first_admin="users")
_FOLLOW_S = 1.0  # Slower than a real standby, which is cheaper and leaves more to catch up on.


class Ask(NamedTuple):
    number: int
    verb: str
    request: Request


class Answer(NamedTuple):
    ask: Ask
    reply: object
    """A message, or a `VoleryError`."""


class SchedulerProcess(Contender):
    FAULT_POINTS = ("before reading", "before writing", "before publishing")

    def __init__(self, cluster, name):
        super().__init__(cluster, name, cluster.scheduler_register)
        self.audit = cluster.audit
        self.log = Log(self, cluster.log)
        self.batches_per_snapshot = round(self.world.between(10, 300))
        self.start(self._serve())

    def _serve(self):
        yield from self.log.catch_up()
        self.start(self.campaign())
        while True:
            if self.candidate.holds:
                yield from self.fault_point("before reading")
            yield from self.log.catch_up()
            if self.leads():
                yield from self._lead()
            else:
                yield self.won.within(_FOLLOW_S)

    def _lead(self):
        self.world.count(self.name, "scheduler terms")
        term = _Term(self)
        self.network.subscribe(self, "scheduler", term.receive)
        try:
            yield from term.run()
        except Deposed:
            self.world.count(self.name, "writers fenced off")
        self.network.unsubscribe(self, "scheduler")
        self.log.forget()


class _Term:
    def __init__(self, process):
        self._process = process
        self._election = process.candidate.term
        clock, state = process.clock, process.log.state
        self._clock_offset = max(clock.wall(), state.head.at) - clock.now()
        self._core = Scheduler(state, _RULES, process.world.token, Sighting(), self._now())
        self._inbox = []
        self._mail = Wakeup(process)

    def receive(self, sender, message):
        self._inbox.append((sender, message))
        self._mail.notify()

    def run(self):
        process, log = self._process, self._process.log
        while process.candidate.holds:
            outbox, owed = self._step()
            if outbox.batch:
                yield from process.fault_point("before writing")
                yield from log.append(outbox.batch)
                process.audit.on_stored(log.state)
                yield from process.fault_point("before publishing")
                self._publish(outbox, owed)
            elif process.leads():
                process.audit.on_serving(log.state)
                self._publish(outbox, owed)
            if log.batches_since_snapshot >= process.batches_per_snapshot:
                yield from log.compact()
            yield self._mail.within(0 if outbox.has_more else TICK_S)

    def _step(self):
        core, owed = self._core, []
        inbox, self._inbox = self._inbox, []
        core.advance(self._now())
        if self._election != self._process.candidate.term:
            self._election = self._process.candidate.term
            core.reassert()
        for sender, message in inbox:
            match message:
                case Verdicts():
                    core.on_verdicts(message)
                case StatusReport():
                    core.on_report(sender, message)
                case Join():
                    core.on_join(sender, message)
                case Commit():
                    reply = _try(checkpoints.commit, core.ledger, sender, message)
                    owed.append((sender, message, reply))
                case Ask(_, verb, request):
                    owed.append(
                        (sender, message, _try(handlers.call, core, sender, VERBS[verb], request))
                    )
        return core.flush(), owed

    def _publish(self, outbox, owed):
        process, network = self._process, self._process.network
        for node, message in outbox.to_agents:
            network.publish(process, node, message)
        for user, ask, later in owed:
            if isinstance(ask, Commit):
                process.audit.on_commit(ask, later)
                continue
            reply = later if isinstance(later, VoleryError) else _try(later)
            network.publish(process, user, Answer(ask, reply))
        if outbox.roster:
            network.publish(process, "roster", outbox.roster)

    def _now(self):
        return self._process.clock.now() + self._clock_offset


def _try(action, *args):
    try:
        return action(*args)
    except VoleryError as error:
        return error
