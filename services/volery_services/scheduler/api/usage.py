"""Answers the verb `usage`: each user's daily totals, summed over a period."""

import dataclasses
import heapq
from datetime import date

from volery.errors import VoleryError
from volery.messages.accounting import AskUsage, Usage, UserUsage
from volery.messages.overview import DAY_S
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.state.accounts import DAYS_KEPT, Spent, UsageAccount
from volery_services.scheduler.state.directory import Caller

_DAY_ZERO = date(1970, 1, 1).toordinal()
_USUAL_DAYS = 30
_USERS_PER_PAGE = 50
_COLUMNS = [column.name for column in dataclasses.fields(Spent)]


def usage(scheduler: Scheduler, caller: Caller, request: AskUsage) -> Usage:
    if not caller.is_admin and request.user not in (None, caller.name):
        raise VoleryError("denied", "only an admin may see the usage of another user")
    only = request.user if caller.is_admin else caller.name
    now, accounts = scheduler.ledger.now, scheduler.state.head.accounts.users
    days = _period(request, today=int(now // DAY_S))
    following = (
        user for user in accounts if user > (request.cursor or "") and only in (None, user)
    )
    users = heapq.nsmallest(_USERS_PER_PAGE, following)
    sums = {user: _sum(accounts[user], days, now) for user in users}
    return Usage(
        since=_date_of(days[0]),
        until=_date_of(days[-1]),
        users=[
            UserUsage(user=user, **dataclasses.asdict(spent))
            for user, spent in sums.items()
            if spent != Spent()
        ],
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
