"""Turns raw messages into calls on the core, and holds the replies until they may be sent."""

from functools import partial

import structlog
from nats.aio.msg import Msg

from volery import api, limits, subjects
from volery.errors import VoleryError
from volery.events import Event, JobEvent, RefusalEvent
from volery.protocol import Checkup, Commit, Join, Report, Verdicts
from volery.runtime import census
from volery.runtime.fairness import Seats, Throttle, sender_of
from volery.wire import Problem, decode, encode, encode_error
from volery_services.scheduler import checkpoints, membership
from volery_services.scheduler.census import CensusTaker
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.custody import QUESTIONS
from volery_services.scheduler.rights import Later
from volery_services.scheduler.verbs import VERBS
from volery_services.scheduler.waiters import Waiters

log = structlog.get_logger()

SUBJECTS = (
    *(subjects.api("*", verb) for verb in VERBS),
    subjects.from_any_node(Join.kind),
    subjects.from_any_node(Report.kind),
    subjects.from_any_node(Commit.kind),
    subjects.from_any_node(Checkup.kind),
    subjects.internal(Verdicts.kind),
    subjects.internal(census.TOPIC),
    *map(subjects.internal, QUESTIONS),
)


class Desk:
    def __init__(self, scheduler: Scheduler) -> None:
        self.census = CensusTaker(scheduler)
        self._scheduler = scheduler
        self._owed: list[tuple[Msg, Later]] = []
        self._refused: list[tuple[str, bytes]] = []
        self._waiters: Waiters[tuple[Msg, Later]] = Waiters()
        self._seats = Seats(limits.OPEN_POLLS, "`wait` requests open")
        self._complaints = Throttle()

    def take(self, message: Msg) -> None:
        """Anything but a `VoleryError` is left to end the term: the state may be half changed."""
        try:
            self._route(message)
        except VoleryError as error:
            self._refuse(message, error)

    def replies(self, events: list[Event]) -> list[tuple[str, bytes]]:
        """Subjects and payloads, to be sent once the batch that has these events is stored."""
        owed, self._owed = self._owed, []
        woken = self._waiters.take_overdue(self._scheduler.ledger.now)
        for event in events:
            if isinstance(event, JobEvent) and event.state.ended:
                woken += self._waiters.take_for(event.id)
        for message, _ in woken:
            self._seats.leave(subjects.user_of(message.subject), _seats_for(message))
        replies = []
        for message, reply in owed + woken:
            try:
                replies.append((message.reply, encode(reply())))
            except VoleryError as error:
                self._refuse(message, error)
        refused, self._refused = self._refused, []
        return replies + refused

    def _route(self, message: Msg) -> None:
        scheduler, subject, payload = self._scheduler, message.subject, message.data
        match subject.split("."):
            case [_, "api", user, verb]:
                self._on_request(message, user, verb)
            case [_, "node", _, Report.kind]:
                scheduler.on_report(_node_of(subject), decode(Report, payload))
            case [_, "node", _, Join.kind]:
                scheduler.on_join(_node_of(subject), decode(Join, payload))
            case [_, "node", _, Commit.kind] if message.reply:
                node, request = subjects.node_of(subject), decode(Commit, payload)
                committed = checkpoints.commit(scheduler.ledger, node, request)
                self._owed.append((message, lambda: committed))
            case [_, "node", _, Checkup.kind] if message.reply:
                node = _node_of(subject)
                self._owed.append((message, partial(membership.checkup, scheduler.ledger, node)))
            case [_, "internal", Verdicts.kind]:
                scheduler.on_verdicts(decode(Verdicts, payload))
            case [_, "internal", census.TOPIC]:
                self._owed.append((message, self.census.take))
            case [_, "internal", topic]:
                model, answer = QUESTIONS[topic]
                self._owed.append(
                    (message, partial(answer, scheduler.state, decode(model, payload)))
                )

    def _on_request(self, message: Msg, user: str, verb: str) -> None:
        if verb != "graph":  # The bus bounds a graph, and each of its jobs is checked alone.
            limits.check_request_size(len(message.data))
        request = decode(VERBS[verb].request, message.data)
        reply = VERBS[verb].call(self._scheduler, user, request)
        if not message.reply:
            return
        if isinstance(request, api.Wait) and not self._scheduler.state.job(request.id).ended_at:
            self._seats.take(user, _seats_for(message))
            until = self._scheduler.ledger.now + request.wait_s
            self._waiters.add(request.id, (message, reply), until)
        else:
            self._owed.append((message, reply))

    def _refuse(self, message: Msg, error: VoleryError) -> None:
        if answer := refusal(message, error, self._scheduler.ledger.now):
            self._refused.append(answer)
        elif self._complaints.admits(sender_of(message.subject), 1, self._scheduler.ledger.now):
            log.warning("dropped a message", subject=message.subject, cause=error.message)


def refusal(message: Msg, error: VoleryError, now: float) -> tuple[str, bytes] | None:
    """Where to send what, if the sender can be told at all."""
    if message.reply:
        return message.reply, encode_error(error)
    if subjects.kind_of(message.subject) != "submit":
        return None
    # Everyone hears events, and the fault may lie in a variable, whose name the message gives.
    start, in_env, _ = error.message.partition("env.")
    cause = f"{start}env: a variable's name or value is not allowed" if in_env else start
    problem = Problem(code=error.code, message=cause)
    event = RefusalEvent(at=now, user=subjects.user_of(message.subject), error=problem)
    return event.subject, encode(event)


def _seats_for(wait: Msg) -> int:
    return 1 + len(wait.data) // limits.KIB


def _node_of(subject: str) -> str:
    limits.check_node_name(name := subjects.node_of(subject))
    return name
