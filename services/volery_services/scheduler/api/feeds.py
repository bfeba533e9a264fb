"""Answers `changes` and `audit` from the feeds in the state."""

from volery import limits
from volery.errors import VoleryError
from volery.messages.feeds import AuditEntry, AuditPage, Change, ChangePage, ReadAudit, ReadChanges
from volery.times import format_utc
from volery_services.scheduler.api.listing import page_of
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.state.directory import Caller
from volery_services.scheduler.state.feeds import NUMBERS_PER_S, ChangeRow, Row

_CLOCK_ERROR_S = 60
_AUDIT_FIELDS = ("user", "action", "target", "details")
_START_AGAIN = "read from the start, with no cursor, and check your jobs with `jobs`"


def changes(scheduler: Scheduler, caller: Caller, request: ReadChanges) -> ChangePage:
    feeds = scheduler.state.head.changes
    after = _start(scheduler, caller.name, request)
    found, has_more = page_of(map(_change, feeds.after([caller.name], after)), request.limit)
    return ChangePage(changes=found, cursor=found[-1].cursor if has_more else str(feeds.last))


def has_changes(scheduler: Scheduler, user: str, request: ReadChanges) -> bool:
    """Return whether the request can be answered without waiting. Raise if it has expired."""
    after, feed = _start(scheduler, user, request), scheduler.state.head.changes.by_name.get(user)
    return feed is not None and feed.open.last > after


def audit(scheduler: Scheduler, _caller: Caller, request: ReadAudit) -> AuditPage:
    feeds = scheduler.state.head.audit
    names = [name for name in feeds.by_name if request.user in (None, name.partition(" ")[0])]
    after = int(request.cursor) if request.cursor else _before(request.since)
    numbers: list[int] = []

    def entry(row: Row) -> AuditEntry:
        numbers.append(number := row[0])
        return AuditEntry(
            at=number / NUMBERS_PER_S, **dict(zip(_AUDIT_FIELDS, row[1:], strict=True))
        )

    found, has_more = page_of(map(entry, feeds.after(names, after)), limits.PAGE_ITEMS)
    dropped = feeds.last_dropped(names)
    return AuditPage(
        entries=found,
        cursor=str(numbers[len(found) - 1]) if has_more else None,
        incomplete_until=dropped / NUMBERS_PER_S if dropped > after else None,
    )


def _start(scheduler: Scheduler, user: str, request: ReadChanges) -> int:
    """Return the number after which to read, or raise if changes after it are lost."""
    feeds, now = scheduler.state.head.changes, scheduler.ledger.now
    dropped = feeds.last_dropped([user])
    if request.cursor is None:
        if (request.since or 0) > now + _CLOCK_ERROR_S:
            raise VoleryError("invalid", "since: it is in the future; give Unix seconds")
        after = dropped if request.since is None else _before(request.since)
    elif feeds.was_undone(after := int(request.cursor)):
        cause = "a restore has undone the changes that it follows, or it is another cluster's"
        raise VoleryError("expired", f"cursor: {cause}; {_START_AGAIN}")
    if after < dropped:
        field, until = "cursor" if request.cursor else "since", format_utc(dropped / NUMBERS_PER_S)
        cause = f"it is too old, as your changes until {until} were dropped for room"
        raise VoleryError("expired", f"{field}: {cause}; {_START_AGAIN}")
    return after


def _before(at: float) -> int:
    return max(round(at * NUMBERS_PER_S) - 1, 0)


def _change(row: Row) -> Change:
    fields = ChangeRow(*row[1:])._asdict()
    return Change(cursor=str(row[0]), at=row[0] / NUMBERS_PER_S, **fields)
