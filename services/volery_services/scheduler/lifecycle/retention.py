"""Decides which ended jobs, inputs and rows of feeds go, so that no user pushes out another's."""

import itertools
import math
from collections.abc import Iterable, Iterator

from volery import limits
from volery.runtime.fairness import fair_share
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.ledger import Ledger

_FORGOTTEN_PER_BATCH = 5_000


def forget_old_jobs(ledger: Ledger) -> None:
    """Forget jobs older than `keep_jobs`, and the oldest of users who exceed their fair share."""
    state, rules = ledger.state, ledger.rules
    cutoff = ledger.now - rules.keep_jobs_s
    expired = itertools.takewhile(lambda job: state.ended[job] <= cutoff, state.ended)
    _forget(ledger, _not_needed(state, expired))
    if len(state.ended) > rules.keep_jobs_count:
        _forget(ledger, _over_fair_share(state, rules.keep_jobs_count))


def drop_old_inputs(ledger: Ledger) -> None:
    """Drop the inputs of the oldest ended jobs of users who exceed their fair share of those."""
    inputs = ledger.state.inputs
    share = fair_share(inputs.ended.values(), limits.ENDED_INPUTS_BYTES)
    for user in sorted(user for user, size in inputs.ended.items() if size > share):
        while inputs.ended[user] > share:
            ledger.record(facts.InputsDropped(job=next(iter(inputs.ended_jobs[user]))))


def trim_feeds(ledger: Ledger) -> None:
    head, rules = ledger.state.head, ledger.rules
    changes, audit = head.changes.excess(rules.changes_bytes), head.audit.excess(rules.audit_bytes)
    if changes or audit:
        ledger.record(facts.FeedsTrimmed(changes=changes, audit=audit))


def _over_fair_share(state: State, most: int) -> Iterator[int]:
    share = math.ceil(fair_share(map(len, state.ended_by_user.values()), most))
    for _, ended in sorted(state.ended_by_user.items()):
        yield from _not_needed(state, itertools.islice(ended, max(len(ended) - share, 0)))


def _not_needed(state: State, jobs: Iterable[int]) -> Iterator[int]:
    """Yield those jobs that have no unfinished dependant, which might need their results."""
    return (job for job in jobs if all(it in state.ended for it in state.dependants.get(job, ())))


def _forget(ledger: Ledger, jobs: Iterable[int]) -> None:
    for job in list(itertools.islice(jobs, _FORGOTTEN_PER_BATCH)):
        ledger.record(facts.JobForgotten(job=job))
