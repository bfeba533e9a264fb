"""Answers the verbs that list jobs, nodes, members, schedules and usage, one page at a time."""

import heapq
import itertools
from collections.abc import Iterable
from dataclasses import asdict, fields
from datetime import date

from volery import limits
from volery.errors import VoleryError
from volery.messages import api
from volery.messages.accounting import AskUsage, Usage, UserUsage
from volery.messages.directory import ListMembers, Member, MemberPage
from volery.messages.overview import DAY_S
from volery.messages.schedules import ListSchedules, SchedulePage
from volery.wire import M, encode
from volery_services.scheduler.api import privacy
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.lifecycle.schedules import status as schedule_status
from volery_services.scheduler.state import views
from volery_services.scheduler.state.accounts import DAYS_KEPT, Spent, UsageAccount
from volery_services.scheduler.state.directory import Caller
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node

_DAY_ZERO = date(1970, 1, 1).toordinal()
_USUAL_DAYS = 30
_USERS_PER_PAGE = 50
_COLUMNS = [column.name for column in fields(Spent)]


def jobs(scheduler: Scheduler, caller: Caller, request: api.ListJobs) -> api.JobPage:
    sought = (request.search or "").casefold()
    sought_id = sought.removeprefix("#")

    def is_sought(job: Job) -> bool:
        """Match the search text. Hidden names do not match, or guessing would reveal them."""
        is_named = sought in privacy.name(caller, job).casefold()
        return is_named or request.search == job.user or sought_id == str(job.id)

    matches = (
        privacy.job(caller, scheduler.summary(job))
        for job in reversed(scheduler.state.jobs.values())
        if (request.cursor is None or job.id < request.cursor)
        and request.user in (None, job.user)
        and (not sought or is_sought(job))
        and (not request.tags or (caller.may_see(job.user) and job.has_tags(request.tags)))
        and (not request.states or job.state in request.states)
    )
    found, has_more = page_of(matches, request.limit)
    return api.JobPage(jobs=found, cursor=found[-1].id if has_more else None)


def nodes(scheduler: Scheduler, _caller: Caller, request: api.ListNodes) -> api.NodePage:
    state, sought = scheduler.state, (request.search or "").casefold()

    def is_sought(node: Node) -> bool:
        labels = (f"{key}={value}" for key, value in node.profile.labels.items())
        texts = (node.name, node.profile.host, node.profile.address, *labels)
        return any(sought in text.casefold() for text in texts)

    following = (
        name
        for name, node in state.nodes.items()
        if name > (request.cursor or "")
        and (not sought or is_sought(node))
        and (not request.states or views.node_state(state, node)[0] in request.states)
    )
    names = heapq.nsmallest(request.limit + 1, following)
    shown = (views.node_status(state, state.nodes[name]) for name in names)
    found, has_more = page_of(shown, request.limit)
    return api.NodePage(nodes=found, cursor=found[-1].name if has_more else None)


def members(scheduler: Scheduler, _caller: Caller, request: ListMembers) -> MemberPage:
    directory = scheduler.state.head.directory

    def member(name: str) -> Member:
        return directory.user(name) if request.kind == "user" else directory.nodes[name].member

    known = set(directory.of_kind(request.kind))
    if request.kind == "user" and directory.first_admin:
        known.add(directory.first_admin)
    following = (name for name in known if name > (request.cursor or ""))
    names = heapq.nsmallest(limits.PAGE_ITEMS + 1, following)
    found, has_more = page_of(map(member, names), limits.PAGE_ITEMS)
    cursor = found[-1].name if has_more else None
    return MemberPage(members=found, defaults=directory.defaults, cursor=cursor)


def schedules(scheduler: Scheduler, caller: Caller, request: ListSchedules) -> SchedulePage:
    state = scheduler.state
    following = (
        (user, name)
        for user, own in state.head.schedules.items()
        for name in (own if caller.may_see(user) else ())
        if (user, name) > (request.cursor or ("", ""))
    )
    names = heapq.nsmallest(limits.PAGE_ITEMS + 1, following)
    found, has_more = page_of((schedule_status(state, *it) for it in names), limits.PAGE_ITEMS)
    return SchedulePage(schedules=found, cursor=names[len(found) - 1] if has_more else None)


def usage(scheduler: Scheduler, caller: Caller, request: AskUsage) -> Usage:
    if not caller.is_admin and request.user not in (None, caller.name):
        raise VoleryError("denied", "only an admin may see the usage of another user")
    only = request.user if caller.is_admin else caller.name
    now, accounts = scheduler.ledger.now, scheduler.state.head.accounts.users
    days = _period(request, today=int(now // DAY_S))
    following = (it for it in accounts if it > (request.cursor or "") and only in (None, it))
    users = heapq.nsmallest(_USERS_PER_PAGE, following)
    sums = {user: _sum(accounts[user], days, now) for user in users}
    return Usage(
        since=_date_of(days[0]),
        until=_date_of(days[-1]),
        users=[UserUsage(user=it, **asdict(sums[it])) for it in sums if sums[it] != Spent()],
        cursor=users[-1] if len(users) == _USERS_PER_PAGE else None,
    )


def _period(request: AskUsage, today: int) -> range:
    """Return the requested range of day numbers, cut down to the days that are still kept."""
    last = request.until.toordinal() - _DAY_ZERO if request.until else today
    first = request.since.toordinal() - _DAY_ZERO if request.since else last - _USUAL_DAYS + 1
    if first > last:
        raise VoleryError("invalid", f"since: it is after the period's end, {_date_of(last)}")
    if days := range(max(first, today - DAYS_KEPT + 1), min(last, today) + 1):
        return days
    field = "since" if request.since and first > today else "until"
    raise VoleryError("invalid", f"{field}: usage is known for the last {DAYS_KEPT} days only")


def _sum(account: UsageAccount, days: range, now: float) -> Spent:
    chosen = [spent for day, spent in account.days.items() if day in days]
    total = Spent(*(sum(getattr(spent, column) for spent in chosen) for column in _COLUMNS))
    account.charge(total, days.start * DAY_S, min(now, days.stop * DAY_S))
    return total


def _date_of(day: int) -> date:
    return date.fromordinal(day + _DAY_ZERO)


def page_of(items: Iterable[M], most: int) -> tuple[list[M], bool]:
    """Return as many items as fit in one reply, and whether more remain."""
    page: list[M] = []
    room = limits.MESSAGE_BYTES // 2
    for item in itertools.islice(items, most + 1):
        if room < 0 or len(page) == most:
            return page, True
        room -= len(encode(item))
        page.append(item)
    return page, False
