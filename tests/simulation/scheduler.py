"""Drives the scheduler's real `Leader` and `Log` in simulated time, in place of its shell."""

import contextlib
import itertools
from typing import NamedTuple

from tests.simulation.leadership import Contender
from tests.simulation.log import SimulatedLog, run
from tests.simulation.world import Wakeup
from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.detection import Verdicts, WatchedNodes
from volery.messages.protocol import Commit, Committed
from volery.messages.verbs import VERBS
from volery.wire import Request, decode_reply, encode
from volery_services.scheduler.api.leader import Leader
from volery_services.scheduler.core import TICK_S, HighWaterMark, Scheduler
from volery_services.scheduler.shell.log import Deposed
from volery_services.scheduler.state.rules import Rules

_FOLLOW_S = 1.0  # Slower than a real standby, which is cheaper and leaves more to catch up on.
_RETRY_S = 0.1


class Ask(NamedTuple):
    number: int
    verb: str
    request: Request


class Answer(NamedTuple):
    ask: Ask
    reply: object
    """A message, or a `VoleryError`."""


class _BusMessage(NamedTuple):
    subject: str
    data: bytes
    reply: str = ""


class SchedulerProcess(Contender):
    FAULT_POINTS = ("before reading", "before writing", "before publishing")

    def __init__(self, cluster, name):
        super().__init__(cluster, name, cluster.scheduler_register)
        self.audit = cluster.audit
        self.rules = Rules(first_admin="users", max_outage_s=cluster.max_outage_s)
        self.log = SimulatedLog(self, cluster.log, round(self.world.between(10_000, 300_000)))
        self.start(self._serve())

    def _serve(self):
        yield from self._catch_up()
        self.start(self.campaign())
        while True:
            if self.candidate.holds:
                yield from self.fault_point("before reading")
            yield from self._catch_up()
            if self.leads():
                yield from self._lead()
            else:
                yield self.won.within(_FOLLOW_S)

    def _catch_up(self):
        while True:
            try:
                return (yield from run(self.log.catch_up()))
            except VoleryError as error:
                if error.code != "unavailable":
                    raise
            yield _RETRY_S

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
    """Translates between the simulated network's objects and the leader's subjects and bytes."""

    def __init__(self, process):
        self._process = process
        clock, state = process.clock, process.log.state
        self._clock_offset = max(clock.wall(), state.head.at) - clock.now()
        core = Scheduler(state, process.rules, process.world.token, HighWaterMark(), self._now())
        self._leader = Leader(core, process.candidate.term, cpu_time=lambda: 0)
        self._mail = Wakeup(process)
        self._requests = {}
        self._reply_subjects = map("reply.{}".format, itertools.count())

    def receive(self, sender, message):
        process, incoming = self._process, self._encode(sender, message)
        try:
            self._leader.receive(incoming, process.clock.now(), process.log.trouble)
        except VoleryError as error:
            if process.candidate.holds and (refusal := self._leader.refusal(incoming, error)):
                self._send(*refusal)
        else:
            self._mail.notify()

    def run(self):
        process, log, leader = self._process, self._process.log, self._leader
        while process.candidate.holds:
            outbox = leader.step(self._now(), process.candidate.term)
            if outbox.batch:
                yield from process.fault_point("before writing")
                yield from run(log.append(outbox.batch))
                process.audit.on_stored(log.state)
                yield from process.fault_point("before publishing")
            outgoing = list(leader.messages_for(outbox, process.leads()))
            if not outbox.batch and (outgoing or process.leads()):
                process.audit.on_serving(log.state)
            for subject, message in outgoing:
                self._send(subject, message)
            if log.wants_snapshot:
                yield from run(log.compact())
            yield self._mail.within(0 if outbox.has_more or leader.has_work else TICK_S)

    def _encode(self, sender, message):
        if isinstance(message, Verdicts):
            return _BusMessage(subjects.internal(message.kind), encode(message))
        if not isinstance(message, Ask | Commit):
            return _BusMessage(subjects.from_node(sender, message.kind), encode(message))
        self._requests[reply := next(self._reply_subjects)] = (sender, message)
        if isinstance(message, Commit):
            return _BusMessage(subjects.from_node(sender, message.kind), encode(message), reply)
        data = message.request.model_dump_json(exclude_unset=True).encode()
        return _BusMessage(subjects.api(sender, message.verb), data, reply)

    def _send(self, subject, message):
        """Deliver a message to its simulated listener. Nobody listens to events."""
        process, network = self._process, self._process.network
        if subject in self._requests:
            sender, request = self._requests.pop(subject)
            if isinstance(request, Commit):
                with contextlib.suppress(VoleryError):
                    process.audit.on_commit(request, decode_reply(Committed, message))
            else:
                network.publish(process, sender, Answer(request, _reply_to(request, message)))
        elif subject.startswith("volery.agent."):
            network.publish(process, subjects.node_of(subject), message)
        elif isinstance(message, WatchedNodes):
            network.publish(process, "watched nodes", message)

    def _now(self):
        return self._process.clock.now() + self._clock_offset


def _reply_to(ask, payload):
    try:
        return decode_reply(VERBS[ask.verb].reply, payload)
    except VoleryError as error:
        return error
