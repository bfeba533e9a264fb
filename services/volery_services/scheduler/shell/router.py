"""Turns raw messages into calls on the core, and holds the replies until they may be sent."""

import time
from functools import partial
from typing import Any

import structlog
from nats.aio.msg import Msg

from volery import limits
from volery.errors import VoleryError
from volery.messages import api, statistics, subjects, verbs
from volery.messages.events import Event, JobEvent, RefusalEvent
from volery.messages.protocol import Checkup, Commit, Join, StatusReport, Verdicts
from volery.messages.store_queries import OnBehalf
from volery.messages.verbs import Verb
from volery.runtime.fairness import FairCapacity, Throttle, sender_of
from volery.wire import decode, encode, encode_error
from volery_services.scheduler.api import handlers, privacy
from volery_services.scheduler.api.later import Later
from volery_services.scheduler.api.statistics import CensusTaker
from volery_services.scheduler.api.store_queries import QUESTIONS
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.lifecycle import checkpoints, membership
from volery_services.scheduler.shell.inbox import Lines
from volery_services.scheduler.shell.waiters import Waiters

log = structlog.get_logger()

SUBJECTS = (
    *(subjects.api("*", verb.name) for verb in handlers.HANDLERS),
    subjects.from_any_node(Join.kind),
    subjects.from_any_node(StatusReport.kind),
    subjects.from_any_node(Commit.kind),
    subjects.from_any_node(Checkup.kind),
    subjects.internal(Verdicts.kind),
    subjects.internal(statistics.TOPIC),
    *(
        subjects.internal(f"{topic}.*" if issubclass(question.request, OnBehalf) else topic)
        for topic, question in QUESTIONS.items()
    ),
)


class Desk:
    def __init__(self, scheduler: Scheduler) -> None:
        self.census = CensusTaker(scheduler)
        self.owed = Lines[tuple[Msg, Later]](time.thread_time)
        """The replies that have yet to be worked out."""
        self._scheduler = scheduler
        self._refused: list[tuple[str, bytes]] = []
        self._waiters: Waiters[tuple[Msg, Later]] = Waiters()
        self._seats = FairCapacity(limits.OPEN_POLLS, "`wait` requests open")
        self._complaints = Throttle()

    def take(self, message: Msg) -> None:
        """Anything but a `VoleryError` is left to end the term: the state may be half changed."""
        try:
            self._route(message)
        except VoleryError as error:
            self._refuse(message, error)

    def replies(self, events: list[Event]) -> list[tuple[str, bytes]]:
        """Subjects and payloads, to be sent once the batch that has these events is stored."""
        woken = self._waiters.take_overdue(self._scheduler.ledger.now)
        for event in events:
            if isinstance(event, JobEvent) and event.state.ended:
                woken += self._waiters.take_for(event.id)
        for message, reply in woken:
            self._seats.leave(subjects.user_of(message.subject), _seats_for(message))
            self._owe(message, reply)
        replies = []
        for message, reply in self.owed.round():
            try:
                replies.append((message.reply, encode(reply())))
            except VoleryError as error:
                self._refuse(message, error)
        refused, self._refused = self._refused, []
        return replies + refused

    def refusal(self, message: Msg, error: VoleryError) -> tuple[str, bytes] | None:
        """Where to send what. Events and the log are everyone's, so a flood gets few of either."""
        if message.reply:
            return message.reply, encode_error(error)
        subject, now = message.subject, self._scheduler.ledger.now
        if not self._complaints.admits(sender_of(subject), limits.REFUSALS_PER_S, now):
            return None
        if subjects.kind_of(subject) != "submit":
            log.warning("dropped a message", subject=subject, cause=error.message)
            return None
        event = RefusalEvent(at=now, user=subjects.user_of(subject), error=privacy.problem(error))
        return event.subject, encode(event)

    def _route(self, message: Msg) -> None:
        scheduler, subject, payload = self._scheduler, message.subject, message.data
        match subject.split("."):
            case [_, "api", user, verb]:
                self._on_request(message, user, verbs.VERBS[verb])
            case [_, "node", _, StatusReport.kind]:
                scheduler.on_report(_node_of(subject), decode(StatusReport, payload))
            case [_, "node", _, Join.kind]:
                scheduler.on_join(_node_of(subject), decode(Join, payload))
            case [_, "node", _, Commit.kind] if message.reply:
                node, request = subjects.node_of(subject), decode(Commit, payload)
                committed = checkpoints.commit(scheduler.ledger, node, request)
                self._owe(message, lambda: committed)
            case [_, "node", _, Checkup.kind] if message.reply:
                self._owe(message, partial(membership.checkup, scheduler.ledger, _node_of(subject)))
            case [_, "internal", Verdicts.kind]:
                scheduler.on_verdicts(decode(Verdicts, payload))
            case [_, "internal", statistics.TOPIC]:
                self._owe(message, self.census.take)
            case [_, "internal", topic, *_]:
                model, answer = QUESTIONS[topic]
                self._owe(message, partial(answer, scheduler.state, decode(model, payload)))

    def _on_request(self, message: Msg, user: str, verb: Verb[Any, Any]) -> None:
        if (
            verb is not verbs.GRAPH
        ):  # The bus bounds a graph, and each of its jobs is checked alone.
            limits.check_request_size(len(message.data))
        request = decode(verb.request, message.data)
        reply = handlers.call(self._scheduler, user, verb, request)
        if not message.reply:
            return
        if isinstance(request, api.Wait) and not self._scheduler.state.job(request.id).ended_at:
            self._seats.take(user, _seats_for(message))
            until = self._scheduler.ledger.now + request.wait_s
            self._waiters.add(request.id, (message, reply), until)
        else:
            self._owe(message, reply)

    def _owe(self, message: Msg, reply: Later) -> None:
        self.owed.put(sender_of(message.subject), (message, reply))

    def _refuse(self, message: Msg, error: VoleryError) -> None:
        if answer := self.refusal(message, error):
            self._refused.append(answer)


def _seats_for(wait: Msg) -> int:
    return 1 + len(wait.data) // limits.KIB


def _node_of(subject: str) -> str:
    limits.check_node_name(name := subjects.node_of(subject))
    return name
