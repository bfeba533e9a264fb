"""Turns raw messages into calls on the core, and holds the replies until they may be sent."""

from functools import partial

import structlog
from nats.aio.msg import Msg

from volery import api, limits, subjects
from volery.errors import VoleryError
from volery.events import Event, JobEvent, RefusalEvent
from volery.protocol import Commit, Join, Report, Verdicts
from volery.wire import Problem, decode, encode, encode_error
from volery_services.scheduler import checkpoints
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
    subjects.internal(Verdicts.kind),
    *map(subjects.internal, QUESTIONS),
)


class Desk:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._owed: list[tuple[Msg, Later]] = []
        self._refused: list[tuple[str, bytes]] = []
        self._waiters: Waiters[tuple[Msg, Later]] = Waiters()

    def take(self, message: Msg) -> None:
        """Anything but a `VoleryError` is left to end the term: the state may be half changed."""
        try:
            self._route(message)
        except VoleryError as error:
            self._refuse(message, error)

    def replies(self, events: list[Event]) -> list[tuple[str, bytes]]:
        """Subjects and payloads, to be sent once the batch that has these events is stored."""
        owed, self._owed = self._owed, []
        for event in events:
            if isinstance(event, JobEvent) and event.state.ended:
                owed += self._waiters.take_for(event.id)
        owed += self._waiters.take_overdue(self._scheduler.ledger.now)
        replies = []
        for message, reply in owed:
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
                scheduler.on_report(subjects.node_of(subject), decode(Report, payload))
            case [_, "node", _, Join.kind]:
                scheduler.on_join(subjects.node_of(subject), decode(Join, payload))
            case [_, "node", _, Commit.kind] if message.reply:
                node, request = subjects.node_of(subject), decode(Commit, payload)
                committed = checkpoints.commit(scheduler.ledger, node, request)
                self._owed.append((message, lambda: committed))
            case [_, "internal", Verdicts.kind]:
                scheduler.on_verdicts(decode(Verdicts, payload))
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
            if len(self._waiters) >= limits.OPEN_POLLS:
                raise VoleryError("unavailable", "too many `wait` requests are open")
            until = self._scheduler.ledger.now + request.wait_s
            self._waiters.add(request.id, (message, reply), until)
        else:
            self._owed.append((message, reply))

    def _refuse(self, message: Msg, error: VoleryError) -> None:
        if message.reply:
            self._refused.append((message.reply, encode_error(error)))
        elif subjects.kind_of(message.subject) == "submit":
            event = RefusalEvent(
                at=self._scheduler.ledger.now,
                user=subjects.user_of(message.subject),
                error=Problem(code=error.code, message=error.message),
            )
            self._refused.append((event.subject, encode(event)))
        else:
            log.warning("dropped a message", subject=message.subject, cause=error.message)
