"""One term of leadership as a state machine, which both the shell and the simulation drive.

The driver passes every message to `receive`. In a loop it calls `step`, stores the outbox's batch,
and only then sends what `messages_for` returns.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.messages import api, statistics, subjects, verbs
from volery.messages.detection import Verdicts
from volery.messages.directory_snapshot import DirectoryChanged
from volery.messages.events import JobEvent, RefusalEvent
from volery.messages.feeds import ReadChanges
from volery.messages.images import AskImage
from volery.messages.protocol import Checkup, Commit, Join, StatusReport
from volery.messages.secrets import AskSecrets
from volery.messages.store_queries import Discarding, Entering, OnBehalf
from volery.runtime.fairness import FairCapacity, Throttle, sender_of
from volery.wire import Message, decode, encode, encode_error, inflate
from volery_services.scheduler.api import entering, feeds, handlers, privacy
from volery_services.scheduler.api.backlog import Backlog
from volery_services.scheduler.api.handlers import DeferredReply
from volery_services.scheduler.api.inbox import FairQueue, Inbox, Waiters
from volery_services.scheduler.api.statistics import StatisticsCollector
from volery_services.scheduler.api.store_queries import QUESTIONS, approve_discard
from volery_services.scheduler.core import Outbox, Scheduler
from volery_services.scheduler.lifecycle import checkpoints, images, membership, secrets

log = structlog.get_logger()

Outgoing = tuple[str, Message | bytes]
"""A subject, and what to publish on it."""

SUBJECTS = (
    *(subjects.api("*", verb.name) for verb in handlers.HANDLERS),
    *(subjects.from_any_node(model.kind) for model in (Join, StatusReport, Commit, Checkup)),
    *(subjects.from_any_node(verb.name) for verb in (verbs.RANK_SECRETS, verbs.RANK_IMAGE)),
    *map(subjects.internal, (Verdicts.kind, statistics.TOPIC, f"{Discarding.topic}.*")),
    subjects.internal(f"{Entering.topic}.*"),
    *(subjects.internal(query.topic + ".*" * issubclass(query, OnBehalf)) for query in QUESTIONS),
)

_QUERIES = {query.topic: query for query in QUESTIONS}
_MESSAGES_PER_BATCH = 2_000


class Incoming(Protocol):
    """A message from the bus. `reply` is empty if the sender expects no answer."""

    subject: str
    reply: str
    data: bytes


class Leader:
    """`election` is the number of the election that was won. `cpu_time` measures senders' turns."""

    def __init__(self, scheduler: Scheduler, election: int, cpu_time: Callable[[], float]) -> None:
        self.statistics = StatisticsCollector(scheduler)
        self.backlog = Backlog[tuple[Incoming, Message]](scheduler, cpu_time)
        self._scheduler = scheduler
        self._election = election
        self._inbox = Inbox[Incoming](cpu_time)
        self._unanswered = FairQueue[tuple[Incoming, DeferredReply]](cpu_time)
        self._refusals: list[Outgoing] = []
        self._waiters = Waiters[tuple[Incoming, DeferredReply]]()
        self._open_waits = FairCapacity(limits.OPEN_POLLS, "requests waiting")
        self._request_rates, self._refusal_rates = Throttle(), Throttle()

    @property
    def has_work(self) -> bool:
        """Whether messages or replies are left over, so that the next step should not wait."""
        return bool(self._inbox or self._unanswered or self.backlog)

    def receive(self, message: Incoming, now: float, log_trouble: str | None) -> None:
        """Queue the message undecoded, or raise an error that the driver passes to `refusal`."""
        if log_trouble and message.reply:
            raise VoleryError("unavailable", f"the scheduler cannot take requests: {log_trouble}")
        if subjects.is_from_a_user(subject := message.subject):
            user, directory = subjects.user_of(subject), self._scheduler.state.head.directory
            self._request_rates.check(user, directory.rate_of(user), now)
        self._inbox.put(sender_of(subject), message, len(message.data))

    def step(self, now: float, election: int) -> Outbox:
        """Handle one round of queued messages, place tasks, and close the batch.

        Any error but a `VoleryError` must end the term, since the state may be half changed.
        """
        self._scheduler.advance(now)
        if self._election != election:
            self._election = election
            self._scheduler.reassert()
        messages = self._inbox.round(skipped=self._unanswered)
        for message in itertools.islice(messages, _MESSAGES_PER_BATCH):
            try:
                self._route(message)
            except VoleryError as error:
                self._refuse(message, error)
        for message, request in self.backlog.round():
            self._open_waits.leave(subjects.user_of(message.subject), _weight_of(message))
            try:
                self._call(message, request)
            except VoleryError as error:
                self._refuse(message, error)
        return self._scheduler.flush()

    def messages_for(self, outbox: Outbox, is_sure_of_lead: bool) -> Iterator[Outgoing]:
        """Yield what to publish for a step. Call this once its batch, if any, is stored."""
        replies = self._replies(outbox)
        # A stored batch proves that the state was current. Without one, the lease must prove it.
        if not (outbox.batch or is_sure_of_lead):
            return
        for node, message in outbox.to_agents:
            yield subjects.to_agent(node, message.kind), message
        yield from replies
        if outbox.watched_nodes:
            yield subjects.internal(outbox.watched_nodes.kind), outbox.watched_nodes
        if outbox.directory_changed:
            yield subjects.internal(DirectoryChanged.kind), DirectoryChanged()
        yield from ((event.subject, event) for event in outbox.events)

    def refusal(self, message: Incoming, error: VoleryError) -> Outgoing | None:
        """Return the error as a reply. With no reply subject, log or announce it, rate-limited."""
        if message.reply:
            return message.reply, encode_error(error)
        subject, now = message.subject, self._scheduler.ledger.now
        if not self._refusal_rates.admits(sender_of(subject), limits.REFUSALS_PER_S, now):
            return None
        if subjects.kind_of(subject) != "submit":
            log.warning("dropped a message", subject=subject, cause=error.message)
            return None
        event = RefusalEvent(at=now, user=subjects.user_of(subject), error=privacy.problem(error))
        return event.subject, event

    def _route(self, message: Incoming) -> None:
        scheduler, subject, payload = self._scheduler, message.subject, message.data
        match subject.split("."):
            case [_, "api", user, verb]:
                self._on_request(message, user, verbs.VERBS[verb])
            case [_, "node", _, StatusReport.kind]:
                scheduler.on_report(_node_of(subject), decode(StatusReport, inflate(payload)))
            case [_, "node", _, Join.kind]:
                scheduler.on_join(_node_of(subject), decode(Join, inflate(payload)))
            case [_, "node", _, Commit.kind] if message.reply:
                node, request = subjects.node_of(subject), decode(Commit, payload)
                committed = checkpoints.commit(scheduler.ledger, node, request)
                self._defer(message, lambda: committed)
            case [_, "node", _, verbs.RANK_SECRETS.name] if message.reply:
                node, asked = _node_of(subject), decode(AskSecrets, payload)
                self._defer(message, partial(secrets.for_rank, scheduler.ledger, node, asked))
            case [_, "node", _, verbs.RANK_IMAGE.name] if message.reply:
                pinned = images.pin(scheduler.ledger, _node_of(subject), decode(AskImage, payload))
                self._defer(message, lambda: pinned)
            case [_, "node", _, Checkup.kind] if message.reply:
                node = _node_of(subject)
                self._defer(message, partial(membership.checkup, scheduler.ledger, node))
            case [_, "internal", Verdicts.kind]:
                scheduler.on_verdicts(decode(Verdicts, payload))
            case [_, "internal", statistics.TOPIC]:
                self._defer(message, self.statistics.take)
            case [_, "internal", Discarding.topic, _]:
                approved = approve_discard(scheduler.ledger, decode(Discarding, payload))
                self._defer(message, lambda: approved)
            case [_, "internal", Entering.topic, _]:
                entered = entering.approve(scheduler.ledger, decode(Entering, payload))
                self._defer(message, lambda: entered)
            case [_, "internal", topic, *_]:
                query = decode(_QUERIES[topic], payload)
                self._defer(message, partial(QUESTIONS[type(query)], scheduler.state, query))

    def _on_request(self, message: Incoming, user: str, verb: verbs.Verb[Any, Any]) -> None:
        if verb is not verbs.GRAPH:  # The bus bounds a graph, and each of its jobs is checked.
            limits.check_request_size(len(message.data))
        request = decode(verb.request, message.data)
        if isinstance(request, api.ChooseJob) and self._may_be_enqueued(user, request):
            self._open_waits.take(user, _weight_of(message))
            self.backlog.park(user, (message, request))
        else:
            self._call(message, request)

    def _may_be_enqueued(self, user: str, request: api.ChooseJob) -> bool:
        """Return whether the request may be about a job that is still in the intake."""
        return not request.id and (user, request.key) not in self._scheduler.state.keys

    def _call(self, message: Incoming, request: Message) -> None:
        user, verb = subjects.user_of(message.subject), subjects.kind_of(message.subject)
        reply = handlers.call(self._scheduler, user, verbs.VERBS[verb], request)
        if not message.reply:
            return
        if isinstance(request, api.Wait | ReadChanges) and (topic := self._awaited(user, request)):
            self._open_waits.take(user, _weight_of(message))
            self._waiters.add(topic, (message, reply), self._scheduler.ledger.now + request.wait_s)
        else:
            self._defer(message, reply)

    def _awaited(self, user: str, request: api.Wait | ReadChanges) -> int | str | None:
        """Return the job or the user whose feed a long poll waits for, or None to answer now."""
        state = self._scheduler.state
        if isinstance(request, ReadChanges):
            return None if feeds.has_changes(self._scheduler, user, request) else user
        job = state.job(request.id) if request.id else state.job_with_key(user, request.key or "")
        return None if job.ended_at else job.id

    def _replies(self, outbox: Outbox) -> list[Outgoing]:
        """Build one round of replies, including those to long polls that are now over."""
        woken = self._waiters.take_overdue(self._scheduler.ledger.now)
        for event in outbox.events:
            if isinstance(event, JobEvent):
                woken += self._waiters.take_for(event.user)
                woken += self._waiters.take_for(event.id) if event.state.ended else ()
        for user in outbox.refused_users:
            woken += self._waiters.take_for(user)
        for message, reply in woken:
            self._open_waits.leave(subjects.user_of(message.subject), _weight_of(message))
            self._defer(message, reply)
        replies: list[Outgoing] = []
        for message, reply in self._unanswered.round():
            try:
                replies.append((message.reply, encode(reply())))
            except VoleryError as error:
                self._refuse(message, error)
        refusals, self._refusals = self._refusals, []
        return replies + refusals

    def _defer(self, message: Incoming, reply: DeferredReply) -> None:
        self._unanswered.put(sender_of(message.subject), (message, reply))

    def _refuse(self, message: Incoming, error: VoleryError) -> None:
        if refusal := self.refusal(message, error):
            self._refusals.append(refusal)


def _weight_of(wait: Incoming) -> int:
    return 1 + len(wait.data) // limits.KIB


def _node_of(subject: str) -> str:
    limits.check_node_name(name := subjects.node_of(subject))
    return name
